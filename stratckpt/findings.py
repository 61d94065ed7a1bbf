"""One thing that is wrong. `validate` lists these, and other commands stop at the first."""

from dataclasses import dataclass
from enum import Enum, auto

from stratckpt.errors import StratckptError


class Fault(Enum):
    """The kinds of problem that readers meet on their way. Each has a rule in `validate`."""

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
    UNLIKE_RECORD = auto()
    MIXED_OUTPUT = auto()
    DOUBTFUL_STEP = auto()
    NO_TENSORS = auto()
    MISSING_PARTS = auto()
    INCOMPLETE_RANK = auto()
    PARTIAL_OPTIMIZER_STATE = auto()
    STALE_META = auto()
    OTHER_JOB = auto()
    UNLIKE_CONFIG = auto()
    MISSING_WEIGHTS = auto()
    DROPPED_TENSORS = auto()
    OTHER_MODEL = auto()
    OTHER_OPTIMIZER = auto()
    OTHER_ADAPTERS = auto()
    OTHER_TRAINING = auto()
    LOST_DATA_POSITION = auto()
    OTHER_SHAPES = auto()
    OTHER_NAMES = auto()
    OTHER_ROW_ORDER = auto()
    OTHER_LAYOUTS = auto()
    NOT_LOADED = auto()
    NOTHING_LEFT = auto()
    UNKNOWN_FIT = auto()


@dataclass(frozen=True, slots=True)
class Problem:
    message: str
    file: object
    """A location, or its name."""
    item: str = ""
    """The tensor, operator, group or JSON path within the file."""
    actual: object = None
    expected: object = None
    hint: str = ""
    fault: Fault | None = None
    line: int | None = None
    """Counted from 1, in a text file such as a job's YAML."""

    @property
    def text(self) -> str:
        return f"{self.item}: {self.message}" if self.item else self.message

    def error(self) -> "ProblemError":
        return ProblemError(self)


class ProblemError(StratckptError):
    """Problems that stopped a reader. The message gives the first, and `validate` lists all."""

    def __init__(self, problem: Problem, *others: Problem) -> None:
        more = f" (and {len(others)} more)" if others else ""
        super().__init__(problem.text + more, where=problem.file, hint=problem.hint)
        self.problem = problem
        self.problems = (problem, *others)


class FormatError(ProblemError):
    """A file that cannot be read: empty, cut short, corrupt or encrypted."""

    fault = Fault.UNREADABLE

    def __init__(self, message: str, *, where: object, hint: str = "") -> None:
        super().__init__(Problem(message, where, hint=hint, fault=self.fault))


class WrongKindError(FormatError):
    """A file of another kind than the one asked for."""

    fault = Fault.WRONG_KIND


class SchemaError(FormatError):
    """A document that parses, but lacks fields or has wrong ones."""

    def __init__(self, faults: list[tuple[str, str]], *, where: object, hint: str = "") -> None:
        """Each fault is a path in the document, and what is wrong there."""
        problems = (Problem(text, where, at, hint=hint, fault=Fault.SCHEMA) for at, text in faults)
        ProblemError.__init__(self, *problems)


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
    line: int | None = None
