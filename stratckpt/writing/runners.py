"""Where the work happens: in this process's threads, or on a Dask cluster."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

from stratckpt.checkpoint.checks.checksums import Sums, checksum_problem
from stratckpt.checkpoint.checks.consistency import checksum_problems
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError
from stratckpt.findings import Problem
from stratckpt.progress import Progress
from stratckpt.storage.store import StoreError
from stratckpt.weights.index import WeightFile
from stratckpt.writing.execute import Batch, BatchResult

Item = TypeVar("Item")
Result = TypeVar("Result")

_RETRIES = 3
_CONNECT_SECONDS = 15
_WORKER_WAIT_SECONDS = 120


class Runner(Protocol):
    least_batches: int
    may_grow_batches: bool
    """Whether to trade the number of batches for fewer reads."""

    def verify(
        self, files: Sequence[WeightFile], known: Mapping[WeightFile, Sums]
    ) -> list[Problem]:
        """Check files that have checksums. The `known` ranges are not read again."""

    def run(
        self, work: Callable[[Reader, Item], Result | None], items: Sequence[Item]
    ) -> list[Result]:
        """Do `work` on each item. Returns the results but None, in the items' order."""

    def write(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, BatchResult]]:
        """Write batches, and yield each as it is finished."""


@contextmanager
def runner_for(scheduler: str | None, workers: Workers, progress: Progress) -> Iterator[Runner]:
    if scheduler is None:
        yield _Threads(workers, progress)
        return
    try:
        from distributed import Client
    except ImportError:
        raise StratckptError(
            "--scheduler needs Dask", hint="install stratckpt with its extra: '.[dask]'"
        ) from None
    import asyncio

    connect: Callable[..., Any] = Client
    try:
        client = connect(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise StratckptError(f"cannot reach the Dask scheduler: {error}", where=scheduler) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
        except (TimeoutError, asyncio.TimeoutError):  # They are two types before Python 3.11.
            raise StratckptError("the Dask scheduler has no workers", where=scheduler) from None
        yield _Cluster(client, workers, progress)


class _Threads:
    least_batches = 2
    may_grow_batches = True

    def __init__(self, workers: Workers, progress: Progress) -> None:
        self._workers = workers
        self._progress = progress

    def verify(
        self, files: Sequence[WeightFile], known: Mapping[WeightFile, Sums]
    ) -> list[Problem]:
        progress = Progress() if known else self._progress  # The bar is showing the writing.
        return checksum_problems(files, self._workers, progress, known)

    def run(
        self, work: Callable[[Reader, Item], Result | None], items: Sequence[Item]
    ) -> list[Result]:
        return self._workers.run(work, items)

    def write(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, BatchResult]]:
        return ((batch, batch.write(self._workers, self._progress)) for batch in batches)


class _Cluster:
    """A Dask cluster. Its workers only write drafts, so a task can run any number of times."""

    may_grow_batches = False

    def __init__(self, client: Any, workers: Workers, progress: Progress) -> None:
        self._client = client
        self._workers = workers
        self._progress = progress
        self.least_batches = 2 * max(1, sum(client.nthreads().values()))

    def verify(
        self, files: Sequence[WeightFile], known: Mapping[WeightFile, Sums]
    ) -> list[Problem]:
        return self.run(_verify, [(file, known.get(file, [])) for file in files])

    def run(
        self, work: Callable[[Reader, Item], Result | None], items: Sequence[Item]
    ) -> list[Result]:
        results = dict(self._map(partial(_with_reader, work), items)) if items else {}
        return [result for n in sorted(results) if (result := results[n]) is not None]

    def write(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, BatchResult]]:
        for number, result in self._map(_write, batches):
            _require_shared(batch := batches[number], result)
            self._progress.advance(sum(task.size for task in batch.tasks))
            yield batch, result

    def _map(
        self, work: Callable[[Item, Workers], Result], items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        """Each item's number and result, as they come."""
        import distributed

        # The items share most of their data. As a task's result, it outlives any one worker.
        shared = self._client.submit(pickle.loads, pickle.dumps((work, items)), pure=False)
        submit = partial(self._client.submit, _attempt, shared, retries=_RETRIES, pure=False)
        numbers = {submit(n, self._workers): n for n in range(len(items))}
        as_completed: Callable[..., Any] = distributed.as_completed
        for future in as_completed(numbers, loop=self._client.loop):
            try:
                result = future.result()
            except (distributed.KilledWorker, distributed.CancelledError) as error:
                reason, _, _ = str(error).partition("\n")
                raise StoreError(
                    f"the Dask cluster gave up on a task: {reason}",
                    hint="the same command carries on from the ranks that are finished",
                ) from None
            if isinstance(result, StratckptError):
                raise result
            yield numbers[future], result


def _require_shared(batch: Batch, result: BatchResult) -> None:
    """Raise unless this machine sees what a worker wrote."""
    name, (ticket, _) = next(iter(result.files.items()))
    if not batch.via.store.is_waiting(ticket, batch.paths[name].path, batch.via.path):
        raise StoreError(
            "a Dask worker wrote it, but this machine does not see what the worker wrote",
            where=batch.paths[name],
            hint="pick an output on a disk or in a bucket that it shares with every worker",
        )


def _attempt(
    shared: tuple[Callable[[Item, Workers], Result], Sequence[Item]], number: int, workers: Workers
) -> Result | StratckptError:
    """One task, on a worker. A fault in the data is returned, so that Dask does not try again."""
    work, items = shared
    try:
        return work(items[number], workers)
    except StoreError:
        raise
    except StratckptError as error:
        return error


def _with_reader(work: Callable[[Reader, Item], Result], item: Item, workers: Workers) -> Result:
    with workers.reader() as reader:
        return work(reader, item)


def _verify(reader: Reader, item: tuple[WeightFile, Sums]) -> Problem | None:
    return checksum_problem(reader, *item)


def _write(batch: Batch, workers: Workers) -> BatchResult:
    return batch.write(workers, Progress())
