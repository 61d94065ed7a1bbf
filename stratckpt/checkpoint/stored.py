"""Reading the bytes that weight files store. One thread's open files, and what threads share."""

import threading
from bisect import bisect_right
from collections import OrderedDict
from typing import TYPE_CHECKING

from stratckpt.storage.store import Extent, Source
from stratckpt.weights.index import Index, WeightFile

if TYPE_CHECKING:
    from stratckpt.checkpoint.checks.checksums import Ledger

_SMALL_TENSOR_BYTES = 256 << 10
_BLOCK_BYTES = 1 << 20
_CACHE_BYTES = 64 << 20


class SmallTensors:
    """Neighbouring small tensors of a remote file, fetched in one request and kept a while."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._blocks: dict[int, list[Extent]] = {}
        self._cached: OrderedDict[tuple[WeightFile, Extent], tuple[threading.Lock, bytearray]]
        self._cached = OrderedDict()
        self._size = 0

    def read_into(self, file: WeightFile, source: Source, into: memoryview, offset: int) -> bool:
        """False if these bytes are not a small tensor's."""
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


class OpenFiles:
    """At most `capacity` are open at a time. Each is the version that its index was read from."""

    def __init__(self, capacity: int, small: SmallTensors, ledger: "Ledger | None" = None) -> None:
        self._capacity = capacity
        self._small = small
        self._ledger = ledger
        self._sources: dict[WeightFile, Source] = {}

    def close(self) -> None:
        while self._sources:
            self._sources.popitem()[1].close()

    def read(self, file: WeightFile, name: str, start: int, into: memoryview) -> memoryview:
        """Fill `into` from the bytes that `file` stores under `name`, beginning at `start`."""
        done = 0
        for extent, skip, count in file.index.tensors[name].locate(start, len(into)):
            offset = file.index.data_start + extent.offset + skip
            self.read_at(file, offset, into[done : done + count])
            done += count
        return into

    def read_at(self, file: WeightFile, offset: int, into: memoryview) -> memoryview:
        source = self.source(file)
        if not (file.path.store.is_remote and self._small.read_into(file, source, into, offset)):
            source.read_into(into, offset)
        if self._ledger:
            self._ledger.note(file, offset, into)
        return into

    def source(self, file: WeightFile) -> Source:
        if file not in self._sources:
            if len(self._sources) >= self._capacity:
                # Tensor after tensor walks the same files, so the newest is needed again last.
                self._sources.popitem()[1].close()
            self._sources[file] = file.path.open(file.status)
        return self._sources[file]
