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
    "Candidate",
    "Change",
    "Degrees",
    "Derivation",
    "Edits",
    "Finding",
    "OperatorStrategy",
    "Progress",
    "RankPlan",
    "Reading",
    "Resharded",
    "Run",
    "RunTensor",
    "SavedStep",
    "Setting",
    "Severity",
    "Shard",
    "StageSummary",
    "Statistics",
    "StratckptError",
    "StratckptWarning",
    "StrategyDiff",
    "Summary",
    "TensorDiff",
    "TensorLayout",
    "TensorStatistics",
    "Validation",
    "ValueDiff",
    "Written",
    "convert",
    "derive",
    "describe",
    "diff",
    "diff_values",
    "list_degrees",
    "list_steps",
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
        list_steps,
        merge,
        merge_weights,
        open,
        reshard,
        statistics,
        validate,
    )
    from stratckpt.findings import Finding, Severity
    from stratckpt.results import (
        Candidate,
        Change,
        Derivation,
        OperatorStrategy,
        RankPlan,
        Resharded,
        SavedStep,
        Setting,
        Shard,
        StageSummary,
        Statistics,
        StrategyDiff,
        Summary,
        TensorDiff,
        TensorLayout,
        TensorStatistics,
        Validation,
        ValueDiff,
        Written,
    )
    from stratckpt.workflows.slicing import Run, RunTensor
else:

    def __getattr__(name: str) -> object:
        """Functions and result types load on first use, so that `stratckpt --help` stays quick."""
        for module in (
            ("findings", "results", "api", "workflows.slicing") if name in __all__ else ()
        ):
            if member := getattr(import_module(f"stratckpt.{module}"), name, None):
                return member
        raise AttributeError(f"module 'stratckpt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
