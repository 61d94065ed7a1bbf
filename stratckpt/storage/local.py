"""Files on a POSIX file system."""

import errno
import os
import shutil
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from stratckpt.errors import concerning
from stratckpt.storage.local_drafts import LocalDraft, advise, draft_suffix, stamp, temporary_name
from stratckpt.storage.store import Draft, Source, Status, Store, Ticket, changed, cut_short

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_CANNOT_SYNC_FOLDERS = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF)


class _LocalSource(Source):
    def __init__(self, name: str, expected: Status | None) -> None:
        self.name = name
        self._fd = os.open(name, os.O_RDONLY)
        self.status = _status(os.fstat(self._fd))
        if expected is None:  # Only a header is wanted, and read-ahead would fetch tensors too.
            with suppress(OSError):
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
            return _status(Path(path).stat())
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
        self.make_folder(path.parent)
        temporary = Path(via or path.parent, temporary_name(path))
        try:
            with concerning(path):
                with temporary.open("xb") as file:
                    file.write(data)
                    file.flush()
                    if sync:
                        os.fsync(file.fileno())
                temporary.replace(path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise

    def create(
        self, paths: Sequence[PurePosixPath], size: int, via: PurePosixPath, *, link: bool
    ) -> Draft:
        self.make_folder(via)
        return LocalDraft(paths, size, Path(via), link=link)

    def commit(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> None:
        self.make_folder(path.parent)
        with concerning(path):
            _draft_path(ticket, via).replace(path)

    def is_waiting(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> bool:
        return self.is_committed(ticket, PurePosixPath(_draft_path(ticket, via)))

    def is_committed(self, ticket: Ticket, path: PurePosixPath) -> bool:
        return Path(path).is_file() and stamp(Path(path)) == ticket.get("stamp")

    def discard(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> None:
        _draft_path(ticket, via).unlink(missing_ok=True)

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
            os.fsync(fd)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC_FOLDERS:  # As on some CIFS and FUSE mounts.
                raise
        finally:
            os.close(fd)

    def free_bytes(self, path: PurePosixPath) -> int:
        nearest = next(p for p in (Path(path), *Path(path).absolute().parents) if p.exists())
        return shutil.disk_usage(nearest).free

    def refresh(self) -> None:
        """Nothing is remembered."""


LOCAL = LocalStore()


def _status(found: os.stat_result) -> Status:
    return Status(found.st_size, str(found.st_mtime_ns), stat.S_ISDIR(found.st_mode))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that leads round in a circle.
        return False


def _draft_path(ticket: Ticket, via: PurePosixPath) -> Path:
    return Path(via, PurePosixPath(ticket.get("draft", "?")).name)
