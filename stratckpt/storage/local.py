"""Files on a POSIX file system."""

import errno
import os
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path, PurePosixPath
from typing import TypeVar

from stratckpt.errors import concerning
from stratckpt.storage.local_drafts import (
    UNSUPPORTED,
    LocalDraft,
    advise,
    draft_suffix,
    stamp,
    sync,
    temporary_name,
)
from stratckpt.storage.store import Draft, Source, Status, Store, Ticket, changed, cut_short

Result = TypeVar("Result")

_FOLDER_ATTEMPTS = 3
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_FILES_AT_ONCE = 32  # Few enough to fit beside the descriptors of readers and drafts.


class _LocalSource(Source):
    def __init__(self, name: str, expected: Status | None) -> None:
        self.name = name
        self._fd = os.open(name, os.O_RDONLY)
        self.status = _status(os.fstat(self._fd))
        if expected is None:  # Only a header is wanted, and read-ahead would fetch tensors too.
            advise(self._fd, "POSIX_FADV_RANDOM")
        elif self.status != expected:
            self.close()
            raise changed(name)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            while buffer:
                count = os.preadv(self._fd, [buffer], offset)
                if not count:
                    raise cut_short(self.name, f"it ends before byte {offset + len(buffer):,}")
                buffer, offset = buffer[count:], offset + count
        except OSError as error:  # Not `concerning`, which is too slow for a read per row.
            error.filename = self.name
            raise

    def close(self) -> None:
        os.close(self._fd)


@dataclass(frozen=True)
class LocalStore(Store):
    is_remote = False

    def name_of(self, path: PurePosixPath) -> str:
        return str(path)

    def resolve(self, path: PurePosixPath) -> PurePosixPath:
        return PurePosixPath(os.path.realpath(path))

    def status(self, path: PurePosixPath) -> Status | None:
        try:
            return _status(os.stat(path))  # noqa: PTH116
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise

    def entries(self, folder: PurePosixPath) -> Mapping[str, bool]:
        try:
            with os.scandir(folder) as found:
                return {entry.name: _is_folder(entry) for entry in found}
        except OSError as error:
            if error.errno in _ABSENT:
                return {}
            raise

    def open(self, path: PurePosixPath, expected: Status | None) -> Source:
        return _LocalSource(str(path), expected)

    def read(self, path: PurePosixPath, limit: int) -> bytes | None:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > limit:
                return None
            data = file.read() if size else file.read(limit + 1)  # A pipe has no size.
        return data if len(data) <= limit else None

    def put(
        self, path: PurePosixPath, data: bytes, *, via: PurePosixPath | None, sync: bool
    ) -> None:
        _put_together([(path, data)], via or path.parent, is_synced=sync)

    def put_all(self, files: Mapping[PurePosixPath, bytes], via: PurePosixPath) -> None:
        items = list(files.items())
        for at in range(0, len(items), _FILES_AT_ONCE):
            _put_together(items[at : at + _FILES_AT_ONCE], via, is_synced=True)

    def put_if(
        self, path: PurePosixPath, data: bytes, allows: Callable[[bytes | None], bool]
    ) -> bool:
        # Only the making of a file is exclusive: POSIX cannot replace one on a condition.
        try:
            present = Path(path).read_bytes()
        except FileNotFoundError:
            present = None
        if not allows(present):
            return False
        if present is not None:
            self.put(path, data, via=None, sync=False)
            return True
        with suppress(FileExistsError), Path(path).open("xb") as file:
            file.write(data)
            return True
        return False

    def create(
        self, paths: Sequence[PurePosixPath], size: int, via: PurePosixPath, *, link: bool
    ) -> Draft:
        self.make_folder(via)
        return LocalDraft(paths, size, Path(via), link=link)

    def commit(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> None:
        with concerning(path):
            _rename(_draft_path(ticket, via), path)

    def is_waiting(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> bool:
        # A draft is known by its unique name. On a mount, its time of writing may still change.
        found = self.status(_draft_path(ticket, via))
        return found is not None and str(found.size) == ticket.get("stamp", "").partition(" ")[0]

    def is_committed(self, ticket: Ticket, path: PurePosixPath) -> bool:
        return Path(path).is_file() and stamp(Path(path)) == ticket.get("stamp")

    def discard(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> None:
        Path(_draft_path(ticket, via)).unlink(missing_ok=True)

    def discard_drafts(self, via: PurePosixPath, keeping: Sequence[Ticket]) -> None:
        for name in self.entries(via).keys() - {ticket.get("draft") for ticket in keeping}:
            self.remove(via / name)

    def discard_drafts_of(self, path: PurePosixPath, via: PurePosixPath) -> None:
        for name in self.entries(via):
            if name.startswith(".") and name.endswith(draft_suffix(path)):
                self.remove(via / name)

    def remove(self, path: PurePosixPath) -> None:
        if Path(path).is_dir() and not Path(path).is_symlink():
            with suppress(OSError):  # It is not empty.
                Path(path).rmdir()
        else:
            Path(path).unlink(missing_ok=True)

    def make_folder(self, path: PurePosixPath) -> None:
        if not Path(path).is_dir():
            Path(path).mkdir(parents=True, exist_ok=True)

    def sync_folder(self, path: PurePosixPath) -> None:
        fd = os.open(path, os.O_RDONLY)
        try:
            sync(fd)
        finally:
            os.close(fd)

    def free_bytes(self, path: PurePosixPath) -> int | None:
        nearest = next(p for p in (Path(path), *Path(path).absolute().parents) if p.exists())
        try:
            usage = os.statvfs(nearest)
        except OSError as error:
            if error.errno in UNSUPPORTED:
                return None
            raise
        return usage.f_bavail * usage.f_frsize if usage.f_blocks else None  # FUSE's default is 0.

    def refresh(self) -> None:
        """Do nothing: a local store remembers no listing."""


LOCAL = LocalStore()


def _status(found: os.stat_result) -> Status:
    """A file's status. Its version includes ctime, which nothing can put back.

    `rsync --inplace -t` does put back the time of writing.
    """
    version = f"{found.st_mtime_ns} {found.st_ctime_ns}"
    return Status(found.st_size, version, stat.S_ISDIR(found.st_mode))


def _put_together(
    files: Sequence[tuple[PurePosixPath, bytes]], via: PurePosixPath, *, is_synced: bool
) -> None:
    """Write small files. All are written before any is synced, so they share one disk commit."""
    temporaries: dict[PurePosixPath, str] = {}
    try:
        with ExitStack() as closing:
            opened = {}
            for path, data in files:
                temporaries[path] = f"{via}/{temporary_name(path)}"
                with concerning(path):
                    file = closing.enter_context(_create(temporaries[path]))
                    opened[path], rest = file.fileno(), memoryview(data)
                    while rest:
                        rest = rest[file.write(rest) :]
                if is_synced:
                    advise(file.fileno(), "POSIX_FADV_DONTNEED")
            for path, fd in opened.items() if is_synced else ():
                with concerning(path):
                    sync(fd)
        for path, _ in files:
            with concerning(path):
                _rename(temporaries[path], path)
            del temporaries[path]
    finally:
        for temporary in temporaries.values():
            with suppress(OSError):
                Path(temporary).unlink()


def _create(name: str) -> FileIO:
    return _in_folder(name, lambda: FileIO(name, "x"))


def _rename(old: str | PurePosixPath, new: PurePosixPath) -> None:
    _in_folder(new, lambda: os.replace(old, new))  # noqa: PTH105


def _in_folder(path: str | PurePosixPath, make: Callable[[], Result]) -> Result:
    """Make a file, and its folder if need be. Another command may just then remove an empty one."""
    for _ in range(_FOLDER_ATTEMPTS):
        with suppress(FileNotFoundError):
            return make()
        with suppress(FileNotFoundError):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
    return make()


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A loop of symbolic links.
        return False


def _draft_path(ticket: Ticket, via: PurePosixPath) -> PurePosixPath:
    return via / ticket.get("draft", "?").rpartition("/")[2]
