"""The one way that weights are written, by `reshard`, `merge`, `convert` and `compat` alike.

1. See that every needed shard is at hand, and that the output is free and has room.
2. Check the source's replicas against its strategy.
3. Claim the output, and write drafts a batch at a time, summing the source on the way.
4. Commit a batch once every file that it drew on has passed its checksum.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stratckpt.checkpoint.checks.checksums import Sums, checksummed
from stratckpt.checkpoint.checks.consistency import require_consistent
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError, warn
from stratckpt.findings import ProblemError
from stratckpt.options import Reading
from stratckpt.planning.plan import Plan, Task
from stratckpt.planning.schedule import batches
from stratckpt.planning.sourcing import Sourcing
from stratckpt.progress import Progress
from stratckpt.storage.store import StoreError
from stratckpt.weights.index import WeightFile
from stratckpt.writing.execute import Batch, Drafted
from stratckpt.writing.output import Output
from stratckpt.writing.runners import Runner, runner_for
from stratckpt.writing.safety import require_space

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
            tensors = source.tensors.values()
            how = reading, execution.workers, execution.progress
            require_consistent(source, tensors, *how, glance=True)
        else:
            require_space(output.root, _disk_bytes(remaining, execution) - litter, free)
            writer = _Writer(source, sourcing, output, reading, execution)
            remaining = writer.write(remaining, is_share=len(remaining) < len(plan.tasks))
            owed = output.finish()
    except StratckptError as error:  # A cluster's failure may pass, and so may a service's.
        is_hopeless = execution.scheduler is None and not isinstance(error, StoreError)
        raise
    finally:
        if output:
            output.close(is_hopeless=is_hopeless)
    return Outcome(needs, set(own) - set(remaining), owed, free)


class _Writer:
    def __init__(
        self,
        source: Checkpoint,
        sourcing: Sourcing,
        output: Output,
        reading: Reading,
        execution: Execution,
    ) -> None:
        self._source = source
        self._sourcing = sourcing
        self._output = output
        self._reading = reading
        self._execution = execution
        self._workers = execution.workers.near(source.path, output.root)

    def write(self, expected: Sequence[Task], *, is_share: bool) -> Sequence[Task]:
        """Returns the tasks that were left to do when the output was claimed."""
        execution, root = self._execution, self._output.root
        with runner_for(execution.scheduler, self._workers, execution.progress) as runner:
            self._check_source(expected, runner, is_share)
            tasks = self._output.claim()
            require_space(root, _disk_bytes(tasks, execution), root.store.free_bytes(root.path))
            execution.progress.start("writing", sum(task.size for task in tasks))
            largest = _LARGEST_REMOTE_BATCH if root.store.is_remote else len(tasks)
            groups = batches(tasks, runner.least_batches, largest, grow=runner.may_grow_batches)
            self._write_batches(list(map(self._batch, groups)), runner)
        return tasks

    def _check_source(self, tasks: Sequence[Task], runner: Runner, is_share: bool) -> None:
        source, read = self._source, self._sourcing.files_for(tasks)
        tensors = list(source.tensors.values())
        if is_share:
            contents = {file.contents for task in tasks for file in task.files}
            used = {t.name for held in contents for e in held.entries for t in e.tensor.stored}
            tensors = [tensor for tensor in tensors if tensor.name in used or tensor.is_scalar]
        else:  # With the whole job in hand, a corrupt file is worth knowing of even if unread.
            self._verify([file for file in source.files if file not in read], {}, runner)
        how = self._reading, self._workers, self._execution.progress
        try:
            require_consistent(source, tensors, *how, files=read if is_share else None)
        except ProblemError:
            self._verify([file for file in source.files if file in read], {}, runner)
            raise  # No checksum explains it.

    def _batch(self, tasks: Sequence[Task]) -> Batch:
        sources = sorted(self._sourcing.files_for(tasks), key=self._source.files.__getitem__)
        names = (file.name for task in tasks for file in task.files)
        paths = {name: self._output.path_of(name) for name in names}
        via = self._output.work_folder(tasks).absolute()  # A cluster's workers start elsewhere.
        watched = checksummed(sources) if self._reading.verify else []
        return Batch(tasks, sources, watched, paths, via, self._execution.link)

    def _write_batches(self, work: Sequence[Batch], runner: Runner) -> None:
        """A file is verified after the last batch that reads it, so that none is read twice."""
        readers_left: dict[WeightFile, int] = defaultdict(int)
        for file in (file for batch in work for file in batch.watched):
            readers_left[file] += 1
        sums: dict[WeightFile, Sums] = defaultdict(list)
        held: list[tuple[Batch, Mapping[str, Drafted]]] = []
        try:
            for batch, (files, read) in runner.write(work):
                held.append((batch, files))
                for file, ranges in zip(batch.watched, read, strict=True):
                    sums[file] += ranges
                    readers_left[file] -= 1
                done = {file: sums.pop(file) for file in batch.watched if not readers_left[file]}
                self._verify(list(done), done, runner)
                for passed in [h for h in held if not any(map(readers_left.get, h[0].watched))]:
                    held = [other for other in held if other is not passed]
                    self._output.accept(*passed)
        finally:
            for batch, files in held:
                for name, (ticket, _) in files.items():
                    batch.via.store.discard(ticket, batch.paths[name].path, batch.via.path)

    def _verify(
        self, files: Sequence[WeightFile], known: Mapping[WeightFile, Sums], runner: Runner
    ) -> None:
        if self._reading.verify:
            for problem in runner.verify(checksummed(files), known):
                raise problem.error()


def _disk_bytes(tasks: Iterable[Task], execution: Execution) -> int:
    files = [file for task in tasks for file in task.files]
    distinct = {file.identity: file for file in files}.values() if execution.link else files
    return sum(file.size for file in distinct)
