"""Checking a run's bytes."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from stratckpt.checkpoint.checks.consistency import checksum_problems
from stratckpt.checkpoint.checks.copies import CopyCheck
from stratckpt.checkpoint.checks.repeats import repeated_shards
from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.box import Box
from stratckpt.findings import Fault, Problem
from stratckpt.progress import Progress
from stratckpt.weights import numbers
from stratckpt.writing.provenance import recorded_checksum_problems


class _NotFinite(NamedTuple):
    tensor: Tensor
    elements: int
    first: tuple[int, ...]


def deep_problems(
    checkpoint: Checkpoint, workers: Workers, progress: Progress
) -> Iterator[Problem]:
    workers = workers.near(checkpoint.path)
    yield from checksum_problems(checkpoint.files, workers, progress)
    yield from recorded_checksum_problems(checkpoint, workers, progress)
    tensors = checkpoint.tensors.values()
    yield from CopyCheck(checkpoint, workers, every_byte=True).problems(tensors, progress)
    yield from filter(None, [repeated_shards(tensors, workers)])
    yield from _not_finite(checkpoint, workers, progress)


def _not_finite(checkpoint: Checkpoint, workers: Workers, progress: Progress) -> Iterator[Problem]:
    tensors = [
        tensor.from_first_copies()
        for tensor in checkpoint.tensors.values()
        if numbers.is_floating(tensor.dtype) and any(p.is_complete for p in tensor.placements)
    ]
    progress.start("looking for NaN", sum(tensor.nbytes for tensor in tensors))

    def scan(reader: Reader, item: tuple[Tensor, Box]) -> _NotFinite | None:
        tensor, band = item
        count = first = 0
        for at, raw in numbers.chunks(reader.read(tensor, band)):
            places = np.flatnonzero(~np.isfinite(numbers.decode(raw, tensor.dtype)))
            first = at + int(places[0]) if places.size and not count else first
            count += places.size
        progress.advance(band.size * tensor.dtype.size)
        return _NotFinite(tensor, count, band.index_at(first)) if count else None

    bands = ((tensor, band) for tensor in tensors for band in workers.bands(tensor))
    for tensor, group in groupby(workers.run(scan, bands), key=lambda found: found.tensor):
        found = list(group)
        count, first = sum(one.elements for one in found), found[0].first
        _, copy = next(tensor.stored_pieces(Box(first, tuple(i + 1 for i in first))))
        message = f"NaN or infinity in {count:,} of its elements, first at {list(first)}"
        hint = "resume from an earlier --step"
        yield Problem(message, copy.file.path, tensor.name, count, 0, hint, Fault.NOT_FINITE)
