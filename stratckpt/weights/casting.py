"""Widening bit patterns to numbers that can be computed with, and rounding those back."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from types import EllipsisType

import numpy as np

from stratckpt.core.box import Box, Shape
from stratckpt.errors import StratckptError
from stratckpt.weights.dtypes import DType
from stratckpt.weights.numbers import Array, as_numbers, number_type

CHUNK_ELEMENTS = 1 << 16
"""As float32, a chunk and its scratch stay in the processor's cache."""


def chunks_of(shape: Shape) -> Iterator[tuple[slice | EllipsisType, ...]]:
    """Indexes that cut an array into chunks."""
    whole = Box.whole(shape)
    return ((*band.slices_in(whole), ...) for band in whole.bands(CHUNK_ELEMENTS))


def precision_for(dtype: DType) -> type[np.floating]:
    """The type to compute a result of `dtype` in: one with at least twice its digits."""
    return np.float64 if dtype.size >= 4 else np.float32


class Scratch:
    """Memory that is used again for each chunk, since fresh pages cost more than the arithmetic."""

    def __init__(self, number: type[np.generic]) -> None:
        self._flat = np.empty(0, number)

    def shaped(self, shape: Shape) -> Array:
        if (size := prod(shape)) >= self._flat.size:
            self._flat = np.empty(size + 1, self._flat.dtype)  # One more, for `upper_halves`.
        return self._flat[:size].reshape(shape)

    def upper_halves(self, shape: Shape) -> Array:
        """32-bit words that begin two bytes into those of `shaped`.

        A bfloat16 is the upper half of a float32, which is the lower half of one of these. So a
        cast to or from them converts in one pass, where a shift would take another.
        """
        return np.ndarray(shape, "<u4", self._flat, offset=2)

    def widened(self, bits: Array, dtype: DType) -> Array:
        """A copy of the values of an array of bit patterns, in this scratch's type."""
        values = self.shaped(bits.shape)
        if dtype.code == "BF16" and values.itemsize == 4:  # Four times as quick as ml_dtypes.
            self._flat[0] = 0
            self.upper_halves(bits.shape)[...] = bits
        else:
            values[...] = as_numbers(bits, dtype)
        return values


class Rounding:
    """Rounds chunks of a tensor to nearest, ties to even."""

    def __init__(self, name: str, dtype: DType) -> None:
        self._name, self._dtype = name, dtype
        self._words = Scratch(np.uint32)

    def into(self, out: Array, values: Array) -> bool:
        """Round float32 or float64 `values`. Raises if a finite one would become infinite.

        Returns False if some may be NaNs or infinities.
        """
        to = self._dtype
        limit = 65504.0 if to.code == "F16" else 3e38
        is_in_range = -limit <= values.min() <= values.max() <= limit  # So none is a NaN either.
        with np.errstate(all="ignore"):
            narrow = _to_odd(values) if values.itemsize > 4 > to.size else values
            if is_in_range and to.code == "BF16":
                self._to_bfloat16(out, narrow.view(np.uint32))
                return True
            rounded = out.view(number_type(to))
            rounded[...] = narrow
            if not is_in_range and (lost := values[np.isinf(rounded) & np.isfinite(values)]).size:
                raise StratckptError(
                    f"{self._name}: its value {lost[0]:g} would become infinite in "
                    f"{to.name.lower()}",
                    hint="pick a --dtype with a wider range",
                )
        return bool(is_in_range)

    def _to_bfloat16(self, out: Array, words: Array) -> None:
        """For finite values. This is three times as quick as ml_dtypes."""
        nudged = self._words.shaped(words.shape)
        np.right_shift(words, 16, out=nudged)
        nudged &= 1
        nudged += 0x7FFF
        nudged += words
        out[...] = self._words.upper_halves(words.shape)


@contextmanager
def arithmetic(name: str) -> Iterator[None]:
    """Lets NaNs and infinities through, but raises where finite values give an infinite one."""
    try:
        with np.errstate(all="ignore", over="raise"):
            yield
    except FloatingPointError:
        raise StratckptError(f"{name}: its values are too large to compute with") from None


def _to_odd(values: Array) -> Array:
    """float64 as float32 with a sticky last bit, so that rounding it again is still correct."""
    narrow = values.astype(np.float32)
    bits = narrow.view(np.uint32)
    is_inexact = np.isfinite(values) & (narrow != values)
    bits -= is_inexact & (np.abs(narrow) > np.abs(values))
    bits |= is_inexact
    return narrow
