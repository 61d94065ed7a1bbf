"""Where the work happens: in this process's threads, or on a Dask cluster."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from stratckpt.checkpoint.verification import checksum_problem, checksum_problems, checksummed
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError
from stratckpt.findings import Problem
from stratckpt.planning.plan import Task
from stratckpt.progress import Progress
from stratckpt.weights.index import WeightFile
from stratckpt.writing.execute import write_files

_RETRIES = 3
_CONNECT_SECONDS = 15
_WORKER_WAIT_SECONDS = 120


class Batch(NamedTuple):
    tasks: Sequence[Task]
    sources: Sequence[WeightFile]
    folder: Path

    def write(self, workers: Workers, progress: Progress) -> list[Path]:
        files = [file for task in self.tasks for file in task.files]
        return write_files(files, self.sources, self.folder, workers, progress)


class Runner(Protocol):
    least_batches: int

    def verify(self, files: Sequence[WeightFile]) -> list[Problem]: ...

    def write(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, list[Path]]]:
        """Each batch as it is finished, with its files."""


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
    connect: Callable[..., Any] = Client
    try:
        client = connect(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise StratckptError(f"cannot reach the Dask scheduler: {error}", where=scheduler) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
        except TimeoutError:
            raise StratckptError("the Dask scheduler has no workers", where=scheduler) from None
        yield _Cluster(client, workers, progress)


class _Threads:
    least_batches = 2

    def __init__(self, workers: Workers, progress: Progress) -> None:
        self._workers = workers
        self._progress = progress

    def verify(self, files: Sequence[WeightFile]) -> list[Problem]:
        return checksum_problems(files, self._workers, self._progress)

    def write(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, list[Path]]]:
        return ((batch, batch.write(self._workers, self._progress)) for batch in batches)


class _Cluster:
    """Workers only write files under fresh names, so a task can run any number of times."""

    def __init__(self, client: Any, workers: Workers, progress: Progress) -> None:
        self._client = client
        self._workers = workers
        self._progress = progress
        self.least_batches = 2 * max(1, sum(client.nthreads().values()))

    def verify(self, files: Sequence[WeightFile]) -> list[Problem]:
        if not (files := checksummed(files)):
            return []
        self._progress.start("verifying checksums", sum(file.index.size for file in files))
        problems = []
        for file, problem in self._map(_verify, files):
            self._progress.advance(file.index.size)
            problems += [problem] if problem else []
        return problems

    def write(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, list[Path]]]:
        for batch, paths in self._map(_write, batches):
            self._progress.advance(sum(task.size for task in batch.tasks))
            yield batch, paths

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


def _verify(files: Sequence[WeightFile], number: int, workers: Workers) -> Problem | None:
    with workers.reader() as reader:
        return checksum_problem(reader, files[number])


def _write(batches: Sequence[Batch], number: int, workers: Workers) -> list[Path]:
    return batches[number].write(workers, Progress())
