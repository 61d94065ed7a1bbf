"""The ways to make a view or a computed tensor from tensors.

A view of a view takes over the inner one's pieces where it can, so that a renamed, transposed
half of a tensor is still read in one step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import NamedTuple

from stratckpt.checkpoint.computed import Computed, Operation
from stratckpt.checkpoint.model import Tensor
from stratckpt.checkpoint.view import Piece, View
from stratckpt.core.box import Box, Shape
from stratckpt.core.region import Region, Stripes
from stratckpt.weights.dtypes import BY_CODE, DType

_FLOAT32 = BY_CODE["F32"]


class Scale(NamedTuple):
    """A factor for each block of a quantized matrix."""

    factors: Tensor
    block: Shape


def renamed(tensor: Tensor, name: str) -> Tensor:
    if name == tensor.name:
        return tensor
    if tensor.content is not None:
        return replace(tensor, name=name)
    return _view(tensor, name, tensor.shape, _pieces(tensor))


def sliced(tensor: Tensor, box: Box) -> View:
    return _view(tensor, tensor.name, box.shape, [_piece(tensor, Region.of(box))])


def resized(tensor: Tensor, rows: int) -> View:
    """`tensor` with rows dropped from the end, or rows of zeros added there."""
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
    """Join segments along `dim`, as `groups` groups that each hold an equal share of every one.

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
    """`tensor` with its dims in this order. None adds a dim of length 1; one may be left out."""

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
    """Cast to nearest, ties to even. Reading it raises where a finite value would overflow.

    The result of arithmetic is rounded straight to `dtype`, and not to its own type first.
    """
    from stratckpt.checkpoint.operations.elementwise import Cast

    def converted(source: Tensor) -> Tensor:
        if not _is_arithmetic(source):
            return _computed(Cast(), [source], dtype)
        return cast(source, dtype) if isinstance(source, View) else replace(source, dtype=dtype)

    if dtype == tensor.dtype:
        return tensor
    # The sources are cast, so that halves still share a read and a transpose is still one step.
    pieces = _pieces(tensor)
    if not _is_arithmetic(tensor) and any(isinstance(p.source, Computed) for p in pieces):
        pieces = [_piece(tensor)]
    sources = {piece.source: converted(piece.source) for piece in pieces}
    pieces = [replace(piece, source=sources[piece.source]) for piece in pieces]
    return replace(_view(tensor, tensor.name, tensor.shape, pieces), dtype=dtype)


def provisionally_cast(tensor: Tensor, dtype: DType) -> Tensor:
    """Like `cast`, but a later cast or sum starts from the values as they were."""
    return tensor if dtype == tensor.dtype else replace(scaled(tensor, 1), dtype=dtype)


def constant(name: str, dtype: DType, shape: Shape, value: float) -> Computed:
    from stratckpt.checkpoint.operations.elementwise import Constant

    return Computed(name, dtype, shape, operation=Constant(float(value)))


def scaled(tensor: Tensor, factor: float) -> Computed:
    """Every element times `factor`."""
    from stratckpt.checkpoint.operations.elementwise import WeightedSum

    return _computed(WeightedSum((float(factor),)), [_unrounded(tensor)], tensor.dtype)


def averaged(tensors: Sequence[Tensor], coefficients: Sequence[float], dtype: DType) -> Computed:
    """The mean of tensors of one shape. The coefficients are divided by their sum."""
    from stratckpt.checkpoint.operations.elementwise import WeightedSum

    return _computed(WeightedSum.mean(coefficients), list(map(_unrounded, tensors)), dtype)


def plus_product(base: Tensor, left: Tensor, right: Tensor, scale: float) -> Computed:
    """`base + scale * left @ right`, for matrices or for stacks of them."""
    from stratckpt.checkpoint.operations.lowrank import AddProduct

    assert base.shape == (*left.shape[:-1], right.shape[-1]) and left.shape[-1] == right.shape[-2]
    return _computed(AddProduct(float(scale)), [_unrounded(base), left, right], base.dtype)


def with_row_lengths(matrix: Tensor, lengths: Tensor) -> Computed:
    """`matrix` with each row scaled to the Euclidean length that the vector `lengths` gives."""
    from stratckpt.checkpoint.operations.lowrank import ScaleRows

    return _computed(ScaleRows(), [_unrounded(matrix), lengths], matrix.dtype)


def block_counts(shape: Shape, block: Shape) -> Shape:
    """The shape of a quantized matrix's scales. Blocks at the edges may be short."""
    return tuple(-(-length // n) for length, n in zip(shape, block, strict=True))


def dequantized(matrix: Tensor, scale: Scale, dtype: DType) -> View:
    """Each value times its block's scale in float32, and then rounded to `dtype`.

    `matrix` is FP8, or has integer bytes that each hold two FP4 values, the low nibble first.
    """
    from stratckpt.checkpoint.operations.blocks import Dequantize, DequantizeFp4

    scales, block = scale
    operation = (Dequantize if matrix.dtype.code.startswith("F8") else DequantizeFp4)(block)
    shape = matrix.shape[0], matrix.shape[1] * operation.values_per_byte
    assert scales.shape == block_counts(shape, block)
    values = _computed(operation, [matrix, scales], dtype, shape)
    return _view(values, matrix.name, shape, [_piece(values)])


def quantized(matrix: Tensor, block: Shape, scales_name: str) -> tuple[Computed, Computed]:
    """`matrix` as FP8, and the float32 scales that `dequantized` takes with it."""
    from stratckpt.checkpoint.operations.blocks import FP8, BlockScales, Quantize

    inputs = [_unrounded(matrix)]
    scales = _computed(BlockScales(block), inputs, _FLOAT32, block_counts(matrix.shape, block))
    return _computed(Quantize(block), inputs, FP8), replace(scales, name=scales_name)


def _computed(
    operation: Operation, inputs: Sequence[Tensor], dtype: DType, shape: Shape | None = None
) -> Computed:
    first = inputs[0]
    return Computed(
        first.name,
        dtype,
        first.shape if shape is None else shape,
        has_layout=first.has_layout,
        inputs=tuple(inputs),
        operation=operation,
    )


def _is_arithmetic(tensor: Tensor) -> bool:
    """Whether some of it is rounded from a more exact result."""
    if isinstance(tensor, View):
        return any(_is_arithmetic(piece.source) for piece in tensor.pieces)
    return isinstance(tensor, Computed) and tensor.operation.rounds_once


def _unrounded(tensor: Tensor) -> Tensor:
    """`tensor` as an input of arithmetic: a result stays in float32, so a chain rounds once."""
    is_narrow = tensor.dtype.size < _FLOAT32.size
    return cast(tensor, _FLOAT32) if is_narrow and _is_arithmetic(tensor) else tensor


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
