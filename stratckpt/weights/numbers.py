"""Elements as numbers, for the checks that must look at values. Copying never comes here."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stratckpt.weights.dtypes import INT4, DType

Array = NDArray[Any]
_CHUNK_ELEMENTS = 1 << 16
_ML_DTYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def chunks(raw: Array) -> Iterator[tuple[int, Array]]:
    """Flat pieces with their offsets, small enough to widen within the processor's cache."""
    flat = raw.reshape(-1)
    return ((at, flat[at : at + _CHUNK_ELEMENTS]) for at in range(0, flat.size, _CHUNK_ELEMENTS))


def number_type(dtype: DType) -> Any:
    """numpy's type for a dtype. ml_dtypes has the floats that numpy lacks."""
    if dtype.code not in _ML_DTYPES:
        return np.dtype(dtype.numpy)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, _ML_DTYPES[dtype.code]))


def as_numbers(raw: Array, dtype: DType) -> Array:
    """The values of an array of bit patterns, without a copy."""
    values: Array = raw.view(number_type(dtype))
    return values


def decode(raw: Array, dtype: DType) -> Array:
    """The values of an array of bit patterns, in a type that all of numpy's functions take."""
    values = as_numbers(raw, dtype)
    with np.errstate(invalid="ignore"):  # For signalling NaNs.
        return values.astype(np.float32) if dtype.code in _ML_DTYPES else values


def distance(a: Array, b: Array, dtype: DType) -> Array:
    """|a - b| as float64, for bit patterns. It is NaN between a NaN and a number."""
    if dtype.name == INT4.name:
        x, y = (np.stack([raw << 4, raw]).view(np.int8) >> 4 for raw in (a, b))
        return np.asarray(np.abs(x - y).max(axis=0), np.float64)
    if dtype.packed_bits:  # Its values are not unpacked, so no tolerance covers a difference.
        return np.where(a == b, 0.0, np.inf)
    x, y = as_numbers(a, dtype), as_numbers(b, dtype)
    if x.dtype.kind in "iu":  # Unsigned subtraction is exact where float64 is not.
        return np.where(x > y, a - b, b - a).astype(np.float64)
    return distance_across(a, dtype, b, dtype)


def distance_across(a: Array, a_type: DType, b: Array, b_type: DType) -> Array:
    """Like `distance`, between any two types that `is_decodable` holds for."""
    x, y = widened(a, a_type), widened(b, b_type)
    with np.errstate(all="ignore"):
        return np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0.0, np.abs(x - y))


def widened(raw: Array, dtype: DType) -> Array:
    """The values of an array of bit patterns as float64, or as complex128."""
    values = decode(raw, dtype)
    with np.errstate(all="ignore"):
        return values.astype(np.result_type(values, np.float64))


def is_decodable(dtype: DType) -> bool:
    """Whether an element is one value, and not a byte that packs several."""
    return dtype.name != INT4.name and not dtype.packed_bits


def is_floating(dtype: DType) -> bool:
    return dtype.code.startswith(("F", "BF", "C")) and not dtype.packed_bits
