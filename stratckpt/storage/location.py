"""A place in a store: what the rest of the package has instead of `pathlib.Path`."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from stratckpt.errors import StratckptError
from stratckpt.storage.local import LOCAL
from stratckpt.storage.store import Source, Status, Store

# `Path` turns s3://bucket into s3:/bucket.
_BUCKET_URL = re.compile(r"(s3|obs)://?([^/]*)(.*)", re.IGNORECASE | re.DOTALL)
_OTHER_URL = re.compile(r"([a-z][a-z0-9+.-]+)://|(https?):/", re.IGNORECASE)
_INPUTS: ContextVar[set["Location"] | None] = ContextVar("inputs", default=None)


@dataclass(frozen=True, slots=True)
class Location:
    path: PurePosixPath = PurePosixPath()
    store: Store = LOCAL

    def __str__(self) -> str:
        return self.store.name_of(self.path)

    def __lt__(self, other: "Location") -> bool:
        return self.path < other.path

    def __truediv__(self, name: str | PurePosixPath) -> "Location":
        return Location(self.path / name, self.store)

    @property
    def public(self) -> Path | str:
        """Its name as results give it: a `Path`, or a URL as text."""
        return str(self) if self.store.is_remote else Path(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def suffix(self) -> str:
        """The extension, in lower case."""
        return self.path.suffix.lower()

    @property
    def parent(self) -> "Location":
        return Location(self.path.parent, self.store)

    @property
    def parents(self) -> list["Location"]:
        return [Location(path, self.store) for path in self.path.parents]

    def relative_to(self, folder: "Location") -> str:
        return str(self.path.relative_to(folder.path))

    def absolute(self) -> "Location":
        return self if self.path.is_absolute() else Location(PurePosixPath(Path.cwd(), self.path))

    def resolve(self) -> "Location":
        return Location(self.store.resolve(self.path), self.store)

    def status(self) -> Status:
        if status := self.store.status(self.path):
            return status
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

    def exists(self) -> bool:
        return self.store.status(self.path) is not None

    def is_dir(self) -> bool:
        status = self.store.status(self.path)
        return status is not None and status.is_folder

    def is_file(self) -> bool:
        """Whether it is a regular file. A pipe or a device can be read only once."""
        return self.exists() and not self.is_dir() if self.store.is_remote else self._is_regular()

    def files(self) -> list["Location"]:
        """The files in this folder, hidden ones too, in no order. Empty if it is no folder."""
        return [self / name for name, is_dir in self.store.entries(self.path).items() if not is_dir]

    def folders(self) -> list["Location"]:
        return [self / name for name, is_dir in self.store.entries(self.path).items() if is_dir]

    def open(self, expected: Status | None = None) -> Source:
        self._note_input()
        return self.store.open(self.path, expected)

    def read(self, limit: int) -> bytes | None:
        """The whole file, or None if it has more than `limit` bytes."""
        self._note_input()
        return self.store.read(self.path, limit)

    def write(self, data: bytes, *, via: "Location | None" = None, sync: bool = True) -> None:
        """Write it whole, or not at all. A temporary file goes in `via`, or else beside it."""
        self.store.put(self.path, data, via=via.path if via else None, sync=sync)

    def write_if(self, data: bytes, allows: Callable[[bytes | None], bool]) -> bool:
        """Write a short file if its present bytes, or None for no file, are as `allows` wants."""
        return self.store.put_if(self.path, data, allows)

    def remove(self) -> None:
        """Remove a file, or a folder if it is empty."""
        self.store.remove(self.path)

    def _is_regular(self) -> bool:
        return Path(self.path).is_file()

    def _note_input(self) -> None:
        if (inputs := _INPUTS.get()) is not None:
            inputs.add(self)


STANDARD_STREAM = Location(PurePosixPath("-"))


def locate(name: "str | os.PathLike[str] | Location") -> Location:
    """The location of a path or a URL, as a user gives it."""
    if isinstance(name, Location):
        return name
    text = os.fspath(name)
    if "\0" in text:
        is_url = _BUCKET_URL.match(text) or _OTHER_URL.match(text)
        raise StratckptError("a path cannot hold a NUL character", where="" if is_url else text)
    if url := _BUCKET_URL.fullmatch(text):
        from stratckpt.storage.s3 import parse_url

        return Location(*parse_url(url[1].lower(), url[2], url[3]))
    if other := _OTHER_URL.match(text):  # The rest is not shown, as it may hold a token.
        raise StratckptError(
            f"{other[1] or other[2]}:// URLs are not supported",
            hint="give a local path, or an s3:// or obs:// URL",
        )
    return Location(PurePosixPath(text))


@contextmanager
def noting_inputs() -> Iterator[None]:
    """Collects every file that is read within, so that a command can refuse to write over one."""
    outer = _INPUTS.get()
    token = _INPUTS.set(set() if outer is None else outer)
    try:
        yield
    finally:
        _INPUTS.reset(token)


@contextmanager
def not_as_inputs() -> Iterator[None]:
    """For files that are only looked at, and that the command may go on to replace."""
    token = _INPUTS.set(set())
    try:
        yield
    finally:
        _INPUTS.reset(token)


def noted_inputs() -> frozenset[Location]:
    """The files that this command has read so far."""
    return frozenset(_INPUTS.get() or ())
