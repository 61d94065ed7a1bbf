"""The checks on a run's data that come before it is copied."""

from collections.abc import Collection, Iterable

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.replicas import Inspection
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import warn
from stratckpt.findings import Fault, Problem
from stratckpt.options import Reading
from stratckpt.progress import Progress
from stratckpt.text import some
from stratckpt.weights.index import WeightFile


def checksum_problem(reader: Reader, file: WeightFile) -> Problem | None:
    found = reader.checksum(file)
    if found == file.index.checksum:
        return None
    return Problem(
        f"its checksum is {file.index.checksum}, but its bytes sum to {found}: it is corrupt",
        file.path,
        actual=found,
        expected=file.index.checksum,
        hint="copy it again, or remove it if it has replicas; --no-verify reads it as it is",
        fault=Fault.CHECKSUM,
    )


def checksummed(files: Iterable[WeightFile]) -> list[WeightFile]:
    return [file for file in files if file.index.checksum is not None]


def checksum_problems(
    files: Iterable[WeightFile], workers: Workers, progress: Progress
) -> list[Problem]:
    if not (files := checksummed(files)):
        return []
    progress.start("verifying checksums", sum(file.index.size for file in files))

    def check(reader: Reader, file: WeightFile) -> Problem | None:
        problem = checksum_problem(reader, file)
        progress.advance(file.index.size)
        return problem

    return workers.run(check, files)


def require_checksums(files: Iterable[WeightFile], workers: Workers, progress: Progress) -> None:
    for problem in checksum_problems(files, workers, progress):
        raise problem.error()


def require_consistent(
    checkpoint: Checkpoint,
    reading: Reading,
    workers: Workers,
    progress: Progress,
    *,
    glance: bool = False,
    files: Collection[WeightFile] | None = None,
) -> None:
    """Raise if the bytes contradict the strategy."""
    every_byte = reading.replicas == "full" and not glance
    inspection = Inspection(checkpoint, workers, every_byte, glance, files)
    trusting = reading.replicas == "first"
    # Without a layout nothing says that copies are replicas, so those are compared regardless.
    compared = [t for t in checkpoint.tensors.values() if not trusting or not t.has_layout]
    tolerated: list[Problem] = []
    fatal: list[Problem] = []
    for problem in inspection.copies(compared, progress):
        tensor = checkpoint.tensors.get(problem.item)
        excused = trusting and tensor and not inspection.cut_sibling(tensor)
        (tolerated if excused or problem.fault is Fault.PER_RANK_STATE else fatal).append(problem)
    if fatal:
        error = fatal[0].error()
        if len(fatal) > 1:
            error.message += f" (also {some([problem.item for problem in fatal[1:]], 1)})"
        raise error
    if repeated := inspection.repeated_shards():
        raise repeated.error()
    if tolerated:
        items = some([problem.item for problem in tolerated])
        warn(f"{checkpoint.path}: ranks hold different {items}; using the lowest rank's")
