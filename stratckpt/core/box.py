"""Regions of a tensor."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from operator import lt, sub

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Box:
    """A half-open region, in the coordinates of the full tensor.

    A scalar's box has no dims and holds one element.
    """

    start: tuple[int, ...]
    stop: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @classmethod
    def hull(cls, boxes: Iterable["Box"]) -> "Box":
        """The smallest box around all of `boxes`."""
        starts, stops = zip(*((box.start, box.stop) for box in boxes), strict=True)
        return cls(
            tuple(map(min, zip(*starts, strict=True))), tuple(map(max, zip(*stops, strict=True)))
        )

    def __str__(self) -> str:
        return f"[{', '.join(f'{a}:{b}' for a, b in zip(self.start, self.stop, strict=True))}]"

    @property
    def shape(self) -> Shape:
        return tuple(map(sub, self.stop, self.start))

    @property
    def size(self) -> int:
        return prod(map(sub, self.stop, self.start))

    def intersect(self, other: "Box") -> "Box | None":
        """The shared region, or None if no element is in both."""
        start = tuple(map(max, self.start, other.start))
        stop = tuple(map(min, self.stop, other.stop))
        return Box(start, stop) if all(map(lt, start, stop)) else None

    def with_span(self, dim: int, start: int, stop: int) -> "Box":
        """This box with other bounds on one dim."""
        return Box(
            (*self.start[:dim], start, *self.start[dim + 1 :]),
            (*self.stop[:dim], stop, *self.stop[dim + 1 :]),
        )

    def with_rows(self, start: int, stop: int) -> "Box":
        return self.with_span(0, start, stop)

    def slices_in(self, outer: "Box") -> tuple[slice, ...]:
        """This box as an index into an array that holds `outer`."""
        bounds = zip(self.start, self.stop, outer.start, strict=True)
        return tuple(slice(a - origin, b - origin) for a, b, origin in bounds)

    def offset_in(self, outer: "Box") -> int:
        """The row-major position of this box's first element among `outer`'s."""
        offset = 0
        for a, origin, end in zip(self.start, outer.start, outer.stop, strict=True):
            offset = offset * (end - origin) + a - origin
        return offset

    def index_at(self, offset: int) -> tuple[int, ...]:
        """The element at this row-major position, in the coordinates of the full tensor."""
        index = []
        for start, length in zip(reversed(self.start), reversed(self.shape), strict=True):
            offset, within = divmod(offset, length)
            index.append(start + within)
        return tuple(reversed(index))

    def contiguous_in(self, outer: "Box") -> "Box":
        """The smallest box around this one that is a single row-major run of `outer`.

        >>> print(Box((2, 4), (5, 6)).contiguous_in(Box.whole((8, 8))))
        [2:5, 0:8]
        """
        kept = next((d + 1 for d, length in enumerate(self.shape) if length > 1), len(self.start))
        return Box(self.start[:kept] + outer.start[kept:], self.stop[:kept] + outer.stop[kept:])

    def is_run_of(self, outer: "Box") -> bool:
        """Whether its elements are consecutive among `outer`'s, in row-major order."""
        return self.contiguous_in(outer) == self

    def bands(self, limit: int) -> Iterator["Box"]:
        """Consecutive row-major runs of at most `limit` elements that cover this box.

        A band meets any other box in a single run of that box, provided that the other lies
        within this one on every dim but the first. So a band costs one read or write per shard.

        >>> [str(band) for band in Box.whole((2, 5)).bands(3)]
        ['[0:1, 0:3]', '[0:1, 3:5]', '[1:2, 0:3]', '[1:2, 3:5]']
        """
        shape = self.shape
        if self.size <= limit:
            if self.size:
                yield self
            return
        dim = next(d for d in range(len(shape)) if prod(shape[d + 1 :]) <= limit)
        step = limit // prod(shape[dim + 1 :])
        for lead in product(*map(range, self.start[:dim], self.stop[:dim])):
            for at in range(self.start[dim], self.stop[dim], step):
                yield Box(
                    (*lead, at, *self.start[dim + 1 :]),
                    (*(i + 1 for i in lead), min(at + step, self.stop[dim]), *self.stop[dim + 1 :]),
                )
