"""Reading a folder that stratckpt wrote: what was known, and whether it is as it was written."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

from stratckpt.checkpoint.checks.checksums import crc_of_range
from stratckpt.checkpoint.model import NOTES_KEY, Checkpoint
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
from stratckpt.storage.location import Location
from stratckpt.storage.store import Extent
from stratckpt.weights.index import WeightFile

_DEEPEST_LINK = 3  # checkpoint/iteration_N/FILE
_COPY_AGAIN = "copy it again; --no-verify reads a file that was changed on purpose"


def with_record(checkpoint: Checkpoint, *, verify: bool) -> Checkpoint:
    """The checkpoint with what its record knows, and with how it differs from that record."""
    records, listed = _listed(checkpoint)
    if not listed:
        return _with_header_notes(checkpoint)
    problems = list(_differences(checkpoint, listed)) if verify else []
    # The files of one checkpoint must agree, but a folder that is converted may hold several.
    together = [list(chain(*records))] if checkpoint.tensors else records
    if conflict := next(filter(None, map(conflict_among, together)), None):
        message = f"its files were written by several commands, with {conflict}"
        hint = "write it again, giving every node the same source and options"
        problems = [Problem(message, checkpoint.path, hint=hint, fault=Fault.MIXED_OUTPUT)]
    known = records[0][0].about.get("known", {})
    return replace(checkpoint, problems=[*checkpoint.problems, *problems], recorded=known)


def recorded_crcs(checkpoint: Checkpoint) -> dict[WeightFile, int]:
    """The CRC-32 that a record gives for the whole of each file, if it lists the file."""
    return {file: sums.crc32 for file, sums in _listed(checkpoint)[1].items()}


def recorded_checksum_problems(
    checkpoint: Checkpoint, workers: Workers, progress: Progress
) -> list[Problem]:
    """Compare every byte of each file that the record lists with its checksum."""
    _, listed = _listed(checkpoint)
    if listed:
        progress.start("checking against the record", sum(file.index.size for file in listed))

    def check(reader: Reader, file: WeightFile) -> Problem | None:
        found = crc_of_range(reader, file, Extent(0, file.index.size))
        progress.advance(file.index.size)
        return None if found == listed[file].crc32 else unlike_record(file)

    return workers.near(checkpoint.path).run(check, listed)


def header_notes(known: Mapping[str, Any]) -> dict[str, str]:
    """What a record would know, as metadata for a safetensors file that stands alone."""
    return {NOTES_KEY: json.dumps(known, sort_keys=True)}


def _with_header_notes(checkpoint: Checkpoint) -> Checkpoint:
    notes = [
        {**file.index.strings, **file.index.metadata}.get(NOTES_KEY) for file in checkpoint.files
    ]
    known = parse_json(notes[0].encode(), checkpoint.path) if len(notes) == 1 and notes[0] else None
    return replace(checkpoint, recorded=known) if isinstance(known, dict) else checkpoint


def _listed(checkpoint: Checkpoint) -> tuple[list[list[Record]], dict[WeightFile, FileSums]]:
    """The parts of each record that lists the checkpoint's files, and each listed file's sums."""
    roots_of = cache(possible_roots)
    parts_in = cache(lambda root: list(read_parts(root / RECORD_FOLDER).values()))
    files_in = cache(lambda root: Record.joined(parts_in(root)).files if parts_in(root) else {})

    def look_up(path: Location) -> tuple[Location, FileSums] | None:
        for spelt in _spellings(path):
            for root in roots_of(spelt.parent):
                if sums := files_in(root).get(spelt.relative_to(root)):
                    return root, sums
        return None

    files = list(checkpoint.files)
    if not any(look_up(file.path) for file in (*files[:1], *files[-1:])):
        return [], {}
    found = {file: entry for file in files if (entry := look_up(file.path))}
    roots = dict.fromkeys(root for root, _ in found.values())
    return list(map(parts_in, roots)), {file: sums for file, (_, sums) in found.items()}


def _spellings(path: Location) -> Iterator[Location]:
    """A file's path as it was given, and then with more and more of its links followed.

    A link may lead into an output, as `best` to its iteration, or out of it, as a rank's folder
    to another disk.
    """
    yield (path := path.absolute())
    for link in () if path.store.is_remote else (*path.parents[:_DEEPEST_LINK][::-1], path):
        if (real := link.resolve()) != link:
            yield real / path.relative_to(link)


def _differences(
    checkpoint: Checkpoint, listed: Mapping[WeightFile, FileSums]
) -> Iterator[Problem]:
    samples = each(read_sample, list(listed), checkpoint.path)
    for (file, sums), sample in zip(listed.items(), samples, strict=True):
        if (file.index.size, sample) != (sums.size, sums.sample):
            yield unlike_record(file)


def unlike_record(file: WeightFile) -> Problem:
    message = "it is not the file that the folder's record lists: it was changed or replaced"
    return Problem(message, file.path, hint=_COPY_AGAIN, fault=Fault.UNLIKE_RECORD)
