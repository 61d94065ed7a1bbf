"""Keeping commands that share an output folder off each other's ranks."""

import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stratckpt.text import spans

_MUTEX = 0
_FIRST_RANK = 1


class RankLocks:
    """Byte-range locks on one file: byte 0 guards the folder, and byte 1 + N is rank N.

    They work across NFS, and the kernel drops them when their process dies.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd = -1

    @contextmanager
    def folder(self) -> Iterator[None]:
        """Wait until no other command is setting up, swapping or clearing away."""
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
        """Whether no other command holds a rank."""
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
