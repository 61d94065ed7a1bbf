"""Moving elements between arrays in memory. They are unsigned integers, so no bit changes."""

import mmap
from typing import TYPE_CHECKING, Any

from stratckpt.core.box import Box, Shape
from stratckpt.core.region import Region

if TYPE_CHECKING:
    from stratckpt.weights.numbers import Array

_TILE = 64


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


def copy_transposed(out: "Array", values: "Array") -> None:
    """`out[...] = values`, in strips that keep the source's rows in the processor's cache."""
    if out.ndim < 2:
        out[...] = values
        return
    for at in range(0, out.shape[-1], _TILE):
        out[..., at : at + _TILE] = values[..., at : at + _TILE]
