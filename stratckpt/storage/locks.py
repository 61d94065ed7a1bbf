"""Keeping commands that share an output folder out of each other's way."""

import errno
import fcntl
import os
import random
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from stratckpt.storage.location import Location
from stratckpt.storage.store import Status
from stratckpt.text import spans

_MUTEX = 0
_FIRST_RANK = 1
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LEASE_PREFIX = "lease-"
_LEASE_SECONDS = 10
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0


class Locks(Protocol):
    def folder(self) -> AbstractContextManager[None]:
        """Wait until no other command is setting up, swapping or clearing away."""

    def claim(self, ranks: Iterable[int]) -> bool:
        """Take ranks until `close`. False if a live command is known to have one of them."""

    def is_alone(self) -> bool:
        """Whether no other command is known to hold a rank."""

    def close(self) -> None: ...


def locks_in(folder: Location) -> Locks:
    """The kernel's locks where the file system has them, and else a lease."""
    if not folder.store.is_remote:
        locks = RankLocks(Path(folder.path, "lock"))
        try:
            with locks.folder():
                return locks
        except OSError as error:
            locks.close()
            if error.errno not in _NO_LOCKS:
                raise
    return Lease(folder)


class Lease:
    """A command holds the folder when it has written a file there, and then lists no rival's.

    That needs no conditional write, which some services ignore. A file that its command stops
    renewing is removed, and since its name is unique, no later command's is removed by mistake.

    It guards the folder, but not ranks: nothing would free those of a killed command. Two
    commands that write one rank of one plan write the same bytes, so only time is lost.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._own = folder / f"{_LEASE_PREFIX}{os.urandom(8).hex()}"
        self._first_seen: dict[tuple[Location, Status | None], float] = {}

    @contextmanager
    def folder(self) -> Iterator[None]:
        released = threading.Event()
        renewing = threading.Thread(target=self._renew, args=(released,), daemon=True)
        try:
            self._acquire()
            renewing.start()
            yield
        finally:
            released.set()
            if renewing.is_alive():
                renewing.join()
            self._own.remove()

    def claim(self, ranks: Iterable[int]) -> bool:
        return True

    def is_alone(self) -> bool:
        return True

    def close(self) -> None:
        """Nothing is held between calls."""

    def _acquire(self) -> None:
        """Of rivals that see each other, the first by name stays, and the others step back."""
        pause, is_asking = _FIRST_PAUSE_SECONDS, True
        while True:
            if is_asking:
                with suppress(FileNotFoundError):  # The last command has just removed the folder.
                    self._write()
            live = self._live_leases()
            if live == [self._own]:
                return
            is_asking = not live or live[0] == self._own
            if not is_asking and self._own in live:
                self._own.remove()
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _live_leases(self) -> list[Location]:
        """Ages are taken on this machine's clock alone."""
        store, live = self._folder.store, []
        store.refresh()
        now = time.monotonic()
        for path in sorted(self._folder.files()):
            if path.name.startswith(_LEASE_PREFIX):
                since = self._first_seen.setdefault((path, store.status(path.path)), now)
                if path == self._own or now - since < _LEASE_SECONDS:
                    live.append(path)
                else:
                    path.remove()
        return live

    def _renew(self, released: threading.Event) -> None:
        while not released.wait(_LEASE_SECONDS / 5):
            with suppress(Exception):  # The holder's own next request will report it.
                self._write()

    def _write(self) -> None:
        self._own.write(os.urandom(16), sync=False)


class RankLocks:
    """Byte-range locks on one file: byte 0 guards the folder, and byte 1 + N is rank N.

    They work across NFS, and the kernel drops them when their process dies.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd = -1

    @contextmanager
    def folder(self) -> Iterator[None]:
        while self._fd < 0 or not self._lock_current_file():
            self.close()
            with suppress(FileNotFoundError):  # The last command has just removed the folder.
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            yield
        finally:
            if self._fd >= 0:
                fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _MUTEX)

    def claim(self, ranks: Iterable[int]) -> bool:
        return all(self._try(_FIRST_RANK + a, b - a + 1) for a, b in spans(ranks))

    def is_alone(self) -> bool:
        try:
            os.lseek(self._fd, _FIRST_RANK, os.SEEK_SET)
            os.lockf(self._fd, os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def _lock_current_file(self) -> bool:
        fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, _MUTEX)
        try:
            return os.path.samestat(os.fstat(self._fd), self.path.stat())
        except FileNotFoundError:
            return False

    def _try(self, start: int, length: int) -> bool:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        return True
