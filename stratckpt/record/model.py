"""What an output folder says about itself: its source, its plan, and each file's checksum.

Each command writes a part, so that nodes' own folders can be copied together. The command that
finishes a shared folder joins the parts into one.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from stratckpt.arguments import conforms
from stratckpt.checkpoint.checks.checksums import crc_of_range
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.limits import MAX_DOCUMENT_BYTES
from stratckpt.findings import FormatError
from stratckpt.record.identity import Identity
from stratckpt.record.samples import read_sample
from stratckpt.storage.documents import require_within
from stratckpt.storage.listing import each, files_in
from stratckpt.storage.location import Location
from stratckpt.storage.store import AccessDeniedError, Extent
from stratckpt.weights.index import WeightFile

RECORD_FOLDER = ".stratckpt-record"
WHOLE_RECORD = "record.json"
_VERSION = 2
_DEEPEST_FOLDER = 2  # checkpoint/iteration_N
_SECTIONS = {  # As in schemas/record.schema.json, whose checker is slow to load and to run.
    "about": Mapping[str, object],
    "identity": Mapping[str, Mapping[str, str]],
    "documents": Sequence[str],
    "files": Mapping[str, Mapping[str, int]],
    "editable": Mapping[str, int] | None,
}


class DamagedNotesError(FormatError):
    """A file that stratckpt keeps in an output, for its own use, cannot be understood."""


class FileSums(NamedTuple):
    size: int
    crc32: int
    sample: int
    """The CRC-32 of `samples.sample_windows`, which can be checked without reading the rest."""

    @classmethod
    def read(cls, file: WeightFile) -> "FileSums":
        """Read a whole file for its sums, where they were not kept as it was written."""
        with Workers().near(file.path).reader() as reader:
            crc32 = crc_of_range(reader, file, Extent(0, file.index.size))
        return cls(file.index.size, crc32, read_sample(file))


@dataclass(frozen=True)
class Record:
    identity: Identity
    about: Mapping[str, Any]
    """The source's name, the step and the options. `known` has what later commands may use."""
    documents: Sequence[str]
    """The plan's small files."""
    files: Mapping[str, FileSums] = field(default_factory=dict)
    """The weight files that are finished."""
    editable: Mapping[str, int] = field(default_factory=dict)
    """The CRC-32 of each document that a user may edit, as it was written."""

    @classmethod
    def joined(cls, parts: Sequence["Record"]) -> "Record":
        """One record from parts that do not conflict. Of two entries, the later is kept."""
        source = {key: value for part in parts for key, value in part.identity.source.items()}
        plan = {key: value for part in parts for key, value in part.identity.plan.items()}
        files = {name: sums for part in parts for name, sums in part.files.items()}
        documents = {name for part in parts for name in part.documents}
        editable = {name: crc for part in parts for name, crc in part.editable.items()}
        return cls(Identity(source, plan), parts[0].about, sorted(documents), files, editable)

    def encoded(self) -> bytes:
        document = {
            "version": _VERSION,
            "about": self.about,
            "identity": self.identity._asdict(),
            "documents": sorted(self.documents),
            "files": {name: sums._asdict() for name, sums in self.files.items()},
            "editable": self.editable,
        }
        return encode_notes(document, indent=1 if self.files else None)  # Indenting is slow.


def read_parts(folder: Location) -> dict[Location, Record]:
    """The record files in a folder. A name in one is checked not to lead out of the output."""
    paths = files_in(folder, (".json",))
    return dict(zip(paths, each(_read_part, paths, folder), strict=True))


def possible_roots(folder: Location) -> list[Location]:
    """The folders that may be the output which `folder` is a part of, nearest first."""
    return [folder, *takewhile(_is_visible, folder.parents[:_DEEPEST_FOLDER])]


def _is_visible(root: Location) -> bool:
    """Whether we may look for a record here. Keys are often confined to one folder of a bucket."""
    try:
        (root / RECORD_FOLDER).exists()
    except AccessDeniedError:
        return False
    return True


def conflict_among(parts: Iterable[Record]) -> str | None:
    """Describe how any two parts differ. None if they are of one source and plan."""
    seen = Identity({}, {})
    for part in parts:
        if conflict := seen.conflict(part.identity):
            return conflict
        seen = Identity(
            {**seen.source, **part.identity.source}, {**seen.plan, **part.identity.plan}
        )
    return None


def encode_notes(document: object, *, indent: int | None = None) -> bytes:
    """Encode with the standard library, whose escapes carry file names that are not UTF-8."""
    return json.dumps(document, sort_keys=True, indent=indent).encode()


def read_notes(path: Location) -> Any:
    """What `encode_notes` wrote. None if the file is absent or damaged."""
    try:
        return json.loads(path.read(MAX_DOCUMENT_BYTES) or b"")
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return None


def _read_part(path: Location) -> Record:
    document = read_notes(path)
    if not _is_record(document):
        raise DamagedNotesError(
            "this record of the output is damaged, or from a later release of stratckpt",
            where=path,
            hint=f"copy it again; or delete {RECORD_FOLDER} to go on without its checks",
        )
    require_within([*document["documents"], *document["files"]], path)
    files = {name: FileSums(**sums) for name, sums in document["files"].items()}
    identity, editable = Identity(**document["identity"]), document.get("editable") or {}
    return Record(identity, document["about"], document["documents"], files, editable)


def _is_record(document: Any) -> bool:
    return (
        isinstance(document, dict)
        and document.get("version") == _VERSION
        and all(conforms(document.get(key), kind) for key, kind in _SECTIONS.items())
        and isinstance(document["about"].get("known", {}), dict)
        and document["identity"].keys() == {*Identity._fields}
        and all(sums.keys() == {*FileSums._fields} for sums in document["files"].values())
    )
