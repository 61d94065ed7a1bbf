"""The checks on samples of a run's data, which show whether it is cut as its strategy says."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from stratckpt.checkpoint.checks.checksums import Sums, checksum_problem, checksummed
from stratckpt.checkpoint.checks.copies import CopyCheck
from stratckpt.checkpoint.checks.repeats import repeated_shards, sampled_shards
from stratckpt.checkpoint.checks.samples import windows
from stratckpt.checkpoint.checks.unlisted import UnlistedSlices
from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import warn
from stratckpt.findings import Fault, Problem, ProblemError
from stratckpt.options import Reading
from stratckpt.progress import Progress
from stratckpt.storage.store import Extent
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
        if problem.fault is not Fault.PER_RANK_STATE:  # See `planning.own_state`.
            (tolerated if excused else fatal).append(problem)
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


class PendingChecks:
    """`require_consistent`, a few tensors at a time, so that a copy can supply the samples."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: Collection[Tensor],
        reading: Reading,
        workers: Workers,
        progress: Progress,
        files: Collection[WeightFile] | None,
    ) -> None:
        self._checkpoint = checkpoint
        self._tensors = tensors
        self._pending = {tensor.name: tensor for tensor in tensors}
        self._how = reading, workers, progress
        self._workers = workers
        self._files = files

    def require_all_but(self, deferred: Collection[str]) -> None:
        """Check the rest now, with the counters and a tensor of each layout, to fail early."""
        firsts = {tensor.placements: tensor for tensor in reversed(self._pending.values())}
        self.require(
            name
            for name, tensor in self._pending.items()
            if name not in deferred or tensor.is_scalar or firsts[tensor.placements] is tensor
        )

    def require(self, names: Iterable[str]) -> None:
        """Check those of these tensors that are still pending."""
        tensors = [self._pending.pop(name) for name in list(names) if name in self._pending]
        try:
            if tensors:
                require_consistent(self._checkpoint, tensors, *self._how, files=self._files)
        except ProblemError:
            if len(tensors) == len(self._tensors):
                raise
            # Equal shards may be chance, which only the other tensors can show.
            self._pending = {}
            require_consistent(self._checkpoint, self._tensors, *self._how, files=self._files)

    def sample_ranges(self, names: Iterable[str]) -> Iterator[tuple[WeightFile, Extent]]:
        """What `require` will read for these tensors, if it finds nothing amiss."""
        check = CopyCheck(self._checkpoint, self._workers, files=self._files)
        for tensor in filter(None, map(self._pending.get, names)):
            for copy in (*check.sampled(tensor), *sampled_shards(tensor)):
                for window in windows(tensor, copy, self._workers.band_bytes):
                    for extent in copy.file.index.ranges(tensor.name, *window):
                        yield copy.file, extent
