"""Moving elements between arrays in memory. They are unsigned integers, so no bit changes."""

import mmap
from itertools import product
from typing import TYPE_CHECKING, Any

from stratckpt.core.box import Box, Shape
from stratckpt.core.region import Region

if TYPE_CHECKING:
    from stratckpt.weights.numbers import Array

_TILE_ROWS, _TILE_ROW_BYTES = 256, 2048
_CACHE_LINE_BYTES = 64


class Buffer:
    """Memory that is used again for each band. It grows as needed."""

    def __init__(self) -> None:
        self._bytes = memoryview(bytearray())
        self.holds: object = None
        """What its user last filled it with, if that may be wanted again."""

    def view(self, nbytes: int) -> memoryview:
        self.holds = None
        if nbytes > len(self._bytes):  # Pages cost nothing until they are touched.
            self._bytes = memoryview(mmap.mmap(-1, 2 * nbytes, mmap.MAP_PRIVATE))
        return self._bytes[:nbytes]

    def array(self, box: Box, element_size: int) -> "Array":
        return as_array(self.view(box.size * element_size), box.shape, element_size)


def as_array(data: memoryview, shape: Shape, element_size: int) -> "Array":
    import numpy as np  # Commands that only move whole rows start without it.

    return np.ndarray(shape, f"<u{element_size}", data)


def bytes_of(array: "Array") -> memoryview:
    """The memory of a contiguous array."""
    return array.reshape(-1).view("u1").data


def index_of(region: Region, part: Box, held: Box) -> tuple[Any, ...]:
    """Where a part of a region lies in an array that holds the box `held` of its tensor."""
    index: list[Any] = list(region.hull(part).slices_in(held))
    if region.stripes and region.run_count(part) > 1:
        import numpy as np

        dim, run, period, offset = region.stripes
        if run == 1:
            index[dim] = slice(index[dim].start, index[dim].stop, period)
        else:
            periods, within = np.divmod(np.arange(part.start[dim], part.stop[dim]), run)
            index[dim] = periods * period + within + (region.start[dim] + offset - held.start[dim])
    return (*index, ...)


def copy_transposed(out: "Array", values: "Array", scratch: Buffer) -> None:
    """`out[...] = values`, where the rows of `out` run down the columns of `values`' memory.

    A model's rows tend to be a power of two long, so a column's elements fall into a few sets of
    the processor's cache and evict each other. So each tile is first copied to rows that are an
    odd number of cache lines long, which makes the whole about seven times as quick.
    """
    out, values = out.squeeze(), values.squeeze()
    if out.ndim != 2:
        out[...] = values
        return
    size = out.itemsize
    width = _TILE_ROW_BYTES // size
    padded = scratch.array(Box.whole((_TILE_ROWS, width + _CACHE_LINE_BYTES // size)), size)
    for first, at in product(range(0, out.shape[0], width), range(0, out.shape[1], _TILE_ROWS)):
        place = slice(first, first + width), slice(at, at + _TILE_ROWS)
        rows = values[place].T
        tile = padded[: rows.shape[0], : rows.shape[1]]
        tile[...] = rows
        out[place] = tile.T
