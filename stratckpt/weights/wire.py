"""Protobuf's framing, for files too large to hand to the protobuf library."""

VARINT = 0
DELIMITED = 2


def tag(field: int, wire_type: int) -> int:
    return field << 3 | wire_type


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at `at`, and where it ends. Raises IndexError if `data` ends first."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError("a number is longer than 10 bytes")


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def delimited(field: int, start: bytes, remaining: int = 0) -> bytes:
    """The beginning of a field whose content is `start` and `remaining` more bytes."""
    return bytes([tag(field, DELIMITED)]) + varint(len(start) + remaining) + start
