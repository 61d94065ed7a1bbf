"""The devices of a job, as one of its ranks sees them."""

from collections.abc import Iterable
from dataclasses import dataclass

from stratckpt.core.mesh import Mesh
from stratckpt.operators.errors import CaseError
from stratckpt.operators.names import group_name

WORLD_GROUP = "nccl_world_group"


@dataclass(frozen=True, slots=True)
class Cluster:
    """A job's devices, as one rank sees them.

    Meshes span one pipeline stage, but groups list the ranks of the whole job.

    >>> Cluster(devices=8, rank=5, stages=2).group(Mesh((2, 2)), [1])
    (5, 7)
    """

    devices: int
    rank: int = 0
    stages: int = 1

    def __post_init__(self) -> None:
        if self.devices % self.stages:
            raise CaseError(f"{self.devices} devices do not divide into {self.stages} stages")
        if not 0 <= self.rank < self.devices:
            raise CaseError(f"there is no rank {self.rank}; expected 0 to {self.devices - 1}")

    @property
    def stage_devices(self) -> int:
        return self.devices // self.stages

    @property
    def local_rank(self) -> int:
        return self.rank % self.stage_devices

    @property
    def stage_ranks(self) -> range:
        first = self.rank - self.local_rank
        return range(first, first + self.stage_devices)

    def coordinate(self, mesh: Mesh, axis: int) -> int:
        return mesh.coordinate(self.local_rank, axis)

    def group(self, mesh: Mesh, axes: Iterable[int]) -> tuple[int, ...]:
        first = self.stage_ranks.start
        return tuple(first + rank for rank in mesh.group(self.local_rank, axes))

    def name_of(self, group: tuple[int, ...]) -> str:
        return WORLD_GROUP if len(group) == self.devices else group_name(group)
