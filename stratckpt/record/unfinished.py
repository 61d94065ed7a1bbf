"""The mark on an output that is still being written: a manifest of the files that it must have."""

from collections.abc import Sequence

from stratckpt.arguments import conforms
from stratckpt.findings import Fault, Problem
from stratckpt.record.model import (
    RECORD_FOLDER,
    DamagedNotesError,
    Record,
    possible_roots,
    read_notes,
    read_parts,
)
from stratckpt.storage.documents import require_within
from stratckpt.storage.listing import existing
from stratckpt.storage.location import Location
from stratckpt.text import counted, some

STATE_FOLDER = ".stratckpt"
MANIFEST = "unfinished.json"


def read_manifest(state: Location) -> list[str]:
    """The files that an unfinished output must have. Empty if it is not marked as one."""
    path = state / MANIFEST
    if not path.is_file():
        return []
    if not conforms(names := read_notes(path), Sequence[str]) and path.exists():
        hint = "write the output again, with --force"
        raise DamagedNotesError("the file is damaged", where=path, hint=hint)
    require_within(names or (), path)
    return list(names or ())


def unwritten_files(root: Location) -> list[str]:
    """What the output at `root` lacks. Nodes' own folders, copied together, lack nothing."""
    if not (names := read_manifest(root / STATE_FOLDER)):
        return []
    found = set(existing(root / name for name in names))
    absent = [name for name in names if root / name not in found]
    parts = list(read_parts(root / RECORD_FOLDER).values()) if absent else []
    if parts and (record := Record.joined(parts)).files.keys() >= {*names} - {*record.documents}:
        return []  # It was whole once, and training has removed that step since.
    return absent


def unfinished_problem(folder: Location) -> Problem | None:
    """The problem of an output that is being written, or of a folder in one."""
    real = folder.resolve()
    for root in possible_roots(real):
        if absent := [name for name in unwritten_files(root) if real in (root / name).parents]:
            return Problem(
                f"this is the output of an unfinished reshard or convert, which lacks "
                f"{counted(len(absent), 'file')}: {some(absent, 1)}",
                real,
                hint="run that command again, and it will carry on",
                fault=Fault.UNFINISHED,
            )
    return None
