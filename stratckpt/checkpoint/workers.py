"""Threads that share a memory budget."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

from stratckpt.checkpoint.reader import Reader
from stratckpt.errors import StratckptError
from stratckpt.text import byte_size

Item = TypeVar("Item")
Result = TypeVar("Result")

DEFAULT_MEMORY = 64 << 20
_BUFFERS_PER_THREAD = 4  # The band, the scratch space, and room to compare two of them.
_MIN_BAND = 1 << 10
_MAX_BAND = 2 << 20  # Larger ones fall out of the processor's cache between read and write.
_MAX_THREADS = 64


@dataclass(frozen=True)
class Workers:
    threads: int
    band_bytes: int

    @classmethod
    def within(cls, memory: int | None = None, jobs: int | None = None) -> "Workers":
        """As many threads as asked for, or as useful, whose buffers fit in `memory` bytes."""
        memory = DEFAULT_MEMORY if memory is None else memory
        least = _MIN_BAND * _BUFFERS_PER_THREAD
        if memory < least:
            raise StratckptError(f"a memory budget needs at least {byte_size(least)}")
        if jobs is not None and jobs < 1:
            raise StratckptError(f"jobs is {jobs}; expected at least 1")
        # One more than there are cores, since some thread is usually waiting for the disk.
        threads = min(jobs or min(8, (os.cpu_count() or 1) + 1), _MAX_THREADS, memory // least)
        band = min(memory // (threads * _BUFFERS_PER_THREAD), _MAX_BAND)
        return cls(threads, band - band % 8)

    def reader(self) -> Reader:
        return Reader(self.band_bytes, threads=self.threads)

    def run(
        self, work: Callable[[Reader, Item], Result | None], items: Iterable[Item]
    ) -> list[Result]:
        """Do all `items`, drawn one at a time. Returns the results but None, in the items' order.

        A failure or Ctrl-C stops the other threads after their current item.
        """
        queue = enumerate(items)
        turn = threading.Lock()
        stopping = threading.Event()
        results: dict[int, Result] = {}

        def serve() -> None:
            with self.reader() as reader:
                while not stopping.is_set():
                    with turn:
                        drawn = next(queue, None)
                    if drawn is None:
                        return
                    if (result := work(reader, drawn[1])) is not None:
                        results[drawn[0]] = result

        with ThreadPoolExecutor(self.threads) as pool:
            try:
                servers = [pool.submit(serve) for _ in range(self.threads)]
                for server in wait(servers, return_when=FIRST_EXCEPTION).done:
                    server.result()
            finally:
                stopping.set()
        return [results[number] for number in sorted(results)]
