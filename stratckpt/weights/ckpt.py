"""MindSpore's .ckpt: the records of proto/checkpoint.proto, then perhaps a checksum."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from math import prod
from typing import NamedTuple

from stratckpt.core.box import Shape
from stratckpt.core.limits import MAX_DIMS, MAX_HEADER_BYTES, MAX_NAME_BYTES, MAX_TENSORS
from stratckpt.errors import StratckptError
from stratckpt.findings import FormatError
from stratckpt.storage.store import Extent, Source, cut_short
from stratckpt.weights import crc
from stratckpt.weights.dtypes import BY_NAME, INT4, INT4_BY_NIBBLE
from stratckpt.weights.index import Blueprint, Index, StoredTensor, TensorInfo, corrupt
from stratckpt.weights.wire import DELIMITED, VARINT, delimited, read_varint, tag, varint

RECORD_BYTES = 512 << 20
_TRAILER_MARK = b"crc_num"
_TRAILER_BYTES = len(_TRAILER_MARK) + 10
_STRING = "str"
_STRING_ENCODING = "utf-32-le"
_USUAL_HEAD_BYTES = 512
_LONGEST_HEAD_BYTES = MAX_NAME_BYTES + 1024

_Framing = tuple[tuple[int, bytes], ...]


class _Record(NamedTuple):
    name: str
    dims: Shape
    type_name: str
    head: bytes
    """The framing before the content."""
    content: Extent


@dataclass
class Indexer:
    """Indexes files. The ranks of a stage have the same framing, so it is parsed only once."""

    _recent: tuple[tuple[Index, _Framing], ...] = ()
    """Recent indexes, the latest first. Threads may index several stages' files at once."""

    def __call__(self, source: Source) -> Index:
        size = source.status.size
        trailer = source.read(max(0, size - _TRAILER_BYTES), min(size, _TRAILER_BYTES))
        checksum = None
        if len(trailer) == _TRAILER_BYTES and trailer.startswith(_TRAILER_MARK):
            checksum = int.from_bytes(trailer[len(_TRAILER_MARK) :], "big")
        for index, framing in self._recent:
            is_alike = (size, checksum is None) == (index.size, index.checksum is None)
            if is_alike and _has_framing(source, framing):
                return replace(index, checksum=checksum)
        end = size if checksum is None else size - _TRAILER_BYTES
        index, framing = _index(source, list(_records(source, end)))
        index = replace(index, checksum=checksum)
        self._recent = ((index, framing), *self._recent[:1])
        return index


def _has_framing(source: Source, framing: _Framing) -> bool:
    """Whether a file has exactly this framing.

    The first record is tried alone, since it tells most other stages' files apart.
    """
    return all(
        source.read_ranges([Extent(at, len(data)) for at, data in part]) == [d for _, d in part]
        for part in (framing[:1], framing[1:])
    )


def lay_out(
    tensors: Iterable[TensorInfo],
    strings: Mapping[str, str],
    metadata: Mapping[str, str],
    checksummed: bool,
) -> Blueprint:
    """The blueprint of a .ckpt for these tensors. `metadata` has no place in this format."""
    stored = {}
    framing = []
    at = 0
    for info in tensors:
        name, dtype, shape = info
        if dtype.name not in BY_NAME:
            raise StratckptError(
                f"{name}: MindSpore cannot load {dtype.name} from a .ckpt",
                hint="write safetensors instead",
            )
        dims = (*shape[:-1], 2 * shape[-1]) if dtype.dims_count_nibbles else shape
        extents = []
        for done in range(0, max(1, info.nbytes), RECORD_BYTES):
            length = min(RECORD_BYTES, info.nbytes - done)
            head = _head(name, dims, dtype.name, length)
            framing.append((at, head))
            extents.append(Extent(at + len(head), length))
            at += len(head) + length
        stored[name] = StoredTensor(dtype, shape, tuple(extents))
    for name, text in strings.items():
        content = (text or "\0").encode(_STRING_ENCODING)  # numpy's empty string has one NUL.
        framing.append((at, _head(name, (0,), _STRING, len(content)) + content))
        at += len(framing[-1][1])
    size = at + _TRAILER_BYTES * checksummed
    index = Index("ckpt", stored, size, strings=strings, checksum=0 if checksummed else None)
    return Blueprint(index, tuple(framing))


def checksum(index: Index, read: Callable[[Extent], bytes], crc_of: Callable[[Extent], int]) -> int:
    """The CRC-32 of all before the trailer."""
    total = at = 0
    for extent in (extent for stored in index.tensors.values() for extent in stored.extents):
        total = crc.crc32(read(Extent(at, extent.offset - at)), total)
        total = crc.append(total, crc_of(extent), extent.length)
        at = extent.offset + extent.length
    return crc.crc32(read(Extent(at, index.size - _TRAILER_BYTES - at)), total)


def seal(index: Index, value: int) -> tuple[int, bytes]:
    """Where the checksum goes, and in what form."""
    digits = value.to_bytes(_TRAILER_BYTES - len(_TRAILER_MARK), "big")
    return index.size - _TRAILER_BYTES, _TRAILER_MARK + digits


def _head(name: str, dims: Shape, type_name: str, length: int) -> bytes:
    tensor = b"".join(bytes([tag(1, VARINT)]) + varint(dim) for dim in dims)
    tensor += delimited(2, type_name.encode()) + delimited(3, b"", length)
    return delimited(1, delimited(1, name.encode()) + delimited(2, tensor, length), length)


def _records(source: Source, end: int) -> Iterator[_Record]:
    path = source.name
    at = count = framing_bytes = 0
    while at < end:
        record = _record_at(source, at, end)
        at = record.content.offset + record.content.length
        if at > end:
            raise cut_short(path, f"{record.name} lacks its last {at - end:,} bytes")
        count += 1
        framing_bytes += len(record.head) + record.content.length * (record.type_name == _STRING)
        if count > MAX_TENSORS or framing_bytes > MAX_HEADER_BYTES:
            raise FormatError(
                f"past the limit of {MAX_TENSORS:,} tensors, or of {MAX_HEADER_BYTES:,} bytes of "
                "names and strings",
                where=path,
            )
        yield record


def _record_at(source: Source, at: int, end: int) -> _Record:
    path = source.name
    for length in (_USUAL_HEAD_BYTES, _LONGEST_HEAD_BYTES):
        try:
            return _parse_head(source.read(at, min(length, end - at)), at, path)
        except IndexError:
            if length >= end - at:
                raise cut_short(path, f"the record at byte {at:,} is incomplete") from None
        except ValueError as error:
            raise corrupt(path, f"the record at byte {at:,}: {error}") from None
    raise corrupt(path, f"the record at byte {at:,} has a name past the limit of 64 KiB")


def _parse_head(data: bytes, offset: int, path: str) -> _Record:
    """Raises IndexError if `data` ends within the head, and ValueError if it is no head."""

    def enter(field: int, at: int) -> tuple[int, int]:
        if data[at] != tag(field, DELIMITED):
            raise ValueError(f"expected field {field}, found tag {data[at]:#04x}")
        length, start = read_varint(data, at + 1)
        return start, start + length

    at, record_end = enter(1, 0)
    name_start, at = enter(1, at)
    is_table = data[at] == tag(3, DELIMITED)
    name = data[name_start:at].decode()
    if is_table:
        raise FormatError(
            f"{name}: this is a MapParameter, a hash table that has no layout or fixed shape",
            where=path,
            hint="save it in a file of its own, with save_checkpoint's choice_func",
        )
    at, tensor_end = enter(2, at)
    dims: list[int] = []
    while data[at] == tag(1, VARINT) and len(dims) < MAX_DIMS:
        dim, at = read_varint(data, at + 1)
        dims.append(dim)
    type_start, type_end = enter(2, at)
    start, end = enter(3, type_end)
    if not end == tensor_end == record_end or max(dims, default=0) >> 63:
        raise ValueError(f"the lengths of {name} disagree")
    type_name = data[type_start:type_end].decode()
    return _Record(name, tuple(dims), type_name, data[:start], Extent(offset + start, end - start))


def _index(source: Source, records: list[_Record]) -> tuple[Index, _Framing]:
    """The index, and every byte that it was made from."""
    path, size = source.name, source.status.size
    tensors: dict[str, StoredTensor] = {}
    strings: dict[str, str] = {}
    framing = [(record.content.offset - len(record.head), record.head) for record in records]
    for (name, dims, type_name), run in groupby(records, key=lambda record: record[:3]):
        extents = tuple(record.content for record in run)
        if name in tensors or name in strings:
            raise corrupt(path, f"{name} is in it twice")
        if type_name != _STRING:
            tensors[name] = _stored(name, dims, type_name, extents, path)
            continue
        pieces = [(offset, source.read(offset, length)) for offset, length in extents]
        framing += pieces
        try:
            strings[name] = b"".join(p for _, p in pieces).decode(_STRING_ENCODING).rstrip("\0")
        except UnicodeDecodeError:
            raise corrupt(path, f"{name} is not UTF-32 text") from None
    return Index("ckpt", tensors, size, strings=strings), tuple(framing)


def _stored(
    name: str, dims: Shape, type_name: str, extents: tuple[Extent, ...], path: str
) -> StoredTensor:
    if type_name not in BY_NAME:
        raise FormatError(f"{name}: MindSpore cannot load the type {type_name!r}", where=path)
    dtype = BY_NAME[type_name]
    length = sum(extent.length for extent in extents)
    if dims == (0,) and length:
        dims = ()  # How old releases spell a scalar.
    if dtype == INT4 and length and 2 * length == prod(dims) and dims[-1] % 2 == 0:
        dtype, dims = INT4_BY_NIBBLE, (*dims[:-1], dims[-1] // 2)
    expected = prod(dims) * dtype.size
    if length != expected:
        detail = f"{name} has {length:,} bytes; {type_name} {list(dims)} needs {expected:,}"
        raise (cut_short if length < expected else corrupt)(path, detail)
    return StoredTensor(dtype, dims, extents)
