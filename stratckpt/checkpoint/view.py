"""A tensor that no file stores, defined by pieces of other tensors.

A view is only data, so it can be planned, hashed and sent to a cluster. `views.building` makes
them, and `checkpoint.reader` reads any box of one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from stratckpt.checkpoint.model import Tensor
from stratckpt.core.box import Box
from stratckpt.core.region import Region

_MANY_RUNS = 16
_SHORT_RUN_BYTES = 128 << 10
_SHORT_GAP_BYTES = 2 << 10


class Transfer(NamedTuple):
    """What one read of a piece's source gives to the view."""

    source_box: Box
    """The box of the source to read."""
    taken: Box
    """The elements wanted from it, in the coordinates of `Piece.taken`."""
    placed: Box
    """The same elements, in the coordinates of `Piece.placed`."""


@dataclass(frozen=True, slots=True)
class Piece:
    """A region of `source` that appears in a region of the view. Both have one type."""

    source: Tensor
    taken: Region
    placed: Region
    axes: tuple[int | None, ...]
    """For each dim of the view, the source's dim that it runs along. Others have length 1."""

    @property
    def transposes(self) -> bool:
        order = [axis for axis in self.axes if axis is not None]
        return order != sorted(order)

    @property
    def is_half(self) -> bool:
        """Whether it takes every other short run, as `gate` does of a fused `gate, up`.

        Reading one half then reads the other too, so the two are best written together.
        """
        stripes = self.taken.stripes
        if not stripes or stripes.period != 2 * stripes.run:
            return False
        run_bytes = stripes.run * prod(self.taken.shape[stripes.dim + 1 :]) * self.source.dtype.size
        return run_bytes <= _SHORT_RUN_BYTES

    @property
    def is_read_with_gaps(self) -> bool:
        """Whether the rows or columns between its stripes are read too, as that is quicker."""
        stripes, shape = self.taken.stripes, self.taken.shape
        if stripes and 0 < stripes.dim == len(shape) - 1:
            return self.is_half or stripes.period * self.source.dtype.size <= _SHORT_GAP_BYTES
        return self.is_half

    def transfers(self, box: Box) -> Iterator[Transfer]:
        """The reads that fill its part of a box of the view."""
        if (whole := self.placed.part_in(box)) is None:
            return
        is_scattered = self.placed.run_count(whole) > _MANY_RUNS
        for placed in [whole] if is_scattered else self.placed.runs(whole):
            taken = self._to_source(placed)
            stripes = self.taken.stripes
            if stripes and self.is_read_with_gaps and taken.shape[stripes.dim] >= stripes.run:
                yield Transfer(self.taken.periods_around(taken), taken, placed)
                continue
            for run in self.taken.runs(taken):
                yield Transfer(self.taken.hull(run), run, self._to_view(run))

    def _to_source(self, placed: Box) -> Box:
        start, stop = [0] * len(self.taken.shape), [1] * len(self.taken.shape)
        for dim, axis in enumerate(self.axes):
            if axis is not None:
                start[axis], stop[axis] = placed.start[dim], placed.stop[dim]
        return Box(tuple(start), tuple(stop))

    def _to_view(self, taken: Box) -> Box:
        return Box(
            tuple(0 if axis is None else taken.start[axis] for axis in self.axes),
            tuple(1 if axis is None else taken.stop[axis] for axis in self.axes),
        )


@dataclass(frozen=True, eq=False)
class View(Tensor):
    """Its pieces do not overlap. Elements that no piece covers are zero."""

    pieces: tuple[Piece, ...] = ()

    @cached_property
    def is_padded(self) -> bool:
        return sum(prod(piece.placed.shape) for piece in self.pieces) < prod(self.shape)

    @cached_property
    def transposes(self) -> bool:
        return any(piece.transposes or piece.source.transposes for piece in self.pieces)

    @cached_property
    def widest_element(self) -> int:
        return max([self.dtype.size, *(piece.source.widest_element for piece in self.pieces)])

    @cached_property
    def stored(self) -> tuple[Tensor, ...]:
        sources = dict.fromkeys(piece.source for piece in self.pieces)
        return tuple(dict.fromkeys(stored for source in sources for stored in source.stored))

    @property
    def shared_read(self) -> Hashable:
        """What the two halves of a fused weight have in common."""
        if len(self.pieces) != 1 or not self.pieces[0].is_half or self.is_padded:
            return None
        [piece] = self.pieces
        return piece.source, piece.taken.start, piece.taken.shape, piece.axes

    @property
    def laid_like(self) -> Tensor:
        if len(self.pieces) != 1 or self.transposes:
            return self
        source = self.pieces[0].source
        return source.laid_like if source.shape[1:] == self.shape[1:] else self

    def bands(self, box: Box, nbytes: int) -> Iterator[Box]:
        # A transposed band's rows are its source's columns, so it stays within one piece.
        parts = self.cut_at_pieces(box) if self.transposes else [box]
        return (band for part in parts for band in part.bands(nbytes // self.widest_element))

    def origins(self, box: Box) -> Iterator[tuple[Tensor, Box]]:
        for piece in self.pieces_near(box):
            for source_box, _, _ in piece.transfers(box):
                yield from piece.source.origins(source_box)

    def pieces_near(self, box: Box) -> list[Piece]:
        """The pieces that meet `box`, and perhaps more. Experts make hundreds, so this bisects."""
        if not self.shape:
            return list(self.pieces)
        starts, ordered, longest = self._by_row
        return ordered[
            bisect_right(starts, box.start[0] - longest) : bisect_left(starts, box.stop[0])
        ]

    def cut_at_pieces(self, box: Box) -> Iterator[Box]:
        """`box`, cut on dim 0 wherever a piece begins."""
        first, stop = box.start[0], box.stop[0]
        inner = {piece.placed.start[0] for piece in self.pieces_near(box)}
        for edge in (*sorted(row for row in inner if row > first), stop):
            yield box.with_rows(first, edge)
            first = edge

    @cached_property
    def _by_row(self) -> tuple[list[int], list[Piece], int]:
        """The pieces' first rows in ascending order, the pieces, and the most rows in any."""
        ordered = sorted(self.pieces, key=lambda piece: piece.placed.start[0])
        regions = [piece.placed for piece in ordered]
        spans = (r.hull(Box.whole(r.shape)).stop[0] - r.start[0] for r in regions)
        return [region.start[0] for region in regions], ordered, max(spans, default=0)
