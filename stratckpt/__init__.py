"""Tools for MindSpore's parallel-strategy checkpoints.

The names in `__all__` and the module `stratckpt.compat` are public. All else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from stratckpt.errors import StratckptError, StratckptWarning
from stratckpt.options import Degrees, Edits, Reading
from stratckpt.progress import Progress

__version__ = "0.1.0"
__all__ = [
    "Degrees",
    "Edits",
    "Progress",
    "Reading",
    "StratckptError",
    "StratckptWarning",
    "convert",
    "derive",
    "describe",
    "diff",
    "diff_values",
    "list_degrees",
    "merge",
    "merge_weights",
    "open",
    "reshard",
    "statistics",
    "validate",
]

if TYPE_CHECKING:
    from stratckpt.api import (
        convert,
        derive,
        describe,
        diff,
        diff_values,
        list_degrees,
        merge,
        merge_weights,
        open,
        reshard,
        statistics,
        validate,
    )
else:

    def __getattr__(name: str) -> object:
        """The functions load numpy and protobuf, which `stratckpt --help` can do without."""
        if name not in __all__:
            raise AttributeError(f"module 'stratckpt' has no attribute {name!r}")
        return getattr(import_module("stratckpt.api"), name)
