"""A run's saves, and what their tensors hold."""

from dataclasses import dataclass

from stratckpt.results import Place


@dataclass(frozen=True)
class TensorStatistics:
    name: str
    dtype: str
    shape: tuple[int, ...]
    min: float | None
    """This and the next three are over the finite elements. None if there are none."""
    max: float | None
    mean: float | None
    norm: float
    nan: int
    """How many elements are NaN."""
    inf: int


@dataclass(frozen=True)
class Statistics:
    source: Place
    step: str | None
    tensors: tuple[TensorStatistics, ...]


@dataclass(frozen=True)
class SavedStep:
    step: str | None
    """As `show` spells it, and as `--step` takes it."""
    restart: int
    global_step: int | None
    whole: bool
    """Whether every tensor can be read, as far as headers show."""
    reason: str
    """Why it is not whole. A whole one may have a remark, such as a lost rank with replicas."""
