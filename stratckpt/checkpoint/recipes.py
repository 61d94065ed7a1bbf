"""How a tensor's values are made, as text that is the same on every machine and in every release.

An output's identity hashes the recipes of its tensors. If a spelling here changed, no unfinished
output could be carried on, so each is written out and pinned by a test. Stored tensors, views,
casts and FP8 dequantizing are spelt as in version 2 of the record, where the last two were
properties of a view's piece. Any other operation is spelt by its code and its fields.
"""

from dataclasses import astuple
from typing import Any

from stratckpt.checkpoint.computed import Computed
from stratckpt.checkpoint.model import Tensor
from stratckpt.checkpoint.view import Piece, View
from stratckpt.core.region import Region
from stratckpt.weights.dtypes import DType

_CAST, _DEQUANTIZE = "cast", "dequantize"


def recipe_of(tensor: Tensor) -> str:
    if isinstance(tensor, View):
        pieces = ", ".join(map(_piece, tensor.pieces))
        scaled = (p.source for p in tensor.pieces if _code(p.source) == _DEQUANTIZE)
        blocks = sorted({_fields(source)[0] for source in scaled})
        return f"({tensor.name!r}, {tensor.dtype.name!r}, {tensor.shape}, [{pieces}], {blocks})"
    if isinstance(tensor, Computed):
        inputs = ", ".join(map(recipe_of, tensor.inputs))
        operation = f"{tensor.operation.code}{_fields(tensor)}"
        return f"({tensor.name!r}, {tensor.dtype.name!r}, {tensor.shape}, {operation}, [{inputs}])"
    stored = f"{tensor.shape}, {tensor.content!r}, {tensor.first_copy_only}"
    return f"({tensor.name!r}, {dtype_recipe(tensor.dtype)}, {stored})"


def _piece(piece: Piece) -> str:
    source, factors = piece.source, None
    if isinstance(source, Computed) and _code(source) in (_CAST, _DEQUANTIZE):
        factors = recipe_of(source.inputs[1]) if _code(source) == _DEQUANTIZE else None
        source = source.inputs[0]
    regions = f"{_region(piece.taken)}, {_region(piece.placed)}"
    return f"({recipe_of(source)}, {regions}, {piece.axes}, {factors})"


def _code(tensor: Tensor) -> str | None:
    return tensor.operation.code if isinstance(tensor, Computed) else None


def _fields(tensor: Tensor) -> tuple[Any, ...]:
    assert isinstance(tensor, Computed)
    return astuple(tensor.operation)


def _region(region: Region) -> str:
    stripes = region.stripes and "Stripes(dim={}, run={}, period={}, offset={})".format(
        *region.stripes
    )
    return f"Region(start={region.start}, shape={region.shape}, stripes={stripes})"


def dtype_recipe(dtype: DType) -> str:
    return (
        f"DType(name={dtype.name!r}, code={dtype.code!r}, size={dtype.size}, "
        f"numpy={dtype.numpy!r}, dims_count_nibbles={dtype.dims_count_nibbles}, "
        f"packed_bits={dtype.packed_bits}, unaligned_shape={dtype.unaligned_shape})"
    )
