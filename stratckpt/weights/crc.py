"""CRC-32 arithmetic, so that pieces can be summed by any thread in any order."""

from zlib_ng.zlib_ng import crc32, crc32_combine

__all__ = ["append", "append_zeros", "crc32", "shifted"]

_ONES = 0xFFFFFFFF
_PERIOD = _ONES  # Shifting by this many bytes is the identity.


def shifted(crc: int, following: int) -> int:
    """A piece's part in the CRC of a whole that has `following` more bytes. Parts add by xor."""
    return crc32_combine(crc, 0, following % _PERIOD)


def append(crc: int, next_crc: int, next_length: int) -> int:
    return shifted(crc, next_length) ^ next_crc


def append_zeros(crc: int, count: int) -> int:
    return shifted(crc ^ _ONES, count) ^ _ONES
