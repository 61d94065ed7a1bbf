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
    "BadSave",
    "Candidate",
    "Change",
    "Degrees",
    "Derivation",
    "Diagnosis",
    "Edits",
    "Finding",
    "Jump",
    "MeasuredStep",
    "Memory",
    "OperatorStrategy",
    "Progress",
    "Pruned",
    "PrunedSave",
    "RankPlan",
    "Reading",
    "Resharded",
    "Resumed",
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
    "diagnose",
    "diff",
    "diff_values",
    "list_degrees",
    "list_steps",
    "merge",
    "merge_weights",
    "open",
    "prune",
    "reshard",
    "resume",
    "rewrite_job",
    "statistics",
    "validate",
]

_MODULES = """findings results.changes results.degrees results.resumed results.saves
    results.summary results.validation results.values results.written api.degrees api.inspecting
    api.resuming api.saves api.values api.writing workflows.slicing""".split()

if TYPE_CHECKING:
    from stratckpt.api.degrees import list_degrees
    from stratckpt.api.inspecting import describe, diff, open, validate
    from stratckpt.api.resuming import resume, rewrite_job
    from stratckpt.api.saves import diagnose, list_steps, prune, statistics
    from stratckpt.api.values import diff_values
    from stratckpt.api.writing import convert, derive, merge, merge_weights, reshard
    from stratckpt.findings import Finding, Severity
    from stratckpt.results.changes import Change, StrategyDiff
    from stratckpt.results.degrees import Candidate, Derivation, Memory, Setting
    from stratckpt.results.resumed import Resumed
    from stratckpt.results.saves import (
        BadSave,
        Diagnosis,
        Jump,
        MeasuredStep,
        Pruned,
        PrunedSave,
        SavedStep,
        Statistics,
        TensorStatistics,
    )
    from stratckpt.results.summary import (
        OperatorStrategy,
        Shard,
        StageSummary,
        Summary,
        TensorLayout,
    )
    from stratckpt.results.validation import Validation
    from stratckpt.results.values import TensorDiff, ValueDiff
    from stratckpt.results.written import RankPlan, Resharded, Written
    from stratckpt.workflows.slicing import Run, RunTensor
else:

    def __getattr__(name: str) -> object:
        """Load functions and result types on first use, so that `stratckpt --help` stays quick."""
        for module in _MODULES if name in __all__ else ():
            if member := getattr(import_module(f"stratckpt.{module}"), name, None):
                return member
        raise AttributeError(f"module 'stratckpt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
