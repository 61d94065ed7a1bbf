"""Element types. Values are moved as opaque bytes, and decoded only to be compared or shown."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    """MindSpore's spelling."""
    code: str
    """Safetensors' spelling."""
    size: int
    numpy: str
    """What numpy reads the bytes as: unsigned integers where it has no such type."""
    dims_count_nibbles: bool = False
    packed_bits: int = 0
    """The bits of a value that is smaller than a byte. An element here is then a byte of a row."""
    unaligned_shape: tuple[int, ...] = ()
    """The shape in values, if packed rows end inside a byte. Here the tensor is a row of bytes."""


_LOADABLE_FROM_CKPT = (
    DType("Bool", "BOOL", 1, "u1"),
    *(DType(f"Int{8 * n}", f"I{8 * n}", n, f"<i{n}") for n in (1, 2, 4, 8)),
    *(DType(f"UInt{8 * n}", f"U{8 * n}", n, f"<u{n}") for n in (1, 2, 4, 8)),
    *(DType(f"Float{8 * n}", f"F{8 * n}", n, f"<f{n}") for n in (2, 4, 8)),
    DType("BFloat16", "BF16", 2, "<u2"),
)
_SAFETENSORS_ONLY = (
    DType("Float8E4M3FN", "F8_E4M3", 1, "u1"),
    DType("Float8E5M2", "F8_E5M2", 1, "u1"),
    DType("Float8E4M3FNUZ", "F8_E4M3FNUZ", 1, "u1"),
    DType("Float8E5M2FNUZ", "F8_E5M2FNUZ", 1, "u1"),
    DType("Float8E8M0", "F8_E8M0", 1, "u1"),
    DType("Float6E2M3", "F6_E2M3", 1, "u1", packed_bits=6),
    DType("Float6E3M2", "F6_E3M2", 1, "u1", packed_bits=6),
    DType("Float4E2M1", "F4", 1, "u1", packed_bits=4),
    DType("Complex64", "C64", 8, "<c8"),
)

INT4 = DType("Int4", "I8", 1, "i1")
"""Two values to a byte. MindSpore's shape counts the bytes, so an element here is a pair."""
INT4_BY_NIBBLE = INT4._replace(dims_count_nibbles=True)
"""The same, from a .ckpt whose dims count the values. Its shape here still counts bytes."""

BY_NAME = {dtype.name: dtype for dtype in (*_LOADABLE_FROM_CKPT, INT4)}
BY_CODE = {dtype.code: dtype for dtype in (*_LOADABLE_FROM_CKPT, *_SAFETENSORS_ONLY)}
PLAIN_FLOATS = frozenset(["F16", "BF16", "F32", "F64"])
"""The codes of the types that can be computed with as they are. FP8 needs its scales."""
