"""Turning writes in any order into the parts of multipart uploads."""

import io
import os
import tempfile
import threading
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import PurePosixPath
from typing import IO

from zlib_ng.zlib_ng import crc32

from stratckpt.errors import concerning
from stratckpt.storage.s3.service import key_of, version_of
from stratckpt.storage.s3.uploads import Uploads
from stratckpt.storage.store import Draft, Ticket

_PART_BYTES = 8 << 20
_MOST_PARTS = 10_000
_HELD_BYTES = 128 << 20
"""What a process keeps in memory of unfinished parts. The rest waits in temporary files."""
_SUMMED_BYTES = 1 << 20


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


class _Part(io.RawIOBase):
    """The pieces of a part that have come so far. Once it is whole, it reads as a file."""

    def __init__(self, size: int) -> None:
        self._size = self._missing = size
        self._turn = threading.Lock()
        self._pieces: dict[int, memoryview | None] = {}
        """Each piece's bytes, by its start. None for a piece in the temporary file."""
        self._held_bytes = 0
        self._spilled: IO[bytes] | None = None
        self._bounds: list[int] = []
        self._position = 0

    def add(self, data: memoryview, start: int) -> bool:
        """Add a piece. True if the part is now whole: it then borrows `data`, to save a copy."""
        with self._turn:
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
        try:
            uploads.service.at_once(self._start, paths)
        except BaseException:
            self.discard()
            raise

    def write(self, data: bytes | memoryview, offset: int) -> None:
        """Add bytes to their parts, and send each part that is then whole."""
        rest = memoryview(data)
        while rest:
            number, start = divmod(offset, self._part_bytes)
            piece, rest = rest[: self._part_bytes - start], rest[self._part_bytes - start :]
            with self._turn:
                if (part := self._unfinished.get(number)) is None:
                    length = min(self._part_bytes, self._size - number * self._part_bytes)
                    part = self._unfinished[number] = _Part(length)
            if part.add(piece, start):
                self._send(number, self._unfinished.pop(number))
            offset += len(piece)

    def finish(self) -> list[Ticket]:
        if not self._size:
            self._send(0, _Part(0))
        count = max(1, -(-self._size // self._part_bytes))
        assert len(self._etags) == count and not self._unfinished, "some bytes were not written"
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

    def _send(self, number: int, part: _Part) -> None:
        service = self._uploads.service
        sent = {"PartNumber": number + 1, "Body": part, **service.checksum(part.crc32())}

        def attempt(path: PurePosixPath) -> str:
            part.seek(0)
            naming = {"Key": key_of(path), "UploadId": self._tickets[path]["upload"]}
            return version_of(service.send("upload_part", **naming, **sent))

        with closing(part):
            self._etags[number] = [service.retrying(partial(attempt, x), x) for x in self._paths]
