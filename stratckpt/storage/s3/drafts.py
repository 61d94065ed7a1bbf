"""Turning writes in any order into the parts of multipart uploads.

A part that is a range of another object in the same service is copied there, and not sent.
"""

import io
import os
import tempfile
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import PurePosixPath
from typing import IO, NamedTuple

from zlib_ng.zlib_ng import crc32

from stratckpt.errors import concerning
from stratckpt.storage.s3.reading import ObjectSource
from stratckpt.storage.s3.service import key_of, version_of
from stratckpt.storage.s3.uploads import Uploads
from stratckpt.storage.store import Draft, Extent, Source, StoreError, Ticket

_PART_BYTES = 8 << 20
_MOST_PARTS = 10_000
_HELD_BYTES = 128 << 20
"""What a process keeps in memory of unfinished parts. The rest waits in temporary files."""
_SUMMED_BYTES = 1 << 20
_LEAST_COPIED_BYTES = 1 << 20
_MOST_STRAY_BYTES, _MOST_STRAY_PIECES = 256 << 10, 8
"""What a copied part may have of other bytes, such as norms that were read from a replica."""


def part_size(file_size: int) -> int:
    """
    >>> part_size(50 * 10**9) >> 20, part_size(500 * 10**9) >> 20
    (8, 48)
    """
    return _PART_BYTES * max(1, -(-file_size // (_PART_BYTES * _MOST_PARTS)))


class _Budget:
    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._used = 0

    def take(self, count: int) -> bool:
        with self._turn:
            fits = self._used + count <= _HELD_BYTES
            self._used += count * fits
            return fits

    def give_back(self, count: int) -> None:
        with self._turn:
            self._used -= count


_MEMORY = _Budget()


class _Origin(NamedTuple):
    """Where a part would lie in a source object, as one of the part's pieces suggests."""

    source: ObjectSource
    offset: int


class _Part(io.RawIOBase):
    """The pieces of a part that have come so far. Once it is whole, it reads as a file."""

    def __init__(self, size: int) -> None:
        self._size = self._missing = size
        self._turn = threading.Lock()
        self._pieces: dict[int, memoryview | None] = {}
        """Each piece's bytes, by its start. None for a piece in the temporary file."""
        self._origins: dict[int, _Origin] = {}
        self._held_bytes = 0
        self._spilled: IO[bytes] | None = None
        self._bounds: list[int] = []
        self._position = 0

    @property
    def size(self) -> int:
        return self._size

    def add(self, data: memoryview, start: int, origin: _Origin | None) -> bool:
        """Add a piece. True if the part is now whole: it then borrows `data`, to save a copy."""
        with self._turn:
            if origin:
                self._origins[start] = origin
            self._missing -= len(data)
            if not self._missing:
                self._pieces[start] = data
                self._bounds = [*sorted(self._pieces), self._size]
            elif _MEMORY.take(len(data)):
                self._held_bytes += len(data)
                self._pieces[start] = memoryview(bytes(data))
            else:
                self._spill(data, start)
            return not self._missing

    def origin(self) -> _Origin | None:
        """The range of an object that has just these bytes. Stray pieces are compared with it."""
        pieces = [Extent(start, end - start) for start, end in pairwise(self._bounds)]
        sizes: Counter[_Origin | None] = Counter()
        for start, length in pieces:
            sizes[self._origins.get(start)] += length
        if self._size < _LEAST_COPIED_BYTES or not (origin := max(sizes, key=sizes.__getitem__)):
            return None
        strays = [piece for piece in pieces if self._origins.get(piece.offset) != origin]
        if len(strays) > _MOST_STRAY_PIECES or self._size - sizes[origin] > _MOST_STRAY_BYTES:
            return None
        if not 0 <= origin.offset <= origin.source.status.size - self._size:
            return None
        found = origin.source.read_ranges([Extent(origin.offset + at, n) for at, n in strays])
        return origin if found == list(map(self._bytes_of, strays)) else None

    def crc32(self) -> int:
        self.seek(0)
        total = 0
        while chunk := self.read(_SUMMED_BYTES):
            total = crc32(chunk, total)
        return total

    def read(self, size: int | None = -1) -> memoryview | bytes:
        """The next bytes, as far as the end of their piece."""
        if (at := self._position) >= self._size:
            return b""
        place = bisect_right(self._bounds, at)
        start, end = self._bounds[place - 1 : place + 1]
        self._position = end if size is None or size < 0 else min(end, at + size)
        if (piece := self._pieces[start]) is not None:
            return piece[at - start : self._position - start]
        assert self._spilled
        return os.pread(self._spilled.fileno(), self._position - at, at)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if self._held_bytes:  # The garbage collector closes it again, and must take no lock.
            _MEMORY.give_back(self._held_bytes)
        self._pieces, self._held_bytes = {}, 0
        if self._spilled:
            self._spilled.close()

    def _bytes_of(self, piece: Extent) -> bytes:
        self.seek(piece.offset)
        return bytes(self.read(piece.length))

    def _spill(self, data: memoryview, start: int) -> None:
        with concerning(tempfile.gettempdir()):
            self._spilled = self._spilled or tempfile.TemporaryFile()  # noqa: SIM115
            self._spilled.seek(start)
            self._spilled.write(data)
            self._spilled.flush()
        self._pieces[start] = None


class UploadDraft(Draft):
    """Equal objects being uploaded. The thread that completes a part sends it to each of them."""

    def __init__(
        self, uploads: Uploads, paths: Sequence[PurePosixPath], size: int, via: PurePosixPath
    ) -> None:
        self._uploads = uploads
        self._paths = paths
        self._size = size
        self._via = via
        self._part_bytes = part_size(size)
        self._turn = threading.Lock()
        self._unfinished: dict[int, _Part] = {}
        self._etags: dict[int, list[str]] = {}
        self._tickets: dict[PurePosixPath, Ticket] = {}
        self._is_discarded = False
        self._copied_from: set[ObjectSource] = set()
        self._may_copy = True
        try:
            uploads.service.at_once(self._start, paths)
        except BaseException:
            self.discard()
            raise

    def write(self, data: bytes | memoryview, offset: int) -> None:
        self._add(memoryview(data), offset, None, 0)

    def write_unchanged(self, data: memoryview, offset: int, source: Source, at: int) -> None:
        if isinstance(source, ObjectSource) and source.is_at(self._uploads.service):
            self._add(data, offset, source, at - offset)
        else:
            self.write(data, offset)

    def finish(self) -> list[Ticket]:
        if not self._size:
            self._send(0, _Part(0))
        count = max(1, -(-self._size // self._part_bytes))
        assert len(self._etags) == count and not self._unfinished, "some bytes were not written"
        self._uploads.service.at_once(ObjectSource.require_unchanged, self._copied_from)
        by_file = zip(*(self._etags[number] for number in range(count)), strict=True)
        return [
            {**self._tickets[path], "size": str(self._size), "parts": " ".join(etags)}
            for path, etags in zip(self._paths, by_file, strict=True)
        ]

    def discard(self) -> None:
        with self._turn:
            self._is_discarded = True
            started, self._tickets = self._tickets, {}
        while self._unfinished:
            self._unfinished.popitem()[1].close()
        abandon = self._uploads.abandon
        self._uploads.service.at_once(lambda path: abandon(started[path], path, self._via), started)

    def _start(self, path: PurePosixPath) -> None:
        ticket = self._uploads.start(path, self._via)
        with self._turn:
            if not self._is_discarded:
                self._tickets[path] = ticket
                return
        self._uploads.abandon(ticket, path, self._via)

    def _add(self, rest: memoryview, offset: int, source: ObjectSource | None, shift: int) -> None:
        """Add bytes to their parts, and send each part that is then whole.

        `source` has these bytes too, `shift` bytes further on.
        """
        while rest:
            number, start = divmod(offset, self._part_bytes)
            piece, rest = rest[: self._part_bytes - start], rest[self._part_bytes - start :]
            with self._turn:
                if (part := self._unfinished.get(number)) is None:
                    length = min(self._part_bytes, self._size - number * self._part_bytes)
                    part = self._unfinished[number] = _Part(length)
            if part.add(piece, start, _Origin(source, offset - start + shift) if source else None):
                self._send(number, self._unfinished.pop(number))
            offset += len(piece)

    def _send(self, number: int, part: _Part) -> None:
        with closing(part):
            if self._may_copy and (origin := part.origin()):
                try:
                    self._etags[number] = self._copy(number, origin, part.size)
                    return
                except StoreError:  # Not every service can copy, and not every policy allows it.
                    self._may_copy = False
            self._etags[number] = self._upload(number, part)

    def _copy(self, number: int, origin: _Origin, length: int) -> list[str]:
        service, copied = self._uploads.service, origin.source.to_copy(origin.offset, length)
        self._copied_from.add(origin.source)

        def attempt(path: PurePosixPath) -> str:
            answer = service.send("upload_part_copy", **self._naming(path, number), **copied)
            return version_of(answer["CopyPartResult"])

        return [service.retrying(partial(attempt, path), path) for path in self._paths]

    def _upload(self, number: int, part: _Part) -> list[str]:
        service = self._uploads.service
        sent = {"Body": part, **service.checksum(part.crc32())}

        def attempt(path: PurePosixPath) -> str:
            part.seek(0)
            return version_of(service.send("upload_part", **self._naming(path, number), **sent))

        return [service.retrying(partial(attempt, path), path) for path in self._paths]

    def _naming(self, path: PurePosixPath, number: int) -> dict[str, object]:
        upload = self._tickets[path]["upload"]
        return {"Key": key_of(path), "UploadId": upload, "PartNumber": number + 1}
