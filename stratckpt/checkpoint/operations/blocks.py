"""Matrices that are stored in few bits, with a scale for each block. Edge blocks may be short."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np

from stratckpt.checkpoint.computed import Computed, Operand, Operation
from stratckpt.checkpoint.model import Tensor
from stratckpt.core.box import Box, Shape
from stratckpt.errors import StratckptError
from stratckpt.weights.casting import CHUNK_ELEMENTS, Rounding, Scratch, arithmetic
from stratckpt.weights.dtypes import BY_CODE, DType
from stratckpt.weights.numbers import Array, as_numbers, number_type

FP8 = BY_CODE["F8_E4M3"]
_LARGEST_FP8 = np.float32(448)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class _Blockwise(Operation):
    block: Shape

    def blocks_of(self, box: Box) -> Box:
        """The blocks that meet a box of the matrix, which is a box of its scales."""
        return Box(
            tuple(start // n for start, n in zip(box.start, self.block, strict=True)),
            tuple(-(-stop // n) for stop, n in zip(box.stop, self.block, strict=True)),
        )

    def elements_of(self, blocks: Box, shape: Shape) -> Box:
        stops = zip(blocks.stop, self.block, shape, strict=True)
        return Box(
            tuple(start * n for start, n in zip(blocks.start, self.block, strict=True)),
            tuple(min(stop * n, length) for stop, n, length in stops),
        )

    def _spread(self, scales: Array, box: Box) -> Iterator[tuple[slice, Array]]:
        """Chunks of a box's rows, each with its elements' scales, ready to be broadcast.

        `scales` are those of the blocks that the box meets.
        """
        (height, width), (rows, columns) = self.block, box.shape
        above, before = box.start[0] % height, box.start[1] % width
        step = max(1, CHUNK_ELEMENTS // columns)
        if height == 1:
            for at in range(0, rows, step):
                spread = scales[at : at + step].repeat(width, axis=1)
                yield slice(at, at + step), spread[:, before : before + columns]
            return
        by_column = (before + np.arange(columns)) // width
        for number, row in enumerate(scales):
            spread, stop = row[by_column], min((number + 1) * height - above, rows)
            for at in range(max(number * height - above, 0), stop, step):
                yield slice(at, min(at + step, stop)), spread


@dataclass(frozen=True)
class Dequantize(_Blockwise):
    """From an FP8 matrix and its scales: each value times its block's scale, in float32."""

    code = "dequantize"
    values_per_byte: ClassVar[int] = 1

    def needs(self, box: Box, inputs: Sequence[Tensor]) -> Sequence[Box]:
        packed = self.values_per_byte
        stored = box.with_span(1, box.start[1] // packed, -(-box.stop[1] // packed))
        return stored, self.blocks_of(box)

    def apply(self, out: Operand, inputs: Sequence[Operand]) -> None:
        matrix, scales = inputs
        table, scratch = self._table(matrix.dtype), Scratch(np.float32)
        rounding = Rounding(out.name, out.dtype)
        skipped = out.box.start[1] % self.values_per_byte
        with arithmetic(out.name):
            factors = as_numbers(scales.bits, scales.dtype).astype(np.float32)
            for rows, spread in self._spread(factors, out.box):
                codes = matrix.bits[rows]
                values = scratch.shaped((len(codes), codes.shape[1] * self.values_per_byte))
                table.take(codes, out=values.view(table.dtype), mode="wrap")
                values = values[:, skipped : skipped + out.box.shape[1]]
                values *= spread
                rounding.into(out.bits[rows], values)

    def _table(self, dtype: DType) -> Array:
        """For each byte, its values as float32, together as one element."""
        return as_numbers(np.arange(256, dtype=np.uint8), dtype).astype(np.float32)


@dataclass(frozen=True)
class DequantizeFp4(Dequantize):
    """Like `Dequantize`, from bytes that each hold two E2M1 values, the low nibble first."""

    code = "dequantize fp4"
    values_per_byte = 2

    def _table(self, dtype: DType) -> Array:
        magnitudes, codes = np.array(_E2M1, np.float32), np.arange(256)
        values = np.concatenate([magnitudes, -magnitudes])
        return np.stack([values[codes & 15], values[codes >> 4]], axis=1).view(np.uint64).ravel()


@dataclass(frozen=True)
class _Quantizing(_Blockwise):
    """What a matrix's FP8 values and its scales share, so that it is read once for both."""

    def shared_read(self, inputs: Sequence[Tensor]) -> Hashable:
        [matrix] = inputs
        return self.block, matrix.shared_read or matrix

    def _rows_of_blocks(self, matrix: Tensor, nbytes: int) -> int:
        """How many rows of blocks a band takes: at least one, since a block is no use in parts."""
        return max(1, nbytes // (self.block[0] * max(matrix.shape[1], 1) * matrix.widest_element))

    def _scales(self, matrix: Operand) -> Array:
        """The scales of whole blocks: the largest magnitude / 448, or 1 where all are zero."""
        (height, width), (rows, columns) = self.block, matrix.bits.shape
        # Without their signs, floats are in the order of their bit patterns, with NaNs last.
        # Negative ones are the largest as unsigned integers, and positive ones as signed.
        unsigned, signed = matrix.bits, matrix.bits.view(f"<i{matrix.dtype.size}")
        no_sign, edges = np.iinfo(signed.dtype).max, np.arange(0, columns, width)
        peaks = np.empty((-(-rows // height), len(edges)), unsigned.dtype)
        for number, at in enumerate(range(0, rows, height)):
            negative = unsigned[at : at + height].max(axis=0) & no_sign
            positive = signed[at : at + height].max(axis=0).view(unsigned.dtype) & no_sign
            peaks[number] = np.maximum.reduceat(np.maximum(negative, positive), edges)
        with np.errstate(all="ignore"):
            largest = as_numbers(peaks, matrix.dtype).astype(np.float32)
        if not np.isfinite(largest).all():
            raise StratckptError(
                f"{matrix.name} has {'a NaN' if np.isnan(largest).any() else 'an infinity'}, "
                "so it cannot be quantized",
                hint="find the last good save with show --steps --stats, and give it as --step",
            )
        scales = np.maximum(largest / _LARGEST_FP8, np.finfo(np.float32).smallest_normal)
        return np.where(largest > 0, scales, np.float32(1))


@dataclass(frozen=True)
class BlockScales(_Quantizing):
    """The scales that go with `Quantize`."""

    code = "block scales"

    def needs(self, box: Box, inputs: Sequence[Tensor]) -> Sequence[Box]:
        return [self.elements_of(box, inputs[0].shape)]

    def bands(self, tensor: Computed, box: Box, nbytes: int) -> Iterator[Box]:
        return box.bands(self._rows_of_blocks(tensor.inputs[0], nbytes) * tensor.shape[1])

    def apply(self, out: Operand, inputs: Sequence[Operand]) -> None:
        out.bits.view(np.float32)[...] = self._scales(inputs[0])


@dataclass(frozen=True)
class Quantize(_Quantizing):
    """Each value over its block's scale in float32, rounded to the nearest E4M3, ties to even."""

    code = "quantize"

    def needs(self, box: Box, inputs: Sequence[Tensor]) -> Sequence[Box]:
        return [self.elements_of(self.blocks_of(box), inputs[0].shape)]

    def bands(self, tensor: Computed, box: Box, nbytes: int) -> Iterator[Box]:
        rows = self._rows_of_blocks(tensor.inputs[0], nbytes) * self.block[0]
        return box.bands(rows * tensor.shape[1])

    def apply(self, out: Operand, inputs: Sequence[Operand]) -> None:
        [matrix] = inputs
        wanted = matrix.bits[out.box.slices_in(matrix.box)]
        quotients, scratch = Scratch(np.float32), Scratch(np.uint32)
        for rows, spread in self._spread(self._scales(matrix), out.box):
            values = quotients.widened(wanted[rows], matrix.dtype)
            values /= spread
            # The upper half with a sticky last bit is enough to round by.
            words, halves = values.view(np.uint32), scratch.shaped(values.shape)
            np.bitwise_and(words, 0xFFFF, out=halves)
            halves += 0xFFFF
            halves |= words
            halves >>= 16
            _fp8_by_upper_half().take(halves, out=out.bits[rows], mode="wrap")


@cache
def _fp8_by_upper_half() -> Array:
    with np.errstate(all="ignore"):
        values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
        return values.astype(number_type(FP8)).view(np.uint8)
