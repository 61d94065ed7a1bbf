"""One thing that is wrong. `validate` lists these, and other commands stop at the first."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from stratckpt.errors import StratckptError


class Fault(Enum):
    """The kinds of problem that readers meet on their way. Each has a rule in `validation`."""

    UNREADABLE = auto()
    SCHEMA = auto()
    WRONG_KIND = auto()
    MISSING_STAGE = auto()
    STAGE_CONFLICT = auto()
    UNFINISHED = auto()
    NO_STRATEGY = auto()
    EXTRA_RANKS = auto()
    LOST_RANKS = auto()
    MISSING_SHARDS = auto()
    MISSING_PARAMETER = auto()
    SHARD_MISMATCH = auto()
    MANUAL_MISMATCH = auto()
    UNLISTED_SLICE = auto()
    MIXED_STEPS = auto()
    INCOMPLETE_STEP = auto()
    CHECKSUM = auto()
    REPLICAS_DIFFER = auto()
    TIED_COPIES_DIFFER = auto()
    PER_RANK_STATE = auto()
    SAVED_WHOLE = auto()
    NOT_FINITE = auto()


@dataclass(frozen=True, slots=True)
class Problem:
    message: str
    file: Path | str
    item: str = ""
    """The tensor, operator, group or JSON path within the file."""
    actual: object = None
    expected: object = None
    hint: str = ""
    fault: Fault | None = None

    @property
    def text(self) -> str:
        return f"{self.item}: {self.message}" if self.item else self.message

    def error(self) -> "ProblemError":
        return ProblemError(self)


class ProblemError(StratckptError):
    """A problem that stopped a reader, kept whole for `validate` to report."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.text, where=problem.file, hint=problem.hint)
        self.problem = problem

    def __reduce__(self) -> tuple[type["ProblemError"], tuple[Problem]]:
        return type(self), (self.problem,)


class Severity(str, Enum):
    ERROR = "error"
    WARNING = "warning"


@dataclass(frozen=True, slots=True)
class Finding:
    """A problem under the rule that it breaks."""

    code: str
    rule: str
    severity: Severity
    file: str
    item: str
    message: str
    actual: object
    expected: object
    hint: str
