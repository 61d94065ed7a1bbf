"""Reading the bytes that weight files store. One thread's open files, and what threads share."""

import threading
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stratckpt.storage.store import Extent, Source
from stratckpt.weights.index import Index, WeightFile

if TYPE_CHECKING:
    from stratckpt.checkpoint.checks.checksums import Ledger
    from stratckpt.checkpoint.joining import Span

_SMALL_TENSOR_BYTES = 256 << 10
_BLOCK_BYTES = 1 << 20
_CACHE_BYTES = 64 << 20
_KEPT_BYTES = 32 << 20


class SmallTensors:
    """Neighbouring small tensors of a remote file, fetched in one request and kept a while."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._blocks: dict[int, list[Extent]] = {}
        self._cached: OrderedDict[tuple[WeightFile, Extent], tuple[threading.Lock, bytearray]]
        self._cached = OrderedDict()
        self._size = 0

    def read_into(self, file: WeightFile, source: Source, into: memoryview, offset: int) -> bool:
        """Fill `into` from a block, if these bytes are a small tensor's. Returns whether it did."""
        with self._turn:
            if not (block := self._block(file.index, Extent(offset, len(into)))):
                return False
            if (file, block) not in self._cached:
                self._cached[file, block] = threading.Lock(), bytearray()
                self._size += block.length
            self._cached.move_to_end((file, block))
            fetching, data = self._cached[file, block]
            while self._size > _CACHE_BYTES:
                (_, oldest), _ = self._cached.popitem(last=False)
                self._size -= oldest.length
        with fetching:
            if not data:
                data += source.read(*block)
        into[:] = memoryview(data)[offset - block.offset :][: len(into)]
        return True

    def _block(self, index: Index, wanted: Extent) -> Extent | None:
        if id(index.tensors) not in self._blocks:
            self._blocks[id(index.tensors)] = _blocks_of(index)
        blocks, start = self._blocks[id(index.tensors)], wanted.offset - index.data_start
        place = bisect_right(blocks, start, key=lambda block: block.offset) - 1
        if place < 0 or start + wanted.length > blocks[place].end:
            return None
        return Extent(index.data_start + blocks[place].offset, blocks[place].length)


def _blocks_of(index: Index) -> list[Extent]:
    blocks: list[Extent] = []
    follows_small = False
    for extent in (extent for stored in index.tensors.values() for extent in stored.extents):
        is_small = extent.length <= _SMALL_TENSOR_BYTES
        if is_small and follows_small and extent.end - blocks[-1].offset <= _BLOCK_BYTES:
            blocks[-1] = Extent(blocks[-1].offset, extent.end - blocks[-1].offset)
        elif is_small:
            blocks.append(extent)
        follows_small = is_small
    return blocks


class KeptSamples:
    """Short ranges that a check will read after a copy, kept as the copy passes over them."""

    def __init__(self) -> None:
        self._wanted: dict[WeightFile, list[Extent]] = {}
        self._kept: dict[tuple[WeightFile, Extent], bytes] = {}

    def expect(self, ranges: Iterable[tuple[WeightFile, Extent]]) -> None:
        """Keep these ranges in place of the earlier ones.

        Any past a fixed budget are read again.
        """
        wanted: dict[WeightFile, set[Extent]] = {}
        room = _KEPT_BYTES
        for file, extent in ranges:
            if (room := room - max(extent.length, 256)) < 0:
                break
            wanted.setdefault(file, set()).add(extent)
        self._wanted, self._kept = {file: sorted(own) for file, own in wanted.items()}, {}

    def note(self, file: WeightFile, offset: int, data: memoryview) -> None:
        wanted, end = self._wanted.get(file, ()), offset + len(data)
        for extent in wanted[bisect_left(wanted, (offset,)) : bisect_left(wanted, (end,))]:
            if extent.end <= end:
                self._kept[file, extent] = bytes(data[extent.offset - offset : extent.end - offset])

    def read_into(self, file: WeightFile, into: memoryview, offset: int) -> bool:
        """Fill `into`, if exactly this range was kept. Returns whether it was."""
        if (data := self._kept.get((file, Extent(offset, len(into))))) is not None:
            into[:] = data
        return data is not None


@dataclass(frozen=True)
class SharedReads:
    """What the threads of one pass over some files have in common."""

    ledger: "Ledger | None" = None
    samples: KeptSamples | None = None
    small: SmallTensors = field(default_factory=SmallTensors)

    def note(self, file: WeightFile, offset: int, data: memoryview) -> None:
        """Pass on bytes that were read from a file."""
        if self.ledger:
            self.ledger.note(file, offset, data)
        if self.samples:
            self.samples.note(file, offset, data)


class OpenFiles:
    """One thread's open files, at most `capacity`. Each is the version that was indexed."""

    def __init__(self, capacity: int, shared: SharedReads) -> None:
        self.spans: Sequence[Span] = ()
        """The joined reads of the move that is under way."""
        self._capacity = capacity
        self._shared = shared
        self._sources: dict[WeightFile, Source] = {}

    def close(self) -> None:
        while self._sources:
            self._sources.popitem()[1].close()

    def read(self, file: WeightFile, name: str, start: int, into: memoryview) -> memoryview:
        """Fill `into` from the bytes that `file` stores under `name`, beginning at `start`."""
        done = 0
        for offset, count in file.index.ranges(name, start, len(into)):
            self.read_at(file, offset, into[done : done + count])
            done += count
        return into

    def read_at(self, file: WeightFile, offset: int, into: memoryview) -> memoryview:
        if not (file.path.store.is_remote and self._read_joined(file, offset, into)):
            self.source(file).read_into(into, offset)
        self._shared.note(file, offset, into)
        return into

    def source(self, file: WeightFile) -> Source:
        if file not in self._sources:
            if len(self._sources) >= self._capacity:
                # Tensor after tensor walks the same files, so the newest is needed again last.
                self._sources.popitem()[1].close()
            self._sources[file] = file.path.open(file.status)
        return self._sources[file]

    def _read_joined(self, file: WeightFile, offset: int, into: memoryview) -> bool:
        """Fill `into` from a request that serves other reads too. Returns whether it could."""
        samples = self._shared.samples
        return (
            any(span.file is file and span.read_into(into, offset) for span in self.spans)
            or (samples is not None and samples.read_into(file, into, offset))
            or self._shared.small.read_into(file, self.source(file), into, offset)
        )
