"""Checking a run's bytes."""

from collections.abc import Iterator

from stratckpt.checkpoint.checks.consistency import checksum_problems
from stratckpt.checkpoint.checks.copies import CopyCheck
from stratckpt.checkpoint.checks.finite import non_finite_problems
from stratckpt.checkpoint.checks.repeats import repeated_shards
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.workers import Workers
from stratckpt.findings import Problem
from stratckpt.progress import Progress
from stratckpt.record.provenance import recorded_checksum_problems


def deep_problems(
    checkpoint: Checkpoint, workers: Workers, progress: Progress
) -> Iterator[Problem]:
    workers = workers.near(checkpoint.path)
    yield from checksum_problems(checkpoint.files, workers, progress)
    yield from recorded_checksum_problems(checkpoint, workers, progress)
    tensors = checkpoint.tensors.values()
    yield from CopyCheck(checkpoint, workers, every_byte=True).problems(tensors, progress)
    yield from filter(None, [repeated_shards(tensors, workers)])
    yield from non_finite_problems(checkpoint, workers, progress)
