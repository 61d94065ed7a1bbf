"""Moving the bytes. No value is ever converted."""

import os
import threading
import uuid
from collections.abc import Container, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from stratckpt.checkpoint.reader import Reader, bytes_of, require_unchanged
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import concerning
from stratckpt.planning.plan import OutputFile
from stratckpt.planning.schedule import Move, moves
from stratckpt.progress import Progress
from stratckpt.weights import crc
from stratckpt.weights.files import CODECS, advise
from stratckpt.weights.index import Extent, WeightFile
from stratckpt.weights.io import read_range, write_range

_WRITE_BACK_BYTES = 256 << 10
_EVICTION_LAG = 8 << 20


class _Sink:
    """A file being written, by any thread and in any order."""

    def __init__(self, file: OutputFile, path: Path) -> None:
        self.path = path
        self._label = Path(file.name)  # Errors name the file that the user asked for.
        self._blueprint = file.contents.blueprint(file.local_rank)
        self._index = self._blueprint.index
        self._crcs: dict[Extent, int] = {}
        self._lock = threading.Lock()
        self._next_eviction = 2 * _EVICTION_LAG
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)

    def start(self) -> int:
        """Write all but the tensors. Returns the number of bytes."""
        with concerning(self._label):
            os.ftruncate(self._fd, self._index.size)
        for offset, data in self._blueprint.framing:
            write_range(self._fd, data, offset, self._label)
        return sum(len(data) for _, data in self._blueprint.framing)

    def write(self, name: str, start: int, data: memoryview) -> None:
        for extent, skip, count in self._index.tensors[name].locate(start, len(data)):
            piece, data = data[:count], data[count:]
            offset = self._index.data_start + extent.offset + skip
            write_range(self._fd, piece, offset, self._label)
            if self._index.checksum is not None:
                share = crc.shifted(crc.crc32(piece), extent.length - skip - count)
                with self._lock:
                    self._crcs[extent] = self._crcs.get(extent, 0) ^ share
            self._write_back(offset, count)

    def finish(self) -> None:
        index, codec = self._index, CODECS[self._index.format]
        if index.checksum is not None:
            value = codec.checksum(
                index,
                lambda at: read_range(self._fd, index.data_start + at.offset, at.length, self.path),
                lambda extent: self._crcs.get(extent, 0),
            )
            offset, data = codec.seal(index, value)
            write_range(self._fd, data, offset, self._label)
        with concerning(self._label):
            os.fsync(self._fd)

    def close(self) -> None:
        os.close(self._fd)

    def _write_back(self, offset: int, count: int) -> None:
        """On dirty pages DONTNEED starts the disk at once, and on clean ones it frees them.

        So writing overlaps copying, and the output never pushes the source out of the cache.
        """
        if count >= _WRITE_BACK_BYTES:
            advise(self._fd, "POSIX_FADV_DONTNEED", offset, count)
        if offset >= self._next_eviction:
            self._next_eviction = offset + _EVICTION_LAG
            advise(self._fd, "POSIX_FADV_DONTNEED", 0, offset - _EVICTION_LAG)


def write_files(
    files: Sequence[OutputFile],
    sources: Sequence[WeightFile],
    folder: Path,
    workers: Workers,
    progress: Progress,
) -> list[Path]:
    """Write and sync `files` under new hidden names in `folder`, reading only `sources`.

    No two calls use the same names, so a repeated or a stray one harms nothing.
    """
    attempt = uuid.uuid4().hex[:12]
    paths = [folder / f".{attempt}.{number}.part" for number in range(len(files))]
    allowed = frozenset(sources)
    try:
        with ExitStack() as stack:
            sinks = []
            for file, path in zip(files, paths, strict=True):
                sinks.append(_Sink(file, path))
                stack.callback(sinks[-1].close)
                progress.advance(sinks[-1].start())
            workers.run(
                lambda reader, move: progress.advance(_carry_out(move, reader, allowed, sinks)),
                moves(files, workers.band_bytes),
            )
            workers.run(lambda _, sink: sink.finish(), sinks)
        for source in sources:
            require_unchanged(source, source.path.stat())
    except BaseException:
        for path in paths:
            with suppress(OSError):
                path.unlink()
        raise
    return paths


def _carry_out(
    move: Move, reader: Reader, allowed: Container[WeightFile], sinks: Sequence[_Sink]
) -> int:
    """Returns the number of bytes written."""
    tensor, band, shift, shards = move
    size, written = tensor.dtype.size, 0
    values = reader.read(tensor, band.shifted(shift), allowed)
    for shard, holders in shards:
        if not (part := band.intersect(shard)):
            continue
        piece = values
        if part != band:
            piece = reader.scratch.array(part, size)
            piece[...] = values[part.slices_in(band)]
        for holder in holders:
            sinks[holder].write(tensor.name, part.offset_in(shard) * size, bytes_of(piece))
        written += piece.nbytes * len(holders)
    return written
