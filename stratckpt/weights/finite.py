"""Finding NaN and infinity by their bits, so that no value is decoded."""

from typing import TYPE_CHECKING

from stratckpt.weights.dtypes import DType

if TYPE_CHECKING:
    from stratckpt.weights.numbers import Array

_CHUNK_BYTES = 512 << 10  # The second pass over a chunk finds it in the processor's cache.
_LEAST_BAD_MAGNITUDE = {
    "F8_E4M3": 0x7F,
    "F8_E5M2": 0x7C,
    "F16": 0x7C00,
    "BF16": 0x7F80,
    "F32": 0x7F80_0000,
    "C64": 0x7F80_0000,
    "F64": 0x7FF0 << 48,
}
_ONLY_NAN = {"F8_E4M3FNUZ": 0x80, "F8_E5M2FNUZ": 0x80, "F8_E8M0": 0xFF}


def can_be_non_finite(dtype: DType) -> bool:
    return dtype.code in _LEAST_BAD_MAGNITUDE or dtype.code in _ONLY_NAN


def is_finite(data: memoryview, dtype: DType) -> bool:
    """Whether no element is NaN or infinite.

    Read as signed integers, the largest is the largest positive value. Read as unsigned, it is
    the negative value of the largest magnitude. So two maxima settle it, and nothing is written.
    """
    if not can_be_non_finite(dtype):
        return True
    if dtype.code in _ONLY_NAN:
        return not non_finite_mask(data, dtype).any()
    least, sign = _LEAST_BAD_MAGNITUDE[dtype.code], _sign_bit(dtype)
    for at in range(0, len(data), _CHUNK_BYTES):
        bits = _bits(data[at : at + _CHUNK_BYTES], dtype)
        if int(bits.max()) >= sign + least or int(bits.view(f"<i{bits.itemsize}").max()) >= least:
            return False
    return True


def non_finite_mask(data: memoryview, dtype: DType) -> "Array":
    """Whether each element is NaN or infinite, for a type that `can_be_non_finite`."""
    bits = _bits(data, dtype)
    mask: Array
    if dtype.code in _ONLY_NAN:
        mask = bits == _ONLY_NAN[dtype.code]
    else:
        mask = bits & (_sign_bit(dtype) - 1) >= _LEAST_BAD_MAGNITUDE[dtype.code]
    return mask[::2] | mask[1::2] if dtype.code == "C64" else mask


def _bits(data: memoryview, dtype: DType) -> "Array":
    import numpy as np  # Commands that scan nothing start without it.

    return np.frombuffer(data, f"<u{_number_bytes(dtype)}")


def _sign_bit(dtype: DType) -> int:
    return 1 << (8 * _number_bytes(dtype) - 1)


def _number_bytes(dtype: DType) -> int:
    """The size of one number. A complex element is two numbers."""
    return dtype.size // 2 if dtype.code == "C64" else dtype.size
