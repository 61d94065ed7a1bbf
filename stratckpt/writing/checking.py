"""The checks of the source that surround a copy: its samples, and its files' checksums."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache

from stratckpt.checkpoint.checks.checksums import Sums, checksum_problem, checksummed, crc_from_sums
from stratckpt.checkpoint.checks.consistency import PendingChecks
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.findings import Problem, ProblemError
from stratckpt.options import Reading
from stratckpt.planning.plan import Task
from stratckpt.progress import Progress
from stratckpt.record.provenance import recorded_crcs, unlike_record
from stratckpt.storage.store import Extent
from stratckpt.weights.index import WeightFile
from stratckpt.writing.execute import Batch
from stratckpt.writing.runners import Runner


class SourceChecks:
    """The checks of a write's source. Each method raises if the source fails.

    Workers that keep `samples` put some checks off.
    """

    def __init__(
        self,
        source: Checkpoint,
        reading: Reading,
        workers: Workers,
        progress: Progress,
        runner: Runner,
    ) -> None:
        self._source = source
        self._reading = reading
        self._workers = workers
        self._progress = progress
        self._runner = runner
        self._pending: dict[Checkpoint, PendingChecks] = {}
        inputs = source.inputs if reading.verify else ()
        self._recorded = {file: crc for one in inputs for file, crc in recorded_crcs(one).items()}

    def vouched(self, files: Iterable[WeightFile]) -> list[WeightFile]:
        """The files that have a checksum to verify: their own, or one in the source's record."""
        summed = (f for f in files if f.index.checksum is not None or f in self._recorded)
        return list(summed) if self._reading.verify else []

    def before_writing(
        self, tasks: Sequence[Task], read: Collection[WeightFile], *, is_share: bool
    ) -> None:
        """Check the tensors that a share of the ranks uses, or all of them for a whole job."""
        if self._reading.verify and not is_share:  # A corrupt file matters even if it is unread.
            self._verify_afresh(checksummed(f for f in self._source.all_files if f not in read))
        how = self._reading, self._workers, self._progress
        with self._blaming_checksums(read):
            for one in self._source.inputs:
                used = _names_used(tasks, one)
                tensors = [
                    tensor
                    for tensor in one.tensors.values()
                    if not is_share or tensor.name in used or tensor.is_scalar
                ]
                self._pending[one] = PendingChecks(one, tensors, *how, read if is_share else None)
                self._pending[one].require_all_but(used if self._workers.samples else ())

    def before_batch(self, batch: Batch) -> None:
        """Have the batch keep the samples that `after_batch` will want."""
        if self._workers.samples:
            self._workers.samples.expect(
                sample
                for one, pending in self._pending.items()
                for sample in pending.sample_ranges(_names_used(batch.tasks, one))
            )

    def after_batch(self, batch: Batch, known: Mapping[WeightFile, Sums]) -> None:
        """Verify the files that are `known` in part, and check the samples that were put off."""
        self._verify(known)
        if self._workers.samples:
            with self._blaming_checksums(batch.sources):
                for one, pending in self._pending.items():
                    pending.require(_names_used(batch.tasks, one))

    @contextmanager
    def _blaming_checksums(self, files: Collection[WeightFile]) -> Iterator[None]:
        """On a problem within this, verify the files' checksums.

        Where samples disagree, a file that fails its checksum is the better explanation.
        """
        try:
            yield
        except ProblemError:
            self._verify_afresh(self.vouched(f for f in self._source.all_files if f in files))
            raise

    def _verify_afresh(self, files: Sequence[WeightFile]) -> None:
        if files:
            self._progress.start("verifying checksums", sum(file.index.size for file in files))
        step = self._workers.threads * self._runner.least_batches
        for some in (files[at : at + step] for at in range(0, len(files), step)):
            self._verify({file: [] for file in some})
            self._progress.advance(sum(file.index.size for file in some))

    def _verify(self, known: Mapping[WeightFile, Sums]) -> None:
        items = [(file, self._recorded.get(file), sums) for file, sums in known.items()]
        for problem in self._runner.run(_corruption, items) if items else ():
            raise problem.error()


def _corruption(reader: Reader, item: tuple[WeightFile, int | None, Sums]) -> Problem | None:
    """Verify a file by the record's checksum, if there is one, and else by its own."""
    file, recorded, known = item
    if recorded is None:
        return checksum_problem(reader, file, known)
    if crc_from_sums(reader, file, Extent(0, file.index.size), sorted(known)) == recorded:
        return None
    own = None if file.index.checksum is None else checksum_problem(reader, file, known)
    return own or unlike_record(file)


def _names_used(tasks: Iterable[Task], source: Checkpoint) -> dict[str, None]:
    """The tensors of `source` that tasks are made from. Another input may have the same names."""
    held = dict.fromkeys(file.contents for task in tasks for file in task.files)
    stored = (one for contents in held for entry in contents.entries for one in entry.tensor.stored)
    is_own = cache(lambda placement: any(file in source.files for file in placement.files))
    return {tensor.name: None for tensor in stored if any(map(is_own, tensor.placements))}
