"""Files that are being written, and the sums that are taken of their bytes on the way."""

import threading
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from stratckpt.planning.plan import OutputFile
from stratckpt.progress import Progress
from stratckpt.record.model import FileSums
from stratckpt.record.samples import sample_crc, sample_windows
from stratckpt.storage.store import Draft, Extent, Ticket
from stratckpt.weights import crc
from stratckpt.weights.files import CODECS

_SCALAR_BYTES = 8
_windows_of = lru_cache(maxsize=4)(sample_windows)  # A stage's files share their index.


class Drafted(NamedTuple):
    """A file that is whole, and waits for its name."""

    ticket: Ticket
    sums: FileSums


class Sink:
    """Equal files that are being written. It sums what passes, so that none is read back."""

    def __init__(self, files: Sequence[OutputFile], draft: Draft, progress: Progress) -> None:
        self.files = files
        self.draft = draft
        self._progress = progress
        self.blueprint = files[0].contents.blueprint(files[0].local_rank)
        self._index = self.blueprint.index
        self._windows = _windows_of(self._index)
        self._window_ends = [window.end for window in self._windows]
        self._sample = [bytearray(window.length) for window in self._windows]
        self._turn = threading.Lock()
        self._crc = 0
        self._extent_crcs: dict[Extent, int] = {}
        self._scalars: dict[int, bytes] = {}

    def write(self, name: str, start: int, data: memoryview) -> None:
        for extent, skip, count in self._index.tensors[name].locate(start, len(data)):
            piece, data = data[:count], data[count:]
            value = self.put(piece, self._index.data_start + extent.offset + skip)
            if self._index.checksum is not None:
                share = crc.shifted(value, extent.length - skip - count)
                with self._turn:
                    self._extent_crcs[extent] = self._extent_crcs.get(extent, 0) ^ share
                if extent.length <= _SCALAR_BYTES:
                    self._scalars[extent.offset] = bytes(piece)

    def finish(self) -> dict[str, Drafted]:
        index, codec = self._index, CODECS[self._index.format]
        if index.checksum is not None:
            framing = _joined(self.blueprint.framing)
            value = codec.checksum(
                index,
                lambda at: framing.get(at.offset, self._scalars.get(at.offset, b""))[: at.length],
                lambda extent: self._extent_crcs.get(extent, 0),
            )
            offset, data = codec.seal(index, value)
            self.put(data, offset)
        sums = FileSums(index.size, self._crc, sample_crc(self._sample))
        tickets = zip(self.files, self.draft.finish(), strict=True)
        return {file.name: Drafted(ticket, sums) for file, ticket in tickets}

    def put(self, data: bytes | memoryview, offset: int) -> int:
        """Write and sum some bytes. Returns their CRC-32."""
        value, end = crc.crc32(data), offset + len(data)
        self.draft.write(data, offset)
        share = crc.shifted(value, self._index.size - end)
        with self._turn:
            self._crc ^= share
        for number in range(bisect_right(self._window_ends, offset), len(self._windows)):
            window = self._windows[number]
            if window.offset >= end:
                break
            first, stop = max(window.offset, offset), min(window.end, end)
            held = data[first - offset : stop - offset]
            self._sample[number][first - window.offset : stop - window.offset] = held
        self._progress.advance(len(data) * len(self.files))
        return value


def _joined(framing: Sequence[tuple[int, bytes]]) -> dict[int, bytes]:
    """Merge adjacent bytes that belong to no tensor. The result has them from each offset on."""
    joined: dict[int, bytes] = {}
    for offset, data in reversed(framing):
        joined[offset] = data + joined.get(offset + len(data), b"")
    return joined
