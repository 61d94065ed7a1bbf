"""The only code that changes a value: casts and dequantization, on arrays of bit patterns."""

import numpy as np

from stratckpt.core.box import Shape
from stratckpt.errors import StratckptError
from stratckpt.weights.dtypes import DType
from stratckpt.weights.numbers import Array, as_numbers, number_type

_CHUNK_ELEMENTS = 1 << 17  # Widened to float32, a chunk stays in the processor's cache.


def cast_into(out: Array, to: DType, raw: Array, dtype: DType, name: str) -> None:
    """Round to nearest, ties to even. Raises if a finite value would become infinite."""
    if not raw.ndim:
        out, raw = out[None], raw[None]
    step = max(1, _CHUNK_ELEMENTS * len(raw) // raw.size)
    for at in range(0, len(raw), step):
        _round_into(out[at : at + step], to, as_numbers(raw[at : at + step], dtype), name)


def dequantize_into(
    out: Array,
    to: DType,
    raw: Array,
    dtype: DType,
    factors: Array,
    block: Shape,
    start: tuple[int, ...],
    name: str,
) -> None:
    """`raw` is the part of a matrix from `start` on, and `factors` those of the blocks it meets."""
    values = as_numbers(np.arange(256, dtype=np.uint8), dtype).astype(np.float32)
    skipped_rows, skipped_columns = (at % n for at, n in zip(start, block, strict=True))
    for number, row in enumerate(factors.astype(np.float32)):
        first = number * block[0] - skipped_rows
        rows = slice(max(first, 0), first + block[0])
        by_column = row[(skipped_columns + np.arange(raw.shape[1])) // block[1]]
        with np.errstate(all="ignore"):
            _round_into(out[rows], to, values.take(raw[rows]) * by_column, name)


def _round_into(out: Array, to: DType, values: Array, name: str) -> None:
    rounded = out.view(number_type(to))
    with np.errstate(all="ignore"):
        if values.dtype != np.float64:
            values = values.astype(np.float32, copy=False)  # Exact.
        rounded[...] = _to_odd(values) if values.itemsize > 4 > to.size else values
        # Only values near the limit can overflow, and nearly all chunks have none.
        limit = 65504.0 if to.code == "F16" else 3e38
        if not -limit <= values.min() <= values.max() <= limit:
            lost = values[np.isinf(rounded) & np.isfinite(values)]
            if lost.size:
                raise StratckptError(
                    f"{name}: its value {lost[0]:g} would become infinite in {to.name.lower()}",
                    hint="pick a --dtype with a wider range",
                )


def _to_odd(values: Array) -> Array:
    """float64 as float32 with a sticky last bit, so that rounding it again is still correct."""
    narrow = values.astype(np.float32)
    bits = narrow.view(np.uint32)
    is_inexact = np.isfinite(values) & (narrow != values)
    bits -= is_inexact & (np.abs(narrow) > np.abs(values))
    bits |= is_inexact
    return narrow
