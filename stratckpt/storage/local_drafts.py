"""Writing large local files under temporary names, at the speed of the disk."""

import errno
import fcntl
import os
import resource
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from stratckpt.errors import concerning
from stratckpt.storage.store import Draft, Ticket

UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524)
"""How a mount says that it lacks a call. 524 is the kernel's own ENOTSUPP, which leaks out."""
_COPIED_BYTES = 2 << 20
_FICLONE = 0x40049409  # Linux's ioctl that makes one file share another's blocks.
_WRITE_BACK_BYTES = 256 << 10
_EVICTION_LAG = 8 << 20


def descriptor_budget() -> int:
    """How many files the readers may keep open, and as many again the writers."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 1 << 14 if limit < 0 else min(max((limit - 96) // 2, 1), 1 << 14)


def advise(fd: int, advice: str, offset: int = 0, length: int = 0) -> None:
    """A hint to the page cache, on the systems that take one."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(fd, offset, length, getattr(os, advice))


def sync(fd: int) -> None:
    """Wait until a file or a folder is on the disk. Some CIFS and FUSE mounts cannot."""
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, errno.EBADF):
            raise


def temporary_name(path: PurePosixPath) -> str:
    return f".{os.urandom(6).hex()}{draft_suffix(path)}"


def draft_suffix(path: PurePosixPath) -> str:
    """The end of a draft's name: short, yet enough to find a dead command's drafts of a file."""
    return f".{zlib.crc32(os.fsencode(path.name)):08x}.part"


def stamp(path: Path) -> str:
    """A file's size and time of writing, which a rename keeps and a write changes."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


class _File:
    """One temporary file. Past the budget of descriptors, it is opened anew for each write."""

    _kept_open: set["_File"] = set()  # noqa: RUF012
    _turn = threading.Lock()

    def __init__(self, folder: Path, label: PurePosixPath) -> None:
        self.path = folder / temporary_name(label)
        self.label = label
        """Errors name the file that the user asked for."""
        self._fd = -1
        self._size = self._written = 0
        self._next_eviction = 2 * _EVICTION_LAG

    def create(self, size: int) -> None:
        self._size = size
        with concerning(self.label):
            self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            os.ftruncate(self._fd, size)
        with self._turn:
            if len(self._kept_open) < descriptor_budget():
                self._kept_open.add(self)
                return
        self.close()

    @contextmanager
    def opened(self) -> Iterator[int]:
        with concerning(self.label):
            if self._fd >= 0:
                yield self._fd
                return
            fd = os.open(self.path, os.O_RDWR)
            try:
                yield fd
            finally:
                os.close(fd)

    def write(self, data: bytes | memoryview, offset: int) -> None:
        with self.opened() as fd:
            done = 0
            while done < len(data):
                done += os.pwrite(fd, data[done:], offset + done)
            self._written += len(data)  # It is only for a hint, so a lost update does no harm.
            # On dirty pages DONTNEED starts the disk at once, and on clean ones it frees them.
            # So writing overlaps copying, and the output never pushes the source out of the cache.
            if len(data) >= _WRITE_BACK_BYTES:
                advise(fd, "POSIX_FADV_DONTNEED", offset, len(data))
            elif self._written == self._size:  # A batch's small files then share one commit.
                advise(fd, "POSIX_FADV_DONTNEED")
            if offset >= self._next_eviction:
                self._next_eviction = offset + _EVICTION_LAG
                advise(fd, "POSIX_FADV_DONTNEED", 0, offset - _EVICTION_LAG)

    def clone(self, original: "_File") -> None:
        with original.opened() as source, self.opened() as target:
            fcntl.ioctl(target, _FICLONE, source)

    def copy(self, original: "_File") -> None:
        """Clone `original`, or else copy it: ZFS clones only bytes that have reached its disks."""
        with suppress(OSError):
            return self.clone(original)
        for offset in range(0, self._size, _COPIED_BYTES):
            with original.opened() as source:
                self.write(os.pread(source, _COPIED_BYTES, offset), offset)
        if self._written != self._size:
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(self.label))
        return None

    def sync(self) -> None:
        with self.opened() as fd:
            sync(fd)

    def close(self) -> None:
        self._kept_open.discard(self)
        if self._fd >= 0:
            fd, self._fd = self._fd, -1
            os.close(fd)


class LocalDraft(Draft):
    """Equal local files. The first is written; the others are links, clones or written too."""

    def __init__(
        self, labels: Sequence[PurePosixPath], size: int, folder: Path, *, link: bool
    ) -> None:
        self._files = [_File(folder, label) for label in labels]
        self._clones: list[_File] = []
        first, *others = self._files
        self._written = [first]
        try:
            first.create(size)
            for file in others:
                if link:
                    with concerning(f"{file.label} (--link needs hard links)"):
                        os.link(first.path, file.path)
                else:
                    file.create(size)
            if others and not link:
                (self._clones if _can_clone(first, others[0]) else self._written).extend(others)
        except BaseException:
            self.discard()
            raise

    def write(self, data: bytes | memoryview, offset: int) -> None:
        for file in self._written:
            file.write(data, offset)

    def finish(self) -> list[Ticket]:
        for file in self._written:
            file.sync()
        for file in self._clones:
            file.copy(self._files[0])
            file.sync()
        for file in self._files:
            file.close()
        return [{"draft": file.path.name, "stamp": stamp(file.path)} for file in self._files]

    def discard(self) -> None:
        for file in self._files:
            with suppress(OSError):
                file.close()
                file.path.unlink()


def _can_clone(original: _File, copy: _File) -> bool:
    """Whether the file system clones. It is tried while both are empty, so it costs nothing."""
    try:
        copy.clone(original)
    except OSError:
        return False
    return True
