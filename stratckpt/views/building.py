"""The ways to make a view from tensors.

A view of a view takes over the inner one's pieces where it can, so that a renamed, transposed
half of a tensor is still read in one step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

from stratckpt.checkpoint.model import Tensor
from stratckpt.checkpoint.view import Piece, Scale, View
from stratckpt.core.box import Box, Shape
from stratckpt.core.region import Region, Stripes
from stratckpt.weights.dtypes import DType


def renamed(tensor: Tensor, name: str) -> Tensor:
    if name == tensor.name:
        return tensor
    if tensor.content is not None:
        return replace(tensor, name=name)
    return _view(tensor, name, tensor.shape, _pieces(tensor))


def sliced(tensor: Tensor, box: Box) -> View:
    return _view(tensor, tensor.name, box.shape, [_piece(tensor, Region.of(box))])


def resized(tensor: Tensor, rows: int) -> View:
    """With rows dropped from the end, or rows of zeros added there."""
    kept = Box.whole(tensor.shape).with_rows(0, min(rows, tensor.shape[0]))
    return replace(sliced(tensor, kept), shape=(rows, *tensor.shape[1:]))


def split(
    tensor: Tensor,
    lengths: Mapping[str, int],
    *,
    dim: int = 0,
    groups: int = 1,
    within: Box | None = None,
) -> list[View]:
    """The segments, by name and length, that `joined` would make `tensor` or a box of it from."""
    box = within or Box.whole(tensor.shape)
    regions = _segments(box, list(lengths.values()), dim, groups)
    return [
        _view(tensor, name, region.shape, [_piece(tensor, region)])
        for name, region in zip(lengths, regions, strict=True)
    ]


def joined(name: str, segments: Sequence[Tensor], *, dim: int = 0, groups: int = 1) -> View:
    """Along `dim`, as `groups` groups that each hold an equal share of every segment.

    With one group that is `qqqq kk`, and with two it is `qq k qq k`.
    """
    lengths = [segment.shape[dim] for segment in segments]
    box = Box.whole(segments[0].shape).with_span(dim, 0, sum(lengths))
    pieces = []
    for segment, region in zip(segments, _segments(box, lengths, dim, groups), strict=True):
        assert (segment.shape, segment.dtype) == (region.shape, segments[0].dtype)
        inner = _pieces(segment)
        if groups > 1:
            fills_it = len(inner) == 1 and inner[0].placed == Region.of(Box.whole(region.shape))
            pieces.append(replace(inner[0] if fills_it else _piece(segment), placed=region))
            continue
        for piece in inner:
            start = list(piece.placed.start)
            start[dim] += region.stripes.offset if region.stripes else 0
            pieces.append(replace(piece, placed=replace(piece.placed, start=tuple(start))))
    return _view(segments[0], name, box.shape, pieces)


def permuted(tensor: Tensor, axes: Sequence[int | None]) -> View:
    """With these dims of `tensor`. None adds a dim of length 1, and such a dim may be left out."""

    def picked(values: Sequence[int], new: int) -> tuple[int, ...]:
        return tuple(new if axis is None else values[axis] for axis in axes)

    def moved(piece: Piece) -> Piece:
        old = piece.placed
        stripes = old.stripes and old.stripes._replace(dim=axes.index(old.stripes.dim))
        placed = Region(picked(old.start, 0), picked(old.shape, 1), stripes)
        runs_along = tuple(None if axis is None else piece.axes[axis] for axis in axes)
        return replace(piece, placed=placed, axes=runs_along)

    shape = picked(tensor.shape, 1)
    assert prod(shape) == prod(tensor.shape)
    return _view(tensor, tensor.name, shape, list(map(moved, _pieces(tensor))))


def transposed(matrix: Tensor) -> View:
    return permuted(matrix, (1, 0))


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    """Rounded to nearest, ties to even. Reading it raises where a finite value would overflow."""
    if dtype == tensor.dtype:
        return tensor
    pieces = _pieces(tensor)
    if any(piece.source.dtype != tensor.dtype for piece in pieces):  # Both roundings count.
        pieces = [_piece(tensor)]
    return replace(_view(tensor, tensor.name, tensor.shape, pieces), dtype=dtype)


def dequantized(matrix: Tensor, scale: Scale, dtype: DType) -> View:
    """Each value times its block's factor in float32, and then rounded to `dtype`."""
    pieces = [replace(_piece(matrix), scale=scale)]
    return replace(_view(matrix, matrix.name, matrix.shape, pieces), dtype=dtype)


def _segments(box: Box, lengths: Sequence[int], dim: int, groups: int) -> list[Region]:
    assert sum(lengths) == box.shape[dim] and not any(length % groups for length in lengths)
    runs = [length // groups for length in lengths]
    return [
        Region(
            box.start,
            box.with_span(dim, 0, run * groups).shape,
            Stripes(dim, run, sum(runs), offset) if run else None,
        )
        for run, offset in zip(runs, accumulate(runs, initial=0), strict=False)
    ]


def _piece(source: Tensor, taken: Region | None = None) -> Piece:
    taken = taken or Region.of(Box.whole(source.shape))
    return Piece(source, taken, Region.of(Box.whole(taken.shape)), tuple(range(len(taken.shape))))


def _pieces(tensor: Tensor) -> Sequence[Piece]:
    return tensor.pieces if isinstance(tensor, View) else [_piece(tensor)]


def _view(like: Tensor, name: str, shape: Shape, pieces: Sequence[Piece]) -> View:
    filled = tuple(piece for piece in pieces if prod(piece.placed.shape))
    return View(name, like.dtype, shape, has_layout=like.has_layout, pieces=filled)
