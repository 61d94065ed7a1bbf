"""A few short ranges of a weight file, whose checksum tells it from another without reading it."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from stratckpt.storage.store import Extent
from stratckpt.weights import crc
from stratckpt.weights.index import Index, WeightFile

_WINDOWS = 16
_WINDOW_BYTES = 256
_SAMPLED_WHOLE_BYTES = 64 << 10
_samples: WeakKeyDictionary[WeightFile, int] = WeakKeyDictionary()


def sample_windows(index: Index) -> list[Extent]:
    """Ranges spread evenly over a file's bytes, and over its tensors. They do not overlap."""
    if index.size <= _SAMPLED_WHOLE_BYTES:
        return [Extent(0, index.size)]
    last = index.size // _WINDOW_BYTES - 2
    blocks = {last * number // (_WINDOWS - 1) for number in range(_WINDOWS - 1)}
    firsts = [extents[0] for _, _, extents in index.tensors.values() if extents[0].length]
    for offset, length in firsts[:: len(firsts) // _WINDOWS + 1]:
        blocks.add(min((index.data_start + offset + length // 2) // _WINDOW_BYTES, last))
    spread = [Extent(block * _WINDOW_BYTES, _WINDOW_BYTES) for block in sorted(blocks)]
    return [*spread, Extent(index.size - _WINDOW_BYTES, _WINDOW_BYTES)]


def sample_crc(windows: Iterable[bytes | bytearray]) -> int:
    return crc.crc32(b"".join(windows))


def read_sample(file: WeightFile) -> int:
    """The checksum of a file's sample. It is kept, since a record and an identity both ask."""
    if file not in _samples:
        with file.path.open(file.status) as source:
            _samples[file] = sample_crc(source.read_ranges(sample_windows(file.index)))
    return _samples[file]
