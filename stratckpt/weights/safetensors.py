"""Safetensors, with what MindSpore keeps in the header: Int4 marks and a checksum."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import orjson

from stratckpt.core.box import Shape
from stratckpt.core.limits import MAX_DIMS, MAX_HEADER_BYTES
from stratckpt.errors import StratckptError
from stratckpt.findings import FormatError
from stratckpt.storage.store import Extent, Source, cut_short
from stratckpt.weights import crc
from stratckpt.weights.dtypes import BY_CODE, INT4, INT4_BY_NIBBLE, DType
from stratckpt.weights.index import Blueprint, Index, StoredTensor, TensorInfo, corrupt

REDUNDANCY_KEY = "remove_redundancy"
INDEX_SUFFIX = ".index.json"
"""Added to a file's name, for the index of the parts that stand in for that file."""
_METADATA = "__metadata__"
_CHECKSUM_KEY = "crc_num"
_CHECKSUM_DIGITS = 10
_LEADING_METADATA = re.compile(rb'\{"__metadata__": ?(\{(?:[ ,:]|"[^"\\]*(?:\\.[^"\\]*)*")*\})')
# The format has no place for these two, so they go under keys that other readers ignore.
_STRING_KEY = "stratckpt.string."
_NIBBLES_KEY = "stratckpt.nibbles."
_LENGTH_BYTES = 8

_Table = dict[str, StoredTensor]


class _Parsed(NamedTuple):
    tensors: _Table
    data_bytes: int
    metadata: Mapping[str, str] | None
    """None where it comes first in the header, and so is each file's own."""


@dataclass
class Indexer:
    """Indexes files. The ranks of a stage list the same tensors, so those are parsed only once."""

    _parsed: dict[object, _Parsed] = field(default_factory=dict)
    _latest: tuple[bytes, bytes] = (b"", b"")
    """A text and its digest. Comparing with it is quicker than hashing again."""

    def __call__(self, source: Source) -> Index:
        path, size, text = source.name, source.status.size, _read_header(source)
        found = _LEADING_METADATA.match(text)
        leading = _checked_metadata(_loads(found[1], path), path) if found else None
        rest = text[found.end() :].rstrip(b" ") if found else text
        key = self._digest(rest), bool(found), tuple(_int4_marks(leading or {}).items())
        parsed = self._parsed.get(key) or self._parsed.setdefault(key, _parse(text, leading, path))
        tensors, data_start = parsed.tensors, _LENGTH_BYTES + len(text)
        _check_size(tensors, parsed.data_bytes, size - data_start, path)

        metadata = dict((leading if parsed.metadata is None else parsed.metadata) or {})
        for name in _int4_marks(metadata).keys() & tensors.keys():
            del metadata[name]
            metadata.pop(_NIBBLES_KEY + name, None)
        digits = metadata.pop(_CHECKSUM_KEY, None)
        if digits is not None and not (digits.isdecimal() and len(digits) <= _CHECKSUM_DIGITS):
            raise corrupt(path, f"{_CHECKSUM_KEY} is {digits[:20]!r}; expected a CRC-32")
        string_keys = sorted(key for key in metadata if key.startswith(_STRING_KEY))
        strings = {key.removeprefix(_STRING_KEY): metadata.pop(key) for key in string_keys}
        checksum = None if digits is None else int(digits)
        return Index("safetensors", tensors, size, data_start, strings, metadata, checksum)

    def _digest(self, text: bytes) -> bytes:
        latest = self._latest
        if text != latest[0]:
            self._latest = latest = text, hashlib.sha256(text).digest()
        return latest[1]


def lay_out(
    tensors: Iterable[TensorInfo],
    strings: Mapping[str, str],
    metadata: Mapping[str, str],
    checksummed: bool,
) -> Blueprint:
    stored = {}
    at = 0
    # Wide types go first, so that every tensor is aligned for readers that map the file.
    for info in sorted(tensors, key=lambda info: -info.dtype.size):
        if info.name == _METADATA:
            raise StratckptError(f"safetensors cannot hold a tensor named {_METADATA}")
        stored[info.name] = StoredTensor(info.dtype, info.shape, (Extent(at, info.nbytes),))
        at += info.nbytes
    metadata = {"format": "ms", **metadata}
    longest = _header(stored, strings, metadata, "0" * _CHECKSUM_DIGITS if checksummed else None)
    start = _LENGTH_BYTES + len(longest) + -len(longest) % 8
    checksum = 0 if checksummed else None
    index = Index("safetensors", stored, start + at, start, strings, metadata, checksum)
    return Blueprint(index, () if checksummed else (_framed(index, longest),))


def checksum(index: Index, read: Callable[[Extent], bytes], crc_of: Callable[[Extent], int]) -> int:
    """The CRC-32 of each name and then its data, in the order of the names."""
    total = 0
    for name, (dtype, shape, (extent,)) in sorted(index.tensors.items()):
        total = crc.crc32(name.encode(), total)
        # MindSpore sums `bytes(array)`, and for an integer scalar n that is n zeros.
        if not shape and dtype.code[0] in "IU":
            value = int.from_bytes(read(extent), "little", signed=dtype.code[0] == "I")
            if value >= 0:
                total = crc.append_zeros(total, value)
                continue
        total = crc.append(total, crc_of(extent), extent.length)
    return total


def seal(index: Index, value: int) -> tuple[int, bytes]:
    """Where the checksum goes, and in what form."""
    return _framed(index, _header(index.tensors, index.strings, index.metadata, str(value)))


def _header(
    tensors: Mapping[str, StoredTensor],
    strings: Mapping[str, str],
    metadata: Mapping[str, str],
    checksum: str | None,
) -> bytes:
    notes = {**metadata, **{_STRING_KEY + name: text for name, text in strings.items()}}
    entries = {}
    for name, (dtype, shape, [(offset, length)]) in tensors.items():
        span = [offset, offset + length]
        entries[name] = {
            "dtype": dtype.code,
            "shape": _in_values(name, dtype, shape),
            "data_offsets": span,
        }
        if dtype.name == INT4.name:
            notes[name] = INT4.name
        if dtype.dims_count_nibbles:
            notes[_NIBBLES_KEY + name] = "True"
    if checksum is not None:
        notes[_CHECKSUM_KEY] = checksum
    return orjson.dumps({_METADATA: dict(sorted(notes.items())), **entries})


def _framed(index: Index, header: bytes) -> tuple[int, bytes]:
    length = index.data_start - _LENGTH_BYTES
    return 0, length.to_bytes(_LENGTH_BYTES, "little") + header.ljust(length)


def _read_header(source: Source) -> bytes:
    path, size = source.name, source.status.size
    length = int.from_bytes(source.read(0, _LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise corrupt(
            path, f"its header claims {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}"
        )
    if _LENGTH_BYTES + length > size:
        raise cut_short(path, f"its header claims {length:,} bytes; the file has {size:,}")
    return bytes(source.read(_LENGTH_BYTES, length))


def _parse(text: bytes, leading: Mapping[str, str] | None, path: str) -> _Parsed:
    header = _loads(text, path)
    if not isinstance(header, dict):
        raise corrupt(path, "its header is not a JSON object")
    metadata = _checked_metadata(header.pop(_METADATA, None) or {}, path)
    tensors, data_bytes = _table(header, _int4_marks(metadata), path)
    return _Parsed(tensors, data_bytes, None if metadata == leading else metadata)


def _loads(text: bytes, path: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise corrupt(path, f"its header is not JSON: {error}") from None


def _checked_metadata(metadata: object, path: str) -> dict[str, str]:
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise corrupt(path, f"{_METADATA} is not a map of strings")
    return metadata


def _int4_marks(metadata: Mapping[str, str]) -> dict[str, DType]:
    return {
        name: INT4_BY_NIBBLE if metadata.get(_NIBBLES_KEY + name) else INT4
        for name in sorted(metadata)
        if metadata[name] == INT4.name
    }


def _table(header: dict[str, Any], int4: Mapping[str, DType], path: str) -> tuple[_Table, int]:
    """The tensors in the order of their bytes, and how many bytes those are."""
    entries = ((name, _stored(name, entry, int4.get(name), path)) for name, entry in header.items())
    table = dict(sorted(entries, key=lambda entry: entry[1].extents))
    at = 0
    for name, (_, _, [(offset, length)]) in table.items():
        if offset != at:
            raise corrupt(path, f"{name} starts at byte {offset:,} of the data; expected {at:,}")
        at += length
    return table, at


def _stored(name: str, entry: Any, int4: DType | None, path: str) -> StoredTensor:
    try:
        code, shape, (start, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
        sound = (
            isinstance(code, str)
            and isinstance(shape, list)
            and len(shape) <= MAX_DIMS
            and all(type(n) is int and 0 <= n < 1 << 63 for n in (start, stop, *shape))
        )
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound:
        raise corrupt(path, f"{name} lacks a valid dtype, shape or data_offsets")
    if code not in BY_CODE:
        raise FormatError(f"{name}: the dtype {code!r} is not supported", where=path)
    dtype = int4 if int4 and shape and BY_CODE[code].size == 1 else BY_CODE[code]
    expected, spare_bits = divmod(prod(shape) * (dtype.packed_bits or 8 * dtype.size), 8)
    if spare_bits:
        raise corrupt(path, f"{name} is {code} {shape}, which ends inside a byte")
    if stop - start != expected:
        raise corrupt(path, f"{name} has {stop - start:,} bytes; {code} {shape} needs {expected:,}")
    return StoredTensor(*_in_bytes(dtype, tuple(shape)), (Extent(start, stop - start),))


def _in_bytes(dtype: DType, shape: Shape) -> tuple[DType, Shape]:
    """A header's type and shape, with a packed type's last dim counted in bytes."""
    if not (bits := dtype.packed_bits):
        return dtype, shape
    if shape[-1] * bits % 8:
        return dtype._replace(unaligned_shape=shape), (prod(shape) * bits // 8,)
    return dtype, (*shape[:-1], shape[-1] * bits // 8)


def _in_values(name: str, dtype: DType, shape: Shape) -> Shape:
    """The shape for a header: the reverse of `_in_bytes`."""
    if not (bits := dtype.packed_bits):
        return shape
    values = dtype.unaligned_shape or (*shape[:-1], shape[-1] * 8 // bits)
    if prod(values) * bits != prod(shape) * 8:
        raise StratckptError(
            f"{name}: {dtype.code} packs {bits} bits to a value, and this would cut inside a byte",
            hint="pick a target that leaves this tensor whole, or cuts it into fewer parts",
        )
    return values


def _check_size(tensors: _Table, needed: int, found: int, path: str) -> None:
    if found > needed:
        raise corrupt(path, f"{found - needed:,} bytes follow the last tensor")
    if found < needed:
        name = next(name for name, stored in tensors.items() if sum(stored.extents[0]) > found)
        raise cut_short(path, f"{needed - found:,} bytes are missing, from {name} on")
