"""The one way that weights are written, by `reshard`, `merge`, `convert` and `compat` alike.

1. See that every needed shard is at hand, and that the output is free and has room.
2. Check samples of the source against its strategy.
3. Claim the output, and write drafts a batch at a time. On the way, each byte is summed where a
   checksum vouches for its file, and compared with a second replica where none does.
4. Commit a batch once every file that it drew on has passed its checksum.

Each sample of a bucket would be a request, so there the samples are kept from the bytes that
step 3 reads, and most of step 2 waits until just before step 4.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from stratckpt.checkpoint.checks.checksums import Sums, checksum_problem, checksummed, crc_from_sums
from stratckpt.checkpoint.checks.consistency import PendingChecks, require_consistent
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.stored import KeptSamples
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError, warn
from stratckpt.findings import Problem, ProblemError
from stratckpt.options import Reading
from stratckpt.planning.plan import Plan, Task
from stratckpt.planning.schedule import batches
from stratckpt.planning.sourcing import Sourcing
from stratckpt.progress import Progress
from stratckpt.record.provenance import recorded_crcs, unlike_record
from stratckpt.risks import Risk
from stratckpt.storage.store import Extent, StoreError
from stratckpt.weights.index import WeightFile
from stratckpt.writing.execute import Batch
from stratckpt.writing.output import Output
from stratckpt.writing.runners import Runner, runner_for
from stratckpt.writing.safety import require_space
from stratckpt.writing.sinks import Drafted

_LARGEST_REMOTE_BATCH = 32  # Each file of a batch holds a part or two of its upload.


@dataclass(frozen=True)
class Execution:
    """How the work is done. None of it changes a byte of the output."""

    workers: Workers = field(default_factory=Workers)
    progress: Progress = field(default_factory=Progress)
    scheduler: str | None = None
    link: bool = False
    dry_run: bool = False


class Outcome(NamedTuple):
    sources: Mapping[Task, Collection[WeightFile]]
    """The files that are enough to write each of the command's tasks."""
    finished_before: Collection[Task]
    owed: Sequence[Task]
    """The tasks that other commands must finish."""
    free_bytes: int | None


def write(
    source: Checkpoint,
    plan: Plan,
    own: Sequence[Task],
    output: Output | None,
    reading: Reading,
    execution: Execution,
) -> Outcome:
    """Carry out the tasks `own` of a plan. A dry run may have no output."""
    sourcing = Sourcing(source)
    needs = {task: sourcing.files_for([task]) for task in own}
    if execution.link and output and output.root.store.is_remote:
        warn(f"--link has no effect on {output.root}: a bucket stores each file in full")
    is_hopeless = False
    try:
        remaining, litter = output.preview() if output else (own, 0)
        free = output.root.store.free_bytes(output.root.path) if output else None
        owed: Sequence[Task] = ()
        if execution.dry_run or output is None:
            how = reading, execution.workers, execution.progress
            for one in source.inputs:
                require_consistent(one, one.tensors.values(), *how, glance=True)
        else:
            require_space(output.root, _disk_bytes(remaining, execution) - litter, free)
            remaining = _Writer(source, plan, sourcing, output, reading, execution).write(remaining)
            owed = output.finish()
    except StratckptError as error:  # A cluster's failure may pass, and so may a service's.
        is_hopeless = not isinstance(error, StoreError)
        raise
    finally:
        if output:
            output.close(is_hopeless=is_hopeless)
    return Outcome(needs, set(own) - set(remaining), owed, free)


class _Writer:
    def __init__(
        self,
        source: Checkpoint,
        plan: Plan,
        sourcing: Sourcing,
        output: Output,
        reading: Reading,
        execution: Execution,
    ) -> None:
        self._source = source
        self._plan = plan
        self._sourcing = sourcing
        self._output = output
        self._reading = reading
        self._execution = execution
        self._workers = execution.workers.near(*(one.path for one in source.inputs), output.root)
        is_remote = all(one.path.store.is_remote for one in source.inputs)
        if is_remote and reading.replicas == "sample" and execution.scheduler is None:
            self._workers = replace(self._workers, samples=KeptSamples())
        self._recorded = {
            file: value
            for one in (source.inputs if reading.verify else ())
            for file, value in recorded_crcs(one).items()
        }
        self._checks: dict[Checkpoint, PendingChecks] = {}

    def write(self, expected: Sequence[Task]) -> Sequence[Task]:
        """Write the tasks that are left to do when the output is claimed, and return them."""
        execution, root = self._execution, self._output.root
        with runner_for(execution.scheduler, self._workers, execution.progress) as runner:
            self._check_source(expected, runner)
            tasks = self._output.claim()
            require_space(root, _disk_bytes(tasks, execution), root.store.free_bytes(root.path))
            execution.progress.start("writing", sum(task.size for task in tasks))
            largest = _LARGEST_REMOTE_BATCH if root.store.is_remote else len(tasks)
            groups = batches(tasks, runner.least_batches, largest, grow=runner.may_grow_batches)
            self._write_batches(list(map(self._batch, groups)), runner)
        return tasks

    def _check_source(self, tasks: Sequence[Task], runner: Runner) -> None:
        """A share of the ranks answers for the tensors that it uses, and a whole job for all."""
        is_share, read = len(tasks) < len(self._plan.tasks), self._sourcing.files_for(tasks)
        if self._reading.verify and not is_share:  # A corrupt file matters even if it is unread.
            unread = checksummed(file for file in self._source.all_files if file not in read)
            self._verify({file: [] for file in unread}, runner)
        how = self._reading, self._workers, self._execution.progress
        with self._blaming_checksums(read, runner):
            for one in self._source.inputs:
                used = _names_used(tasks, one)
                tensors = [
                    tensor
                    for tensor in one.tensors.values()
                    if not is_share or tensor.name in used or tensor.is_scalar
                ]
                self._checks[one] = PendingChecks(one, tensors, *how, read if is_share else None)
                self._checks[one].require_all_but(used if self._workers.samples else ())

    def _batch(self, tasks: Sequence[Task]) -> Batch:
        sources = sorted(self._sourcing.files_for(tasks), key=self._source.all_files.__getitem__)
        names = (file.name for task in tasks for file in task.files)
        return Batch(
            tasks,
            sources,
            self._vouched(sources),
            {name: self._output.path_of(name) for name in names},
            self._output.work_folder(tasks).absolute(),  # A cluster's workers start elsewhere.
            link=self._execution.link,
            compares_replicas=self._reading.replicas == "sample",
            must_be_finite=self._plan.must_be_finite
            and Risk.NOT_FINITE not in self._reading.accepted,
        )

    def _write_batches(self, work: Sequence[Batch], runner: Runner) -> None:
        """Write batches, and hand each to the output once all its checks have passed.

        A file is verified after the last batch that reads it, so that none is read twice.
        """
        readers_left = Counter(file for batch in work for file in batch.watched)
        sums: dict[WeightFile, Sums] = defaultdict(list)
        held: list[tuple[Batch, Mapping[str, Drafted]]] = []
        outvoted: dict[str, str] = {}
        try:
            self._keep_samples_for(work[:1])
            for number, (batch, result) in enumerate(runner.write(work), 1):
                held.append((batch, result.files))
                outvoted |= result.outvoted
                for file, ranges in zip(batch.watched, result.source_sums, strict=True):
                    sums[file] += ranges
                    readers_left[file] -= 1
                self._verify({f: sums.pop(f) for f in batch.watched if not readers_left[f]}, runner)
                self._check_samples(batch, runner)
                self._keep_samples_for(work[number : number + 1])
                for passed in [h for h in held if not any(map(readers_left.get, h[0].watched))]:
                    held = [other for other in held if other is not passed]
                    self._output.accept(*passed)
        finally:
            for batch, files in held:
                for name, (ticket, _) in files.items():
                    batch.via.store.discard(ticket, batch.paths[name].path, batch.via.path)
        for path, name in sorted(outvoted.items()):
            warn(f"{path}: its copy of {name} is damaged; the replicas that agree stood in for it")

    def _keep_samples_for(self, coming: Sequence[Batch]) -> None:
        if self._workers.samples:
            self._workers.samples.expect(
                sample
                for batch in coming
                for one, checks in self._checks.items()
                for sample in checks.sample_ranges(_names_used(batch.tasks, one))
            )

    def _check_samples(self, batch: Batch, runner: Runner) -> None:
        if self._workers.samples:
            with self._blaming_checksums(batch.sources, runner):
                for one, checks in self._checks.items():
                    checks.require(_names_used(batch.tasks, one))

    @contextmanager
    def _blaming_checksums(self, files: Collection[WeightFile], runner: Runner) -> Iterator[None]:
        """Where samples disagree, a file that fails its checksum is the better explanation."""
        try:
            yield
        except ProblemError:
            ordered = [file for file in self._source.all_files if file in files]
            self._verify({file: [] for file in self._vouched(ordered)}, runner)
            raise

    def _vouched(self, files: Iterable[WeightFile]) -> list[WeightFile]:
        """Those that have a checksum to verify: their own, or one in the source's record."""
        summed = (f for f in files if f.index.checksum is not None or f in self._recorded)
        return list(summed) if self._reading.verify else []

    def _verify(self, known: Mapping[WeightFile, Sums], runner: Runner) -> None:
        items = [(file, self._recorded.get(file), sums) for file, sums in known.items()]
        for problem in runner.run(_corruption, items) if items else ():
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


def _disk_bytes(tasks: Iterable[Task], execution: Execution) -> int:
    files = [file for task in tasks for file in task.files]
    distinct = {file.identity: file for file in files}.values() if execution.link else files
    return sum(file.size for file in distinct)
