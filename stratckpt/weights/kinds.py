"""Telling files apart. Strategy files and weight files both end in `.ckpt`."""

import re
from enum import Enum

from stratckpt.findings import FormatError, WrongKindError
from stratckpt.options import YAML_SUFFIXES
from stratckpt.storage.documents import empty_file
from stratckpt.storage.location import Location
from stratckpt.storage.store import Source
from stratckpt.weights.wire import DELIMITED, VARINT, read_varint, tag

HEAD_BYTES = 4096
_CIPHER_MARKS = (b"\xd8\x5e\x3a\x7f", b"\xd9\x5e\x3a\x7f", b"\xda\x5e\x3a\x7f")
_JSON_STARTS = (b"{", b" ", b"\r", b"\t", b"\xef\xbb\xbf", b"\xff\xfe")
_TEXT = re.compile(rb"[^\x00-\x08\x0e-\x1f]{9,}")
PYTORCH_SUFFIXES = (".bin", ".pt", ".pth")
_DOWNLOAD_AGAIN = "a download may have saved an error page; download the file itself"
_FROM_PYTORCH = "stratckpt never unpickles; save it with safetensors.torch.save_file"
_FOREIGN = (
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body)", "an HTML web page", _DOWNLOAD_AGAIN),
    (rb"(\xef\xbb\xbf)?\s*<(\?xml|Error>)", "an XML web page", _DOWNLOAD_AGAIN),
    (rb"(?s)PK\x03\x04.*data\.pkl", "a PyTorch file", _FROM_PYTORCH),
    (rb"\x80[\x02-\x05](?!\x00)", "a Python pickle, such as an old PyTorch file", _FROM_PYTORCH),
    (rb"PK\x03\x04", "a zip archive, such as a PyTorch or .npz file", "unpack or convert it first"),
    (rb"\x1f\x8b\x08", "a gzip archive", "unpack it first"),
    (rb"GGUF", "a GGUF file", "give the safetensors files that it was made from"),
)
"""How other files start, what they are, and what to do about it."""


class FileKind(Enum):
    STRATEGY = "a strategy file"
    GROUPS = "a communication-group file"
    JSON = "a JSON document"
    CKPT = "a weight file"
    SAFETENSORS = "a safetensors weight file"

    @property
    def holds_weights(self) -> bool:
        return self in (FileKind.CKPT, FileKind.SAFETENSORS)


def kind_of_file(path: Location) -> FileKind:
    with path.open() as source:
        return kind_of(head_of(source), path)


def head_of(source: Source) -> bytes:
    return source.read(0, min(HEAD_BYTES, source.status.size))


def kind_of(head: bytes, path: Location) -> FileKind:
    """A file's kind, by its first bytes, and by its suffix where those leave it open."""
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
        return FileKind.SAFETENSORS
    for pattern, what, hint in _FOREIGN:
        if re.match(pattern, head):
            raise _foreign(what, hint, path)
    if head[0] == tag(1, VARINT):
        return FileKind.STRATEGY
    if suffix in YAML_SUFFIXES and _TEXT.fullmatch(head):
        raise _foreign("a YAML", "give the run here, and its job with --config or --to", path)
    if suffix != ".json" and (kind := _protobuf_kind(head)):
        return kind
    if suffix == ".safetensors":
        if _TEXT.fullmatch(head):
            start = head[:60].decode(errors="replace").strip()
            raise _foreign(f"text that starts {start!r}", _DOWNLOAD_AGAIN, path)
        return FileKind.SAFETENSORS
    if suffix == ".json" or head.lstrip(b"\n").startswith(_JSON_STARTS):
        return FileKind.JSON
    raise WrongKindError(
        f"not a strategy, group or weight file: it starts with {head[:8].hex(' ')}",
        where=path,
        hint="it may be corrupt, encrypted or another framework's",
    )


def _foreign(what: str, hint: str, path: Location) -> FormatError:
    """The error for a file of a foreign format.

    A .safetensors or .json file is reported as damaged, and any other as of the wrong kind.
    """
    error = FormatError if path.suffix in (".safetensors", ".json") else WrongKindError
    return error(f"this is {what}, not a strategy, group or weight file", where=path, hint=hint)


def _protobuf_kind(head: bytes) -> FileKind | None:
    """Tell a group file from a .ckpt. None if it is neither.

    Groups and weights both start with a name and a list of numbers. Weights add a type.
    """
    if head[0] == tag(2, DELIMITED):
        return FileKind.GROUPS  # It has a restore list and no groups.
    if head[0] != tag(1, DELIMITED):
        return None
    try:
        _, at = read_varint(head, 1)
        if head[at] != tag(1, DELIMITED):
            return None
        name_length, at = read_varint(head, at + 1)
        at += name_length
        if head[at] != tag(2, DELIMITED):
            return FileKind.CKPT
        length, at = read_varint(head, at + 1)
        end = min(at + length, HEAD_BYTES - 16)
        while at < end and head[at] == tag(1, VARINT):
            _, at = read_varint(head, at + 1)
    except (IndexError, ValueError):
        return FileKind.CKPT  # Cut short, which its reader will say.
    return FileKind.GROUPS if at >= end else FileKind.CKPT
