"""Telling which tensors differ from their counterparts, bit for bit."""

from collections.abc import Iterable

from stratckpt.checkpoint.model import Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.box import Box
from stratckpt.storage.location import Location


def differing(pairs: Iterable[tuple[Tensor, Tensor]], *places: Location) -> set[str]:
    """The name of the first tensor of each pair that differs. `places` are where they are."""
    workers, found, alike = Workers().near(*places), set(), []
    for a, b in pairs:
        if (a.shape, a.dtype) == (b.shape, b.dtype):
            alike.append((a, b))
        else:
            found.add(a.name)

    def compare(reader: Reader, item: tuple[Tensor, Tensor, Box]) -> None:
        a, b, band = item
        if (reader.read(a, band) != reader.read(b, band, reader.other_band)).any():
            found.add(a.name)

    if alike:
        bands = ((a, b, band) for a, b in alike for band in workers.bands(a) if a.name not in found)
        workers.run(compare, bands)
    return found
