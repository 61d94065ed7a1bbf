"""Elements as numbers, for the checks that must look at values. Copying never comes here."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stratckpt.weights.dtypes import INT4, DType

Array = NDArray[Any]
_CHUNK_ELEMENTS = 1 << 16


def chunks(raw: Array) -> Iterator[tuple[int, Array]]:
    """Flat pieces with their offsets, small enough to widen within the processor's cache."""
    flat = raw.reshape(-1)
    return ((at, flat[at : at + _CHUNK_ELEMENTS]) for at in range(0, flat.size, _CHUNK_ELEMENTS))


def decode(raw: Array, dtype: DType) -> Array:
    """The values of a flat array of bit patterns, in a type that numpy has."""
    if dtype.code == "BF16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    if dtype.code == "F8_E5M2":
        return (raw.astype(np.uint16) << 8).view(np.float16)
    if dtype.code == "F8_E4M3":
        return np.take(_e4m3_values(), raw)
    return raw.view(dtype.numpy)


def distance(a: Array, b: Array, dtype: DType) -> Array:
    """|a - b| as float64, for bit patterns. It is NaN between a NaN and a number."""
    if dtype.name == INT4.name:
        x, y = (np.stack([raw << 4, raw]).view(np.int8) >> 4 for raw in (a, b))
        return np.asarray(np.abs(x - y).max(axis=0), np.float64)
    x, y = decode(a, dtype), decode(b, dtype)
    if x.dtype.kind in "iu":  # Unsigned subtraction is exact where float64 is not.
        return np.where(x > y, a - b, b - a).astype(np.float64)
    with np.errstate(all="ignore"):
        gap = np.abs(x.astype(np.result_type(x, np.float64)) - y)
        return np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0.0, gap)


def magnitude(raw: Array, dtype: DType) -> Array:
    values = decode(raw, dtype)
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(values.astype(np.result_type(values, np.float64))))


def is_floating(dtype: DType) -> bool:
    return dtype.code.startswith(("F", "BF", "C"))


@cache
def _e4m3_values() -> Array:
    """A sign, four bits of exponent biased by 7, and three of mantissa. It has no infinity."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    values[-1] = np.nan
    return np.concatenate([values, -values])
