"""What `show` says of a job's layouts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stratckpt.results import Place
from stratckpt.results.degrees import Setting


@dataclass(frozen=True)
class Shard:
    part: tuple[int, ...]
    """Its position among the parts of each dim."""
    start: tuple[int, ...] | None
    """Its first index in the whole tensor. This and `stop` are None where the shape is unknown."""
    stop: tuple[int, ...] | None
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class TensorLayout:
    """How one pipeline stage holds a tensor."""

    name: str
    stage: int
    dev_matrix: tuple[int, ...]
    tensor_map: tuple[int | tuple[int, ...], ...]
    cuts: tuple[int, ...]
    """Parts per dim, before optimizer sharding."""
    optimizer_shards: int
    manual_split: tuple[int, ...]
    shape: tuple[int, ...] | None
    dtype: str | None
    state_of: str | None
    """The parameter whose optimizer state this is."""
    shards: tuple[Shard, ...]
    """Empty unless a parameter or a rank was asked for."""

    @property
    def parts(self) -> tuple[int, ...]:
        """The parts per dim, with optimizer sharding."""
        return tuple(n * self.optimizer_shards for n in self.cuts[:1]) + self.cuts[1:]


@dataclass(frozen=True)
class StageSummary:
    stage: int
    first_rank: int
    last_rank: int
    meshes: tuple[tuple[int, ...], ...]
    layouts: int
    operators: int
    bytes_per_rank: int | None
    """On the fullest rank, where shapes are known. Without weights, tensors count as float32."""


@dataclass(frozen=True)
class OperatorStrategy:
    name: str
    stage: int
    cuts: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Summary:
    source: Place
    kind: str
    step: str | None
    devices: int
    setting: Setting
    bytes: int | None
    """Of a run's whole tensors."""
    rank: int | None
    stages: tuple[StageSummary, ...]
    parameters: tuple[TensorLayout, ...]
    operators: tuple[OperatorStrategy, ...]
    without_layout: tuple[str, ...]
    """A run's counters, strings and other tensors that are whole on every rank."""
    global_step: int | None = None
    """As the run stores it. `step` comes from file names, and counts anew after a restart."""
    values: Mapping[str, float | str | None] = field(default_factory=dict, hash=False)
    """Of those without a layout that a glob asked for. None for one of several elements."""
