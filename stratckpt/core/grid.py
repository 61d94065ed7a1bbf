"""A tensor's shards, without the ranks that hold them."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from stratckpt.core.box import Box


@dataclass(frozen=True, slots=True, eq=False)
class Grid:
    """The cuts on each dim, from 0 to its length. Shards are numbered in row-major order.

    >>> grid = Grid(((0, 4, 8), (0, 3, 6)))
    >>> print(grid.box(2), grid.overlapping(Box((3, 0), (5, 3))))
    [4:8, 0:3] [0, 2]
    """

    edges: tuple[tuple[int, ...], ...]

    def box(self, shard: int) -> Box:
        start, stop = [], []
        for edges in reversed(self.edges):
            shard, part = divmod(shard, len(edges) - 1)
            start.append(edges[part])
            stop.append(edges[part + 1])
        return Box(tuple(reversed(start)), tuple(reversed(stop)))

    def overlapping(self, box: Box) -> list[int]:
        """The shards that share an element with `box`, found one dim at a time."""
        if not box.size:
            return []
        shards = [0]
        for edges, start, stop in zip(self.edges, box.start, box.stop, strict=True):
            parts = range(bisect_right(edges, start) - 1, bisect_left(edges, stop))
            shards = [shard * (len(edges) - 1) + part for shard in shards for part in parts]
        return shards
