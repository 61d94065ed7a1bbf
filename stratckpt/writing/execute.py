"""Moving the bytes: from a checkpoint's tensors into drafts of the planned files."""

import threading
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stratckpt.checkpoint.arrays import as_array, bytes_of
from stratckpt.checkpoint.checks.checksums import Ledger, Sums
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.planning.plan import OutputFile, Task
from stratckpt.planning.schedule import Move, moves
from stratckpt.progress import Progress
from stratckpt.record.model import FileSums
from stratckpt.record.samples import sample_crc, sample_windows
from stratckpt.storage.listing import each
from stratckpt.storage.location import Location
from stratckpt.storage.store import Draft, Extent, Ticket, changed
from stratckpt.weights import crc
from stratckpt.weights.files import CODECS
from stratckpt.weights.index import WeightFile

_SCALAR_BYTES = 8


class Drafted(NamedTuple):
    """A file that is whole and durable, and waits for its name."""

    ticket: Ticket
    sums: FileSums


class BatchResult(NamedTuple):
    files: Mapping[str, Drafted]
    """By the planned name."""
    source_sums: Sequence[Sums]
    """What was read of each of the batch's `watched` files."""


class Batch(NamedTuple):
    """Tasks that are written in one pass over the source."""

    tasks: Sequence[Task]
    sources: Sequence[WeightFile]
    """The only files that it reads."""
    watched: Sequence[WeightFile]
    """Those whose checksums are to be verified."""
    paths: Mapping[str, Location]
    """Where each planned file will be."""
    via: Location
    """The folder for drafts."""
    link: bool

    def write(self, workers: Workers, progress: Progress) -> BatchResult:
        """Drafts have fresh names, so a batch can be written any number of times."""
        equal: dict[object, list[OutputFile]] = {}
        for file in (file for task in self.tasks for file in task.files):
            equal.setdefault(file.identity, []).append(file)
        ledger, sinks = Ledger(self.watched), list[_Sink]()

        def begin(files: list[OutputFile]) -> _Sink:
            paths = [self.paths[file.name].path for file in files]
            draft = self.via.store.create(paths, files[0].size, self.via.path, link=self.link)
            sinks.append(sink := _Sink(files, draft, progress))
            return sink

        def carry_out(reader: Reader, together: Sequence[Move]) -> None:
            for move in together:
                _carry_out(move, reader, ordered)

        try:
            ordered = each(begin, list(equal.values()), self.via)
            for sink in ordered:
                sink.write_framing()
            work = moves([sink.files[0] for sink in ordered], workers.bands)
            workers.run(carry_out, work, allowed=frozenset(self.sources), ledger=ledger)
            finished = workers.run(lambda _, sink: sink.finish(), ordered)
            for source in self.sources:  # A remote read names its version, so it needs no check.
                if not source.path.store.is_remote and source.path.status() != source.status:
                    raise changed(str(source.path))
        except BaseException:
            for sink in sinks:
                sink.draft.discard()
            raise
        files = {name: drafted for by_name in finished for name, drafted in by_name.items()}
        return BatchResult(files, list(ledger.sums.values()))


class _Sink:
    """Equal files that are being written. It sums what passes, so that none is read back."""

    def __init__(self, files: Sequence[OutputFile], draft: Draft, progress: Progress) -> None:
        self.files = files
        self.draft = draft
        self._progress = progress
        self._blueprint = files[0].contents.blueprint(files[0].local_rank)
        self._index = self._blueprint.index
        self._windows = sample_windows(self._index)
        self._window_ends = [window.end for window in self._windows]
        self._sample = [bytearray(window.length) for window in self._windows]
        self._turn = threading.Lock()
        self._crc = 0
        self._extent_crcs: dict[Extent, int] = {}
        self._scalars: dict[int, bytes] = {}

    def write_framing(self) -> None:
        for offset, data in self._blueprint.framing:
            self._put(data, offset)

    def write(self, name: str, start: int, data: memoryview) -> None:
        for extent, skip, count in self._index.tensors[name].locate(start, len(data)):
            piece, data = data[:count], data[count:]
            value = self._put(piece, self._index.data_start + extent.offset + skip)
            if self._index.checksum is not None:
                share = crc.shifted(value, extent.length - skip - count)
                with self._turn:
                    self._extent_crcs[extent] = self._extent_crcs.get(extent, 0) ^ share
                if extent.length <= _SCALAR_BYTES:
                    self._scalars[extent.offset] = bytes(piece)

    def finish(self) -> dict[str, Drafted]:
        index, codec = self._index, CODECS[self._index.format]
        if index.checksum is not None:
            framing = _joined(self._blueprint.framing)
            value = codec.checksum(
                index,
                lambda at: framing.get(at.offset, self._scalars.get(at.offset, b""))[: at.length],
                lambda extent: self._extent_crcs.get(extent, 0),
            )
            offset, data = codec.seal(index, value)
            self._put(data, offset)
        sums = FileSums(index.size, self._crc, sample_crc(self._sample))
        tickets = zip(self.files, self.draft.finish(), strict=True)
        return {file.name: Drafted(ticket, sums) for file, ticket in tickets}

    def _put(self, data: bytes | memoryview, offset: int) -> int:
        """Returns the CRC-32 of `data`."""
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
    """For each piece of framing, all the framing from there up to the next tensor byte."""
    joined: dict[int, bytes] = {}
    for offset, data in reversed(framing):
        joined[offset] = data + joined.get(offset + len(data), b"")
    return joined


def _carry_out(move: Move, reader: Reader, sinks: Sequence[_Sink]) -> None:
    tensor, band, shards = move
    size = tensor.dtype.size
    values = reader.read_bytes(tensor, band)
    for shard, holders in shards:
        if not (part := band.intersect(shard)):
            continue
        data = values
        if part != band:
            columns = reader.other_band.array(part, size)
            columns[...] = as_array(values, band.shape, size)[part.slices_in(band)]
            data = bytes_of(columns)
        for holder in holders:
            sinks[holder].write(tensor.name, part.offset_in(shard) * size, data)
