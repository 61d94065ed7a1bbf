"""Keeping commands that share an output folder out of each other's way."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from stratckpt.storage.leases import LeaseLocks, is_lease_file
from stratckpt.storage.local_drafts import UNSUPPORTED
from stratckpt.storage.location import Location
from stratckpt.text import spans

_LOCK_FILE = "lock"
_MUTEX = 0
_FIRST_RANK = 1
_TO_THE_END = 0


class Locks(Protocol):
    def folder(self) -> AbstractContextManager[None]:
        """Wait until no other command is setting up, swapping or clearing away."""

    def claim(self, ranks: Iterable[int]) -> bool:
        """Take ranks until `close`. False if a live command is known to have one of them."""

    def is_alone(self) -> bool:
        """Whether no other command is known to hold a rank."""

    def require_held(self) -> None:
        """Raise if this command was so slow that another took it for dead, and took its place."""

    def close(self) -> None: ...


def locks_in(folder: Location) -> Locks:
    """The kernel's locks where the file system has them, and else leases."""
    if not folder.store.is_remote:
        locks = KernelLocks(Path(folder.path, _LOCK_FILE))
        try:
            with locks.folder():
                return locks
        except OSError as error:
            locks.close()
            if error.errno not in (*UNSUPPORTED, errno.ENOLCK):
                raise
            locks.path.unlink(missing_ok=True)
    return LeaseLocks(folder)


def is_lock_file(path: Location) -> bool:
    """Whether a file in the locks' folder is theirs, and so not for others to remove."""
    return path.name == _LOCK_FILE or is_lease_file(path)


@contextmanager
def exclusive(folder: Location) -> Iterator[Callable[[], None]]:
    """Wait until no other process on any machine is within this, for the same `folder`.

    The folder is made for the lock, and removed with it. Yields `Locks.require_held`.
    """
    try:
        with closing(locks_in(folder)) as locks, locks.folder():
            yield locks.require_held
    finally:
        folder.remove()


class KernelLocks:
    """Byte-range locks on one file: byte 0 guards the folder, and byte 1 + N is rank N.

    They work across NFS, and the kernel drops them when their process dies.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd = -1

    @contextmanager
    def folder(self) -> Iterator[None]:
        while self._fd < 0 or not self._lock_current_file():
            self._close_file()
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

    def require_held(self) -> None:
        """Do nothing: the kernel keeps the locks for as long as the process lives."""

    def close(self) -> None:
        """Release the locks.

        The last command to leave removes the file. A command that waits on it then opens another.
        """
        with suppress(OSError):
            if self._fd >= 0 and self._try(_MUTEX, _TO_THE_END) and self._is_current():
                self.path.unlink()
        self._close_file()

    def _close_file(self) -> None:
        if self._fd >= 0:
            fd, self._fd = self._fd, -1
            os.close(fd)

    def _lock_current_file(self) -> bool:
        fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, _MUTEX)
        return self._is_current()

    def _is_current(self) -> bool:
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
