"""Telling files apart. Strategy files and weight files both end in `.ckpt`."""

from enum import Enum

from stratckpt.findings import FormatError, WrongKindError
from stratckpt.storage.documents import empty_file
from stratckpt.storage.location import Location
from stratckpt.storage.store import Source
from stratckpt.weights.wire import DELIMITED, VARINT, read_varint, tag

HEAD_BYTES = 4096
_CIPHER_MARKS = (b"\xd8\x5e\x3a\x7f", b"\xd9\x5e\x3a\x7f", b"\xda\x5e\x3a\x7f")
_JSON_STARTS = (b"{", b" ", b"\r", b"\t", b"\xef\xbb\xbf", b"\xff\xfe")


class Kind(Enum):
    STRATEGY = "a strategy file"
    GROUPS = "a communication-group file"
    JSON = "a JSON document"
    CKPT = "a weight file"
    SAFETENSORS = "a safetensors weight file"

    @property
    def holds_weights(self) -> bool:
        return self in (Kind.CKPT, Kind.SAFETENSORS)


def kind_of_file(path: Location) -> Kind:
    with path.open() as source:
        return kind_of(head_of(source), path)


def head_of(source: Source) -> bytes:
    return source.read(0, min(HEAD_BYTES, source.status.size))


def kind_of(head: bytes, path: Location) -> Kind:
    """By the first bytes, and by the suffix where those leave it open."""
    suffix = path.suffix
    if not head:
        raise empty_file(path)
    if head.startswith(_CIPHER_MARKS):
        raise FormatError(
            "the file is encrypted",
            where=path,
            hint="load it in MindSpore with dec_key, and save it without enc_key",
        )
    if head.startswith(b"version https://git-lfs"):
        raise FormatError("this is a Git LFS pointer", where=path, hint="run `git lfs pull`")
    if head[4:9] == b"\0\0\0\0{":
        return Kind.SAFETENSORS
    if head[0] == tag(1, VARINT):
        return Kind.STRATEGY
    if suffix != ".json" and (kind := _protobuf_kind(head)):
        return kind
    if suffix == ".safetensors":
        return Kind.SAFETENSORS
    if suffix == ".json" or head.lstrip(b"\n").startswith(_JSON_STARTS):
        return Kind.JSON
    raise WrongKindError(
        f"not a strategy, group or weight file: it starts with {head[:8].hex(' ')}",
        where=path,
        hint="it may be corrupt, encrypted or another framework's",
    )


def _protobuf_kind(head: bytes) -> Kind | None:
    """Groups and weights both start with a name and a list of numbers. Weights add a type."""
    if head[0] == tag(2, DELIMITED):
        return Kind.GROUPS  # It has a restore list and no groups.
    if head[0] != tag(1, DELIMITED):
        return None
    try:
        _, at = read_varint(head, 1)
        if head[at] != tag(1, DELIMITED):
            return None
        name_length, at = read_varint(head, at + 1)
        at += name_length
        if head[at] != tag(2, DELIMITED):
            return Kind.CKPT
        length, at = read_varint(head, at + 1)
        end = min(at + length, HEAD_BYTES - 16)
        while at < end and head[at] == tag(1, VARINT):
            _, at = read_varint(head, at + 1)
    except (IndexError, ValueError):
        return Kind.CKPT  # Cut short, which its reader will say.
    return Kind.GROUPS if at >= end else Kind.CKPT
