"""One stage's ranks as a grid."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod

from stratckpt.core.limits import MAX_DEVICES, MAX_DIMS
from stratckpt.errors import StratckptError


class LayoutError(StratckptError):
    """A layout that is not valid, or that does not fit a tensor's shape."""


@dataclass(frozen=True, slots=True)
class Mesh:
    """Local ranks in row-major order. As in MindSpore, axes are numbered from the right.

    >>> mesh = Mesh((2, 4))
    >>> mesh.size(0), mesh.coordinate(6, 0), mesh.group(6, [1])
    (4, 2, (2, 6))
    """

    sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.sizes) > MAX_DIMS:
            raise LayoutError(f"the mesh has {len(self.sizes)} axes; the limit is {MAX_DIMS}")
        if any(size < 1 for size in self.sizes):
            raise LayoutError(f"mesh {list(self.sizes)} has an axis of size below 1")
        if self.devices > MAX_DEVICES:
            raise LayoutError(f"mesh {list(self.sizes)} is past the limit of {MAX_DEVICES} devices")

    @property
    def devices(self) -> int:
        return prod(self.sizes)

    @property
    def axes(self) -> range:
        """Axis numbers from left to right, so the slowest comes first."""
        return range(len(self.sizes) - 1, -1, -1)

    def size(self, axis: int) -> int:
        return self.sizes[-1 - axis]

    def stride(self, axis: int) -> int:
        """The rank distance between neighbours along `axis`."""
        return prod(self.sizes[len(self.sizes) - axis :])

    def coordinate(self, rank: int, axis: int) -> int:
        return rank // self.stride(axis) % self.size(axis)

    def group(self, rank: int, axes: Iterable[int]) -> tuple[int, ...]:
        """The ranks that share `rank`'s coordinates on all but `axes`, in ascending order."""
        ranks = [rank]
        for axis in sorted(set(axes), reverse=True):
            here, stride = self.coordinate(rank, axis), self.stride(axis)
            ranks = [r + (i - here) * stride for r in ranks for i in range(self.size(axis))]
        return tuple(ranks)

    def weighted_sums(self, weights: Mapping[int, int]) -> list[int]:
        """For every rank, the sum of its coordinates times their axes' `weights`."""
        sums = [0]
        for axis in self.axes:
            terms = [i * weights.get(axis, 0) for i in range(self.size(axis))]
            sums = [total + term for total in sums for term in terms]
        return sums
