"""What a disk and a bucket have in common. There is no rename, which object stores lack."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import NamedTuple

from stratckpt.errors import StratckptError
from stratckpt.findings import FormatError

Ticket = Mapping[str, str]
"""Names a finished draft. It survives as JSON, so that another process can commit the draft."""

REQUESTS_AT_ONCE = 16
"""How many small requests to a remote store are under way together."""


class StoreError(StratckptError):
    """The storage service failed or refused. The files are not at fault, so a write can resume."""


class AccessDeniedError(StoreError):
    """The keys are good, but may not do this."""


class ChangedError(StratckptError):
    """A file is no longer the version that was expected."""


class Extent(NamedTuple):
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


class Status(NamedTuple):
    size: int
    version: str
    """Changes whenever the file is written: an ETag, or its times of writing and of any change."""
    is_folder: bool = False

    @property
    def written(self) -> str:
        """The part of `version` that a copy may keep, and that a tool may put back."""
        return self.version.partition(" ")[0]


class Source(ABC):
    """One version of a file, open for reading."""

    name: str
    status: Status

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill all of `buffer`. Every other read comes down to this one."""

    @abstractmethod
    def close(self) -> None: ...

    def read(self, offset: int, length: int) -> bytes:
        """Read a header or another short range, whose length the caller has checked."""
        buffer = bytearray(length)
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def read_ranges(self, extents: Sequence[Extent]) -> list[bytes]:
        return [self.read(*extent) for extent in extents]

    @contextmanager
    def streaming(self, end: int) -> Iterator[Callable[[memoryview, int], None]]:
        """A `read_into` for consecutive ranges up to `end`, which a bucket sends as one."""
        yield self.read_into

    def read_runs(self, buffer: memoryview, offset: int, run: int, stride: int) -> None:
        """Fill `buffer` with runs of `run` bytes, whose starts lie `stride` bytes apart."""
        for at in range(0, len(buffer), run):
            self.read_into(buffer[at : at + run], offset)
            offset += stride


class Draft(ABC):
    """Equal files that are being written, by any thread and in any order. No reader sees them."""

    @abstractmethod
    def write(self, data: bytes | memoryview, offset: int) -> None:
        """Put bytes in every one of the files. Each byte is written exactly once."""

    @abstractmethod
    def finish(self) -> list[Ticket]:
        """Make the bytes durable. Returns a ticket for each of the files."""

    @abstractmethod
    def discard(self) -> None: ...


class Store(ABC):
    """A tree of files. Two stores are equal if they hold the same tree."""

    is_remote: bool
    """Whether a request takes so long that it pays to make fewer, and many at once."""

    @abstractmethod
    def name_of(self, path: PurePosixPath) -> str:
        """The path or URL, as a user would write it."""

    @abstractmethod
    def resolve(self, path: PurePosixPath) -> PurePosixPath:
        """The one absolute path of a file that may have several."""

    @abstractmethod
    def status(self, path: PurePosixPath) -> Status | None:
        """A file's size and version. None if nothing is there."""

    @abstractmethod
    def entries(self, folder: PurePosixPath) -> Mapping[str, bool]:
        """The names in a folder, each with whether it is a folder. Empty if there is no folder."""

    @abstractmethod
    def open(self, path: PurePosixPath, expected: Status | None) -> Source:
        """Open a file. Raises if it is not, or does not stay, the version that is `expected`."""

    @abstractmethod
    def read(self, path: PurePosixPath, limit: int) -> bytes | None:
        """A whole small file as it is now. None if it has more than `limit` bytes."""

    @abstractmethod
    def put(
        self, path: PurePosixPath, data: bytes, *, via: PurePosixPath | None, sync: bool
    ) -> None:
        """Write a small file whole, or not at all. A temporary file goes in the folder `via`."""

    @abstractmethod
    def put_all(self, files: Mapping[PurePosixPath, bytes], via: PurePosixPath) -> None:
        """Like `put` with `sync` for each, but waiting for the disk or the service only once."""

    @abstractmethod
    def put_if(
        self, path: PurePosixPath, data: bytes, allows: Callable[[bytes | None], bool]
    ) -> bool:
        """Write a short file if what it holds now `allows` that. None stands for no file.

        As far as the store can, it fails if another writer comes in between.
        """

    @abstractmethod
    def create(
        self, paths: Sequence[PurePosixPath], size: int, via: PurePosixPath, *, link: bool
    ) -> Draft:
        """Begin equal files, which appear at `paths` only when their tickets are committed.

        All that the draft leaves behind is in the folder `via`, or is listed there.
        """

    @abstractmethod
    def commit(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> None:
        """Give a draft its name, in one step. A file that had the name is replaced, not changed."""

    @abstractmethod
    def is_waiting(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> bool:
        """Whether the draft is still there to be committed."""

    @abstractmethod
    def is_committed(self, ticket: Ticket, path: PurePosixPath) -> bool:
        """Whether the file at `path` is this draft, unchanged."""

    @abstractmethod
    def discard(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> None: ...

    @abstractmethod
    def discard_drafts(self, via: PurePosixPath, keeping: Sequence[Ticket]) -> None:
        """Remove the drafts that were made in `via`, by a command that may have died."""

    @abstractmethod
    def discard_drafts_of(self, path: PurePosixPath, via: PurePosixPath) -> None:
        """Like `discard_drafts`, for one file whose `via` is shared with the user's own files."""

    @abstractmethod
    def remove(self, path: PurePosixPath) -> None:
        """Remove a file, or a folder that is empty. It is no error if that cannot be done."""

    @abstractmethod
    def make_folder(self, path: PurePosixPath) -> None: ...

    @abstractmethod
    def sync_folder(self, path: PurePosixPath) -> None:
        """Make the names in a folder survive a power cut."""

    @abstractmethod
    def free_bytes(self, path: PurePosixPath) -> int | None:
        """The room that is left. None where there is no limit to know of."""

    @abstractmethod
    def refresh(self) -> None:
        """Forget what was listed, since another command may have written since."""


def not_stored(name: object, size: int, found: Status | None) -> StoreError:
    state = f"has {found.size:,} bytes, not {size:,}" if found else "is not there"
    return StoreError(
        f"the file was written, but it {state}",
        where=name,
        hint="check that the storage keeps what it is given, and run the same command again",
    )


def changed(name: str) -> StratckptError:
    return ChangedError(
        "the file changed while it was being read",
        where=name,
        hint="wait until training has finished saving, and run the command again",
    )


def cut_short(name: object, detail: str) -> FormatError:
    return FormatError(
        f"the file is cut short: {detail}",
        where=name,
        hint="copy it again; if training died while saving, pick an earlier --step",
    )
