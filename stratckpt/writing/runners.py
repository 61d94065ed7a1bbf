"""Where the work happens: in this process's threads, or on a Dask cluster."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from stratckpt.checkpoint.checks.checksums import Sums, checksum_problem
from stratckpt.checkpoint.checks.consistency import checksum_problems
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError
from stratckpt.findings import Problem
from stratckpt.progress import Progress
from stratckpt.weights.index import WeightFile
from stratckpt.writing.execute import Batch, BatchResult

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

    def write(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, BatchResult]]:
        """Each batch as it is finished."""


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

    def write(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, BatchResult]]:
        return ((batch, batch.write(self._workers, self._progress)) for batch in batches)


class _Cluster:
    """Workers only write drafts, so a task can run any number of times."""

    may_grow_batches = False

    def __init__(self, client: Any, workers: Workers, progress: Progress) -> None:
        self._client = client
        self._workers = workers
        self._progress = progress
        self.least_batches = 2 * max(1, sum(client.nthreads().values()))

    def verify(
        self, files: Sequence[WeightFile], known: Mapping[WeightFile, Sums]
    ) -> list[Problem]:
        items = [(file, known.get(file, [])) for file in files]
        return [problem for _, problem in self._map(_verify, items) if problem] if items else []

    def write(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, BatchResult]]:
        for batch, result in self._map(_write, batches):
            self._progress.advance(sum(task.size for task in batch.tasks))
            yield batch, result

    def _map(self, work: Callable[..., Any], items: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        import distributed

        # The items share most of their data. As a task's result, it outlives any one worker.
        shared = self._client.submit(pickle.loads, pickle.dumps(items), pure=False)
        futures = {
            self._client.submit(work, shared, n, self._workers, retries=_RETRIES, pure=False): item
            for n, item in enumerate(items)
        }
        as_completed: Callable[..., Any] = distributed.as_completed
        for future in as_completed(futures, loop=self._client.loop):
            try:
                yield futures[future], future.result()
            except (distributed.KilledWorker, distributed.CancelledError) as error:
                reason, _, _ = str(error).partition("\n")
                raise StratckptError(
                    f"the Dask cluster gave up on a task: {reason}",
                    hint="the same command carries on from the ranks that are finished",
                ) from None


def _verify(
    files: Sequence[tuple[WeightFile, Sums]], number: int, workers: Workers
) -> Problem | None:
    with workers.reader() as reader:
        return checksum_problem(reader, *files[number])


def _write(batches: Sequence[Batch], number: int, workers: Workers) -> BatchResult:
    return batches[number].write(workers, Progress())
