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
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stratckpt.checkpoint.checks.checksums import Sums
from stratckpt.checkpoint.checks.consistency import require_consistent
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.stored import KeptSamples
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError, warn
from stratckpt.options import Reading
from stratckpt.planning.batching import batches
from stratckpt.planning.plan import Plan, Task
from stratckpt.planning.sourcing import Sourcing
from stratckpt.progress import Progress
from stratckpt.risks import Risk
from stratckpt.storage.store import StoreError
from stratckpt.weights.index import WeightFile
from stratckpt.writing.checking import SourceChecks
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

    def write(self, expected: Sequence[Task]) -> Sequence[Task]:
        """Write the tasks that are left to do when the output is claimed, and return them."""
        execution, root, workers = self._execution, self._output.root, self._workers()
        with runner_for(execution.scheduler, workers, execution.progress) as runner:
            checks = SourceChecks(self._source, self._reading, workers, execution.progress, runner)
            is_share = len(expected) < len(self._plan.tasks)
            checks.before_writing(expected, self._sourcing.files_for(expected), is_share=is_share)
            tasks = self._output.claim()
            require_space(root, _disk_bytes(tasks, execution), root.store.free_bytes(root.path))
            execution.progress.start("writing", sum(task.size for task in tasks))
            largest = _LARGEST_REMOTE_BATCH if root.store.is_remote else len(tasks)
            groups = batches(
                tasks, self._sourcing, runner.least_batches, largest, grow=runner.may_grow_batches
            )
            self._write_batches([self._batch(group, checks) for group in groups], runner, checks)
        return tasks

    def _workers(self) -> Workers:
        """The workers. They keep samples if the source is remote and this process does the copy."""
        paths = [one.path for one in self._source.inputs]
        workers = self._execution.workers.near(*paths, self._output.root)
        is_sampled = self._reading.replicas == "sample" and self._execution.scheduler is None
        is_remote = all(path.store.is_remote for path in paths)
        return replace(workers, samples=KeptSamples()) if is_sampled and is_remote else workers

    def _batch(self, tasks: Sequence[Task], checks: SourceChecks) -> Batch:
        sources = sorted(self._sourcing.files_for(tasks), key=self._source.all_files.__getitem__)
        names = (file.name for task in tasks for file in task.files)
        is_scanned = self._plan.must_be_finite and Risk.NOT_FINITE not in self._reading.accepted
        return Batch(
            tasks,
            sources,
            checks.vouched(sources),
            {name: self._output.path_of(name) for name in names},
            self._output.work_folder(tasks).absolute(),  # A cluster's workers start elsewhere.
            link=self._execution.link,
            compares_replicas=self._reading.replicas == "sample",
            must_be_finite=is_scanned,
        )

    def _write_batches(self, work: Sequence[Batch], runner: Runner, checks: SourceChecks) -> None:
        """Write batches, and hand each to the output once all its checks have passed.

        A file is verified after the last batch that reads it, so that none is read twice.
        """
        readers_left = Counter(file for batch in work for file in batch.watched)
        sums: dict[WeightFile, Sums] = defaultdict(list)
        held: list[tuple[Batch, Mapping[str, Drafted]]] = []
        outvoted: dict[str, str] = {}
        results = runner.write(work)
        try:
            for coming in work:  # A cluster finishes them out of turn, but keeps no samples.
                checks.before_batch(coming)
                batch, result = next(results)
                held.append((batch, result.files))
                outvoted |= result.outvoted
                for file, ranges in zip(batch.watched, result.source_sums, strict=True):
                    sums[file] += ranges
                    readers_left[file] -= 1
                done = [file for file in batch.watched if not readers_left[file]]
                checks.after_batch(batch, {file: sums.pop(file) for file in done})
                for passed in [h for h in held if not any(map(readers_left.get, h[0].watched))]:
                    held = [other for other in held if other is not passed]
                    self._output.accept(*passed)
        finally:
            for batch, files in held:
                for name, (ticket, _) in files.items():
                    batch.via.store.discard(ticket, batch.paths[name].path, batch.via.path)
        for path, name in sorted(outvoted.items()):
            warn(f"{path}: its copy of {name} is damaged; the replicas that agree stood in for it")


def _disk_bytes(tasks: Iterable[Task], execution: Execution) -> int:
    files = [file for task in tasks for file in task.files]
    distinct = {file.identity: file for file in files}.values() if execution.link else files
    return sum(file.size for file in distinct)
