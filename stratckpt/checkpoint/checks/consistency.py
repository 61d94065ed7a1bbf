"""The checks on a run's data that come before it is copied."""

from collections.abc import Collection, Iterable, Mapping

from stratckpt.checkpoint.checks.checksums import Sums, checksum_problem, checksummed
from stratckpt.checkpoint.checks.copies import CopyCheck
from stratckpt.checkpoint.checks.repeats import repeated_shards
from stratckpt.checkpoint.checks.unlisted import UnlistedSlices
from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import warn
from stratckpt.findings import Fault, Problem
from stratckpt.options import Reading
from stratckpt.progress import Progress
from stratckpt.text import some
from stratckpt.weights.index import WeightFile


def checksum_problems(
    files: Iterable[WeightFile],
    workers: Workers,
    progress: Progress,
    known: Mapping[WeightFile, Sums] | None = None,
) -> list[Problem]:
    if not (files := checksummed(files)):
        return []
    progress.start("verifying checksums", sum(file.index.size for file in files))

    def check(reader: Reader, file: WeightFile) -> Problem | None:
        problem = checksum_problem(reader, file, (known or {}).get(file, []))
        progress.advance(file.index.size)
        return problem

    return workers.near(files[0].path).run(check, files)


def require_consistent(
    checkpoint: Checkpoint,
    tensors: Collection[Tensor],
    reading: Reading,
    workers: Workers,
    progress: Progress,
    *,
    glance: bool = False,
    files: Collection[WeightFile] | None = None,
) -> None:
    """Raise if the bytes of these tensors contradict the strategy. See `CopyCheck` for the rest."""
    every_byte = reading.replicas == "full" and not glance
    trusting = reading.replicas == "first"
    # Without a layout nothing says that copies are replicas, so those are compared regardless.
    compared = [tensor for tensor in tensors if not trusting or not tensor.has_layout]
    unlisted = UnlistedSlices(checkpoint)
    tolerated: list[Problem] = []
    fatal: list[Problem] = []
    check = CopyCheck(checkpoint, workers, every_byte, glance, files)
    for problem in check.problems(compared, progress):
        tensor = checkpoint.tensors.get(problem.item)
        excused = trusting and tensor and not unlisted.cut_sibling(tensor)
        (tolerated if excused or problem.fault is Fault.PER_RANK_STATE else fatal).append(problem)
    if fatal:
        error = fatal[0].error()
        if len(fatal) > 1:
            error.message += f" (also {some([problem.item for problem in fatal[1:]], 1)})"
        raise error
    if repeated := repeated_shards(tensors, workers.near(checkpoint.path), glance=glance):
        raise repeated.error()
    if tolerated:
        items = some([problem.item for problem in tolerated])
        warn(f"{checkpoint.path}: ranks hold different {items}; using the lowest rank's")
