"""Reading any region of a tensor, in bounded memory."""

import mmap
import os
import resource
from collections.abc import Container
from typing import TYPE_CHECKING

from stratckpt.checkpoint.model import Tensor
from stratckpt.core.box import Box
from stratckpt.errors import StratckptError
from stratckpt.weights import crc
from stratckpt.weights.files import CODECS
from stratckpt.weights.index import Extent, WeightFile
from stratckpt.weights.io import read_into, read_range

if TYPE_CHECKING:
    from stratckpt.weights.numbers import Array

_SPARE_DESCRIPTORS = 96
_MAX_DESCRIPTORS = 512


class Buffer:
    """Memory that is used again for each band. Its pages cost nothing until then."""

    def __init__(self, nbytes: int) -> None:
        self._bytes = memoryview(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE))

    def array(self, box: Box, element_size: int) -> "Array":
        """Of unsigned integers, so that copying never touches a bit."""
        import numpy as np  # Commands that read only headers start without it.

        return np.ndarray(box.shape, f"<u{element_size}", self._bytes)

    def view(self, nbytes: int) -> memoryview:
        return self._bytes[:nbytes]


def bytes_of(array: "Array") -> memoryview:
    """The memory of a contiguous array."""
    return array.reshape(-1).view("u1").data


class Reader:
    """One thread's buffers and open files. What a method returns is good until the next call."""

    def __init__(self, band_bytes: int, *, threads: int = 1) -> None:
        self.band_bytes = band_bytes
        self.band = Buffer(band_bytes)
        self.scratch = Buffer(band_bytes)
        self.other_band = Buffer(band_bytes)
        self._descriptors: dict[WeightFile, int] = {}
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        share = _MAX_DESCRIPTORS if limit < 0 else (limit - _SPARE_DESCRIPTORS) // threads
        self._capacity = min(max(share, 1), _MAX_DESCRIPTORS)

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def band_limit(self, tensor: Tensor) -> int:
        """How many of the tensor's elements fit in a band."""
        return self.band_bytes // tensor.dtype.size

    def read(
        self,
        tensor: Tensor,
        box: Box,
        allowed: Container[WeightFile] | None = None,
        into: Buffer | None = None,
    ) -> "Array":
        """A region of at most one band, from whichever shards hold it."""
        size, name = tensor.dtype.size, tensor.stored_as or tensor.name
        result = (into or self.band).array(box, size)
        if tensor.content is not None:
            bytes_of(result)[:] = tensor.content  # It has one element.
            return result
        for shard, copy in tensor.stored_pieces(box, allowed):
            piece = box.intersect(shard)
            assert piece is not None
            if piece.contiguous_in(shard) == piece == piece.contiguous_in(box):
                start = piece.offset_in(box) * size
                place = bytes_of(result)[start : start + piece.size * size]
                self.read_stored(copy.file, name, piece.offset_in(shard) * size, place)
                continue
            # A column cut: one large read and a strided copy beat a read per row.
            for stretch in piece.contiguous_in(shard).bands(self.band_limit(tensor)):
                if part := stretch.intersect(piece):
                    run = part.contiguous_in(stretch)
                    rows = self.scratch.array(run, size)
                    start = run.offset_in(shard) * size
                    self.read_stored(copy.file, name, start, bytes_of(rows))
                    result[part.slices_in(box)] = rows[part.slices_in(run)]
        return result

    def read_stored(self, file: WeightFile, name: str, start: int, into: memoryview) -> memoryview:
        """Fill `into` from the bytes that `file` stores under `name`, beginning at `start`."""
        fd, done = self._open(file), 0
        for extent, skip, count in file.index.tensors[name].locate(start, len(into)):
            offset = file.index.data_start + extent.offset + skip
            read_into(fd, into[done : done + count], offset, file.path)
            done += count
        return into

    def checksum(self, file: WeightFile) -> int:
        fd, base = self._open(file), file.index.data_start

        def read(extent: Extent) -> bytes:
            return read_range(fd, base + extent.offset, extent.length, file.path)

        def crc_of(extent: Extent) -> int:
            total = 0
            for done in range(0, extent.length, self.band_bytes):
                chunk = self.band.view(min(self.band_bytes, extent.length - done))
                read_into(fd, chunk, base + extent.offset + done, file.path)
                total = crc.crc32(chunk, total)
            return total

        return CODECS[file.index.format].checksum(file.index, read, crc_of)

    def _open(self, file: WeightFile) -> int:
        if file not in self._descriptors:
            if len(self._descriptors) >= self._capacity:
                # Tensor after tensor walks the same files, so the newest is needed again last.
                os.close(self._descriptors.popitem()[1])
            self._descriptors[file] = os.open(file.path, os.O_RDONLY)
            require_unchanged(file, os.fstat(self._descriptors[file]))
        return self._descriptors[file]


def require_unchanged(file: WeightFile, status: os.stat_result) -> None:
    if (status.st_size, status.st_mtime_ns) != (file.index.size, file.modified_ns):
        raise StratckptError(
            "the file changed while it was being read",
            where=file.path,
            hint="wait until training has finished saving, and run the command again",
        )
