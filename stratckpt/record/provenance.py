"""Reading a folder that stratckpt wrote: what was known, and whether it is as it was written."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from stratckpt.checkpoint.checks.checksums import crc_of_range
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.findings import Fault, Problem
from stratckpt.progress import Progress
from stratckpt.record.model import (
    RECORD_FOLDER,
    FileSums,
    Record,
    conflict_among,
    possible_roots,
    read_parts,
)
from stratckpt.record.samples import read_sample
from stratckpt.storage.documents import parse_json
from stratckpt.storage.listing import each
from stratckpt.storage.store import Extent
from stratckpt.weights.index import WeightFile

_NOTES_KEY = "stratckpt.known"
_COPY_AGAIN = "copy it again; --no-verify reads a file that was changed on purpose"


def with_record(checkpoint: Checkpoint, *, verify: bool) -> Checkpoint:
    """With what its record knows, and how it differs from that. Later saves have no record."""
    parts, listed = _listed(checkpoint)
    if not listed:
        return _with_header_notes(checkpoint)
    problems = list(_differences(checkpoint, listed)) if verify else []
    if conflict := conflict_among(parts):
        message = f"its files were written by several commands, with {conflict}"
        hint = "write it again, giving every node the same source and options"
        problems = [Problem(message, checkpoint.path, hint=hint, fault=Fault.MIXED_OUTPUT)]
    known = parts[0].about.get("known", {})
    return replace(checkpoint, problems=[*checkpoint.problems, *problems], recorded=known)


def recorded_checksum_problems(
    checkpoint: Checkpoint, workers: Workers, progress: Progress
) -> list[Problem]:
    """Reads all of each file that the record lists."""
    _, listed = _listed(checkpoint)
    if listed:
        progress.start("checking against the record", sum(file.index.size for file in listed))

    def check(reader: Reader, file: WeightFile) -> Problem | None:
        found = crc_of_range(reader, file, Extent(0, file.index.size))
        progress.advance(file.index.size)
        return None if found == listed[file].crc32 else _changed(file)

    return workers.near(checkpoint.path).run(check, listed)


def header_notes(known: Mapping[str, Any]) -> dict[str, str]:
    """What a record would know, as metadata for a safetensors file that stands alone."""
    return {_NOTES_KEY: json.dumps(known, sort_keys=True)}


def _with_header_notes(checkpoint: Checkpoint) -> Checkpoint:
    notes = [file.index.metadata.get(_NOTES_KEY) for file in checkpoint.files]
    known = parse_json(notes[0].encode(), checkpoint.path) if len(notes) == 1 and notes[0] else None
    return replace(checkpoint, recorded=known) if isinstance(known, dict) else checkpoint


def _listed(checkpoint: Checkpoint) -> tuple[list[Record], dict[WeightFile, FileSums]]:
    """The parts of the nearest record, and those of the checkpoint's files that it lists."""
    first = next(iter(checkpoint.files), None)
    for root in possible_roots(first.path.absolute().parent) if first else ():
        if parts := list(read_parts(root / RECORD_FOLDER).values()):
            files = {root / name: sums for name, sums in Record.joined(parts).files.items()}
            found = {file: files.get(file.path.absolute()) for file in checkpoint.files}
            return parts, {file: sums for file, sums in found.items() if sums}
    return [], {}


def _differences(
    checkpoint: Checkpoint, listed: Mapping[WeightFile, FileSums]
) -> Iterator[Problem]:
    samples = each(read_sample, list(listed), checkpoint.path)
    for (file, sums), sample in zip(listed.items(), samples, strict=True):
        if (file.index.size, sample) != (sums.size, sums.sample):
            yield _changed(file)


def _changed(file: WeightFile) -> Problem:
    message = "it is not the file that the folder's record lists: it was changed or replaced"
    return Problem(message, file.path, hint=_COPY_AGAIN, fault=Fault.UNLIKE_RECORD)
