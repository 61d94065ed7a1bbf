"""Keeping commands that share an output folder out of each other's way."""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from stratckpt.storage.location import Location
from stratckpt.text import spans

_MUTEX = 0
_FIRST_RANK = 1
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LEASE_SECONDS = 8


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
    return Lease(folder / "lease")


class Lease:
    """A file that only one command can create. One that its holder stops renewing is taken over.

    It guards the folder, but not ranks: nothing would free those of a killed command. Two
    commands that write one rank of one plan write the same bytes, so only time is lost.
    """

    def __init__(self, path: Location) -> None:
        self._path = path

    @contextmanager
    def folder(self) -> Iterator[None]:
        self._acquire()
        released = threading.Event()
        renewing = threading.Thread(target=self._renew, args=(released,), daemon=True)
        renewing.start()
        try:
            yield
        finally:
            released.set()
            renewing.join()
            self._path.remove()

    def claim(self, ranks: Iterable[int]) -> bool:
        return True

    def is_alone(self) -> bool:
        return True

    def close(self) -> None:
        """Nothing is held between calls."""

    def _acquire(self) -> None:
        store, seen, since = self._path.store, None, time.monotonic()
        while not store.put_new(self._path.path, os.urandom(16)):
            store.refresh()
            if (status := store.status(self._path.path)) != seen:
                seen, since = status, time.monotonic()
            elif time.monotonic() - since > _LEASE_SECONDS:
                self._path.remove()
            time.sleep(0.1)
        store.refresh()

    def _renew(self, released: threading.Event) -> None:
        while not released.wait(_LEASE_SECONDS / 4):
            with suppress(Exception):  # The holder's own next request will report it.
                self._path.write(os.urandom(16), sync=False)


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
