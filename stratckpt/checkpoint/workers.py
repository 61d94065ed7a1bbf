"""Threads that share a memory budget."""

import os
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from stratckpt.checkpoint.model import Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.stored import KeptSamples, OpenFiles, SharedReads
from stratckpt.core.box import Box
from stratckpt.errors import StratckptError
from stratckpt.storage.local_drafts import descriptor_budget
from stratckpt.storage.location import Location
from stratckpt.text import byte_size
from stratckpt.weights.index import WeightFile

if TYPE_CHECKING:
    from stratckpt.checkpoint.checks.replicas import ReplicaCheck

Item = TypeVar("Item")
Result = TypeVar("Result")

_LOCAL_MEMORY, _REMOTE_MEMORY = 64 << 20, 256 << 20
_BUFFERS_PER_THREAD = 4  # The band, the rows around it, and room to compare two bands.
_MIN_BAND = 1 << 10
_LOCAL_BAND = 2 << 20  # Larger ones fall out of the processor's cache between read and write.
_WIDE_BAND = 8 << 20
_REMOTE_THREADS = 8
_MAX_THREADS = 64


@dataclass(frozen=True)
class Workers:
    memory: int | None = None
    """Bytes for all threads' buffers."""
    jobs: int | None = None
    is_remote: bool = False
    samples: KeptSamples | None = None
    """Where their readers keep, and look for, the samples of a check that follows a copy."""

    def __post_init__(self) -> None:
        if self._budget < (least := _MIN_BAND * _BUFFERS_PER_THREAD):
            raise StratckptError(f"a memory budget needs at least {byte_size(least)}")
        if self.jobs is not None and self.jobs < 1:
            raise StratckptError(f"jobs is {self.jobs}; expected at least 1")

    def near(self, *paths: Location) -> "Workers":
        """These workers, with the defaults for object storage if any of `paths` is there."""
        return replace(self, is_remote=self.is_remote or any(p.store.is_remote for p in paths))

    @property
    def threads(self) -> int:
        # One more than there are cores, since some thread is usually waiting for the disk.
        useful = _REMOTE_THREADS if self.is_remote else min(8, (os.cpu_count() or 1) + 1)
        fitting = self._budget // (_MIN_BAND * _BUFFERS_PER_THREAD)
        return min(self.jobs or useful, _MAX_THREADS, fitting)

    @property
    def band_bytes(self) -> int:
        share = self._budget // (self.threads * _BUFFERS_PER_THREAD)
        return min(share - share % 8, _WIDE_BAND if self.is_remote else _LOCAL_BAND)

    @property
    def wide_bytes(self) -> int:
        """The band size for work that is quicker with more in memory: two of a thread's buffers."""
        wide = self._budget // (2 * self.threads)
        return min(wide, _WIDE_BAND) if self.memory is None else wide

    def bands(self, tensor: Tensor, box: Box | None = None) -> Iterator[Box]:
        """A tensor or a box of it, as consecutive runs that each fit a thread's buffers."""
        box = box or Box.whole(tensor.shape)
        # A transposed band's rows are the source's columns: the more of them, the fewer reads.
        return tensor.bands(box, self.wide_bytes if tensor.transposes else self.band_bytes)

    def reader(
        self,
        allowed: Container[WeightFile] | None = None,
        shared: SharedReads | None = None,
        replicas: "ReplicaCheck | None" = None,
    ) -> Reader:
        capacity = max(1, descriptor_budget() // self.threads)
        files = OpenFiles(capacity, shared or SharedReads(samples=self.samples))
        return Reader(self.band_bytes, files, allowed, replicas)

    def run(
        self,
        work: Callable[[Reader, Item], Result | None],
        items: Iterable[Item],
        new_reader: Callable[[], Reader] | None = None,
    ) -> list[Result]:
        """Do all `items`, drawn one at a time. Returns the results but None, in the items' order.

        A failure or Ctrl-C stops the other threads after their current item.
        """
        queue = enumerate(items)
        turn, stopping = threading.Lock(), threading.Event()
        begin = new_reader or partial(self.reader, None, SharedReads(samples=self.samples))
        results: dict[int, Result] = {}
        failures: list[BaseException] = []

        def serve() -> None:
            try:
                with begin() as reader:
                    while not stopping.is_set():
                        with turn:
                            drawn = next(queue, None)
                        if drawn is None:
                            return
                        if (result := work(reader, drawn[1])) is not None:
                            results[drawn[0]] = result
            except BaseException as failure:
                failures.append(failure)
                stopping.set()
            finally:
                ended.release()

        # Not `Thread.join`, which takes a thread for ended when Ctrl-C interrupts the wait.
        ended, running = threading.Semaphore(0), 0
        try:
            for _ in range(self.threads):
                threading.Thread(target=serve).start()
                running += 1
            while running:
                running -= ended.acquire()
        finally:
            stopping.set()
            for _ in range(running):
                ended.acquire(timeout=60)
        if failures:
            raise failures[0]
        return [results[number] for number in sorted(results)]

    @property
    def _budget(self) -> int:
        default = _REMOTE_MEMORY if self.is_remote else _LOCAL_MEMORY
        return default if self.memory is None else self.memory
