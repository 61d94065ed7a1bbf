"""A part of a tensor that may skip rows, as one segment of a fused weight does."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import lt
from typing import NamedTuple

from stratckpt.core.box import Box, Shape


class Stripes(NamedTuple):
    """On `dim`, a run of `run` indexes in every `period`, starting `offset` into the period."""

    dim: int
    run: int
    period: int
    offset: int

    def index_of(self, position: int) -> int:
        periods, within = divmod(position, self.run)
        return periods * self.period + self.offset + within

    def count_below(self, index: int) -> int:
        periods, within = divmod(index, self.period)
        return periods * self.run + min(max(within - self.offset, 0), self.run)


@dataclass(frozen=True, slots=True)
class Region:
    """Some elements of a tensor, which form an array of `shape` with coordinates of its own.

    In two groups of `q q k`, the k rows are rows 2 and 5. Rows 3 to 6 hold the second of them:

    >>> k = Region((0,), (2,), Stripes(dim=0, run=1, period=3, offset=2))
    >>> part = k.part_in(Box((3,), (6,)))
    >>> print(part, k.hull(part), k.hull(Box.whole(k.shape)))
    [1:2] [5:6] [2:6]
    """

    start: tuple[int, ...]
    shape: Shape
    stripes: Stripes | None = None

    @classmethod
    def of(cls, box: Box) -> "Region":
        return cls(box.start, box.shape)

    def part_in(self, box: Box) -> Box | None:
        """The region's elements that lie in a box of the tensor, in the region's coordinates."""
        start, stop = (
            tuple(
                min(self._count_below(dim, max(index - self.start[dim], 0)), self.shape[dim])
                for dim, index in enumerate(corner)
            )
            for corner in (box.start, box.stop)
        )
        return Box(start, stop) if all(map(lt, start, stop)) else None

    def hull(self, part: Box) -> Box:
        """The smallest box of the tensor around a part that is in the region's own coordinates."""
        return Box(
            tuple(self._index_of(dim, first) for dim, first in enumerate(part.start)),
            tuple(self._index_of(dim, stop - 1) + 1 for dim, stop in enumerate(part.stop)),
        )

    def periods_around(self, part: Box) -> Box:
        """The hull, widened to whole periods, so that it has the other segments' rows too."""
        assert self.stripes
        dim, run, period, _ = self.stripes
        first, last = part.start[dim] // run, (part.stop[dim] - 1) // run
        origin = self.start[dim]
        return self.hull(part).with_span(dim, origin + first * period, origin + (last + 1) * period)

    def run_count(self, part: Box) -> int:
        if not self.stripes:
            return 1
        dim, run, _, _ = self.stripes
        return (part.stop[dim] - 1) // run - part.start[dim] // run + 1

    def runs(self, part: Box) -> Iterator[Box]:
        """`part`, cut wherever it skips indexes of the tensor."""
        if not self.stripes:
            yield part
            return
        dim, run, _, _ = self.stripes
        start, stop = part.start[dim], part.stop[dim]
        for at in range(start - start % run, stop, run):
            yield part.with_span(dim, max(at, start), min(at + run, stop))

    def _count_below(self, dim: int, index: int) -> int:
        is_striped = self.stripes and self.stripes.dim == dim
        return self.stripes.count_below(index) if self.stripes and is_striped else index

    def _index_of(self, dim: int, position: int) -> int:
        is_striped = self.stripes and self.stripes.dim == dim
        index = self.stripes.index_of(position) if self.stripes and is_striped else position
        return self.start[dim] + index
