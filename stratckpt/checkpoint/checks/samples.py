"""Looking at a stored shard: a few windows of it, or every byte."""

from math import prod

from stratckpt.checkpoint.model import Copy, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.storage.store import Extent

SAMPLE_BYTES = 16 << 10
_WINDOWS = 4


def windows(
    tensor: Tensor, copy: Copy, band_bytes: int, *, every_byte: bool = False
) -> list[Extent]:
    """Where to look in a stored shard. A sample includes both ends."""
    size = tensor.dtype.size
    nbytes = prod(copy.file.index.tensors[tensor.name].shape) * size
    if every_byte or nbytes <= SAMPLE_BYTES:
        step = band_bytes
        return [Extent(start, min(step, nbytes - start)) for start in range(0, nbytes, step)]
    length = min(SAMPLE_BYTES // _WINDOWS, band_bytes)
    last = (nbytes - length) // size
    count = 2 if copy.file.path.store.is_remote else _WINDOWS  # Each window is a request.
    return [Extent(last * i // (count - 1) * size, length) for i in range(count)]


def read_window(reader: Reader, tensor: Tensor, copy: Copy, window: Extent) -> bytes:
    into = reader.band.view(window.length)
    return bytes(reader.files.read(copy.file, tensor.name, window.offset, into))


def is_constant(reader: Reader, tensor: Tensor, copy: Copy, *, every_byte: bool) -> bool:
    size = tensor.dtype.size
    element = b""

    def repeats_in(places: list[Extent]) -> bool:
        nonlocal element
        for window in places:
            data = read_window(reader, tensor, copy, window)
            element = element or data[:size]
            if data != element * (window.length // size):
                return False
        return True

    if not repeats_in(windows(tensor, copy, reader.band_bytes)):
        return False  # The sample nearly always settles it.
    return not every_byte or repeats_in(windows(tensor, copy, reader.band_bytes, every_byte=True))
