"""A run's saves, and what their tensors hold."""

from dataclasses import dataclass

from stratckpt.results import Place
from stratckpt.results.degrees import Setting


@dataclass(frozen=True)
class TensorStatistics:
    name: str
    dtype: str
    shape: tuple[int, ...]
    min: float | None
    """The least finite element, if any. The next three are over the finite elements too."""
    max: float | None
    mean: float | None
    norm: float
    nan: int
    """How many elements are NaN, in the replica that has most."""
    inf: int


@dataclass(frozen=True)
class Statistics:
    source: Place
    step: str | None
    tensors: tuple[TensorStatistics, ...]
    contradicted: tuple[str, ...] = ()
    """Tensors whose copies differ where the strategy says that they are equal."""

    @property
    def ok(self) -> bool:
        """Whether every value is finite, and the figures are those of every rank."""
        return not self.contradicted and not any(one.nan or one.inf for one in self.tensors)


@dataclass(frozen=True)
class SavedStep:
    """One save of a run."""

    step: str | None
    """The `EPOCH_STEP` of its name. A resumed job may count it afresh."""
    restart: int
    global_step: int | None
    whole: bool
    """Whether every tensor can be read, as far as headers show."""
    reason: str
    """Why it is not whole. A whole one may have a remark, such as a lost rank with replicas."""
    path: Place
    """The folder of its rank folders, its own folder, or its one file."""
    name: str
    """What `--step` takes to select it, even where another save has its global step."""
    launch: int
    """The number of the launch that `resume` prepared. 0 for one made by hand."""
    samples: int | None
    """How many it was trained on."""
    form: str
    setting: Setting | None
    bytes: int
    """The size of its files."""
    copy: bool
    """Whether `resume` resharded it from another save."""
    abandoned: bool
    """Whether training has gone on without it, as after a rollback."""
    taken: bool
    """Whether it is the one that commands read without `--step`."""


@dataclass(frozen=True)
class MeasuredStep(SavedStep):
    """A save whose values were read. Both figures are None where they could not be."""

    finite: bool | None
    norm: float | None
    """The L2 norm of its weights' finite elements, without the optimizer's state."""


@dataclass(frozen=True)
class BadSave:
    """The first save with a NaN or an infinity."""

    global_step: int | None
    name: str
    tensors: tuple[str, ...]
    """Those that are not finite, in the order of the forward pass."""


@dataclass(frozen=True)
class Jump:
    """A tensor whose norm moved far more between two saves than is usual, as after a spike."""

    global_step: int | None
    """That of the later save."""
    tensor: str
    before: float
    after: float


@dataclass(frozen=True)
class Diagnosis:
    """Every save's figures, and where training went wrong."""

    source: Place
    steps: tuple[MeasuredStep, ...]
    """The latest first."""
    first_bad: BadSave | None
    jumps: tuple[Jump, ...]
    """The earliest first, and each save's in the order of the forward pass."""


@dataclass(frozen=True)
class PrunedSave:
    """What `prune` does with one save."""

    name: str
    path: Place
    global_step: int | None
    bytes: int
    kept: bool
    reason: str


@dataclass(frozen=True)
class Pruned:
    source: Place
    saves: tuple[PrunedSave, ...]
    """The latest first."""
    dry_run: bool
    """True if nothing was removed, for want of `yes`."""

    @property
    def freed_bytes(self) -> int:
        return sum(save.bytes for save in self.saves if not save.kept)
