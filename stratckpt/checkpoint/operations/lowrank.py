"""The arithmetic of adapters: adding a product of two thin matrices, and DoRA's rescaling."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stratckpt.checkpoint.computed import Operand, Operation
from stratckpt.checkpoint.model import Tensor
from stratckpt.core.box import Box
from stratckpt.errors import StratckptError
from stratckpt.weights.casting import CHUNK_ELEMENTS, Rounding, Scratch, arithmetic, precision_for
from stratckpt.weights.numbers import Array, as_numbers

_FLOAT64_BITS = 53
_TILE_ROWS = 64


@dataclass(frozen=True)
class AddProduct(Operation):
    """`base + scale * left @ right`. With three dims, for each index of the first.

    BLAS sums in an order that depends on the shapes, the threads and the processor. So each row of
    `left` and each column of `right` is first rounded to a fixed point, about 24 bits below its
    largest element. Every partial sum is then exact in float64, and the order cannot matter.
    """

    code = "add product"
    rounds_once = True
    scale: float

    def needs(self, box: Box, inputs: Sequence[Tensor]) -> Sequence[Box]:
        last, rank = len(box.start) - 1, inputs[1].shape[-1]
        return box, box.with_span(last, 0, rank), box.with_span(last - 1, 0, rank)

    def apply(self, out: Operand, inputs: Sequence[Operand]) -> None:
        with arithmetic(out.name):
            for at in np.ndindex(out.bits.shape[:-2]):
                self._add(*(one._replace(bits=one.bits[at]) for one in (out, *inputs)))

    def _add(self, out: Operand, base: Operand, left: Operand, right: Operand) -> None:
        number, (rows, columns) = precision_for(out.dtype), out.bits.shape
        products, updates, totals = Scratch(np.float64), Scratch(number), Scratch(number)
        rights, rounding = Scratch(np.float64), Rounding(out.name, out.dtype)
        bits = _FLOAT64_BITS - (len(right.bits) - 1).bit_length()
        lefts = as_numbers(left.bits, left.dtype).astype(np.float64) * self.scale
        _fix_point(lefts, 1, bits - bits // 2, left.name)
        width = CHUNK_ELEMENTS // max(min(rows, _TILE_ROWS), len(right.bits)) or 1
        for first in range(0, columns, width):
            factor = rights.widened(right.bits[:, first : first + width], right.dtype)
            _fix_point(factor, 0, bits // 2, right.name)
            for at in range(0, rows, _TILE_ROWS):
                tile = slice(at, at + _TILE_ROWS), slice(first, first + width)
                total = totals.widened(base.bits[tile], base.dtype)
                update = np.matmul(lefts[tile[0]], factor, out=products.shaped(total.shape))
                if number is not np.float64:
                    update, product = updates.shaped(total.shape), update
                    update[...] = product
                total += update
                rounding.into(out.bits[tile], total)


@dataclass(frozen=True)
class ScaleRows(Operation):
    """Each row of a matrix, scaled to the Euclidean length that a vector gives for it."""

    code = "scale rows"
    rounds_once = True

    def needs(self, box: Box, inputs: Sequence[Tensor]) -> Sequence[Box]:
        return box.with_span(1, 0, inputs[0].shape[1]), Box(box.start[:1], box.stop[:1])

    def apply(self, out: Operand, inputs: Sequence[Operand]) -> None:
        matrix, lengths = inputs
        values, squares = Scratch(np.float64), Scratch(np.float64)
        narrow, rounding = Scratch(precision_for(out.dtype)), Rounding(out.name, out.dtype)
        wanted = as_numbers(lengths.bits, lengths.dtype).astype(np.float64)
        columns = slice(out.box.start[1], out.box.stop[1])
        step = max(1, CHUNK_ELEMENTS // matrix.bits.shape[1])
        with arithmetic(out.name):
            for at in range(0, len(wanted), step):
                rows = values.widened(matrix.bits[at : at + step], matrix.dtype)
                found = np.sqrt(np.square(rows, out=squares.shaped(rows.shape)).sum(axis=1))
                factors = wanted[at : at + step] / np.where(found == 0, 1, found)
                scaled = narrow.shaped(rows[:, columns].shape)
                np.multiply(rows[:, columns], factors[:, None], out=scaled, casting="same_kind")
                rounding.into(out.bits[at : at + step], scaled)


def _fix_point(values: Array, axis: int, bits: int, name: str) -> None:
    """Round in place, to `bits` bits below the largest magnitude along `axis`."""
    largest = np.maximum(values.max(axis, keepdims=True), -values.min(axis, keepdims=True))
    if not np.isfinite(largest).all():
        raise StratckptError(
            f"{name} has a NaN or an infinity, so it cannot be merged",
            hint="pick an earlier save with --step",
        )
    # Beside a number this large, float64 has no room for the bits that are to go.
    large = np.ldexp(1.5, np.frexp(largest)[1] + _FLOAT64_BITS - 1 - bits)
    values += large
    values -= large
