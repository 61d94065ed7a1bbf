"""Checking a run's bytes."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.replicas import Inspection
from stratckpt.checkpoint.verification import checksum_problems
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.box import Box
from stratckpt.findings import Fault, Problem
from stratckpt.progress import Progress
from stratckpt.weights import numbers


class _NotFinite(NamedTuple):
    tensor: Tensor
    elements: int
    first: tuple[int, ...]


def deep_problems(
    checkpoint: Checkpoint, workers: Workers, progress: Progress
) -> Iterator[Problem]:
    yield from checksum_problems(checkpoint.files, workers, progress)
    inspection = Inspection(checkpoint, workers, every_byte=True)
    yield from inspection.copies(checkpoint.tensors.values(), progress)
    yield from filter(None, [inspection.repeated_shards()])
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

    bands = (
        (tensor, band)
        for tensor in tensors
        for band in Box.whole(tensor.shape).bands(workers.band_bytes // tensor.dtype.size)
    )
    for tensor, group in groupby(workers.run(scan, bands), key=lambda found: found.tensor):
        found = list(group)
        count, first = sum(one.elements for one in found), found[0].first
        _, copy = next(tensor.stored_pieces(Box(first, tuple(i + 1 for i in first))))
        message = f"NaN or infinity in {count:,} of its elements, first at {list(first)}"
        hint = "resume from an earlier --step"
        yield Problem(message, copy.file.path, tensor.name, count, 0, hint, Fault.NOT_FINITE)
