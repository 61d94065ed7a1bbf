"""Verifying weight files' checksums, from the reads that a copy makes anyway."""

from bisect import bisect_left
from collections.abc import Iterable

from stratckpt.checkpoint.reader import Reader
from stratckpt.findings import Fault, Problem
from stratckpt.storage.store import Extent
from stratckpt.weights import crc
from stratckpt.weights.files import CODECS
from stratckpt.weights.index import WeightFile

Sums = list[tuple[Extent, int]]
"""Ranges of a file, each with the CRC-32 of its bytes."""

_LEAST_NOTED_BYTES = 32 << 10  # Shorter local reads are cheaper to repeat than to remember.


class Ledger:
    """The CRC of each range that was read from the files that it watches."""

    def __init__(self, files: Iterable[WeightFile]) -> None:
        self.sums: dict[WeightFile, Sums] = {file: [] for file in files}

    def note(self, file: WeightFile, offset: int, data: memoryview) -> None:
        if file in self.sums and (len(data) >= _LEAST_NOTED_BYTES or file.path.store.is_remote):
            self.sums[file].append((Extent(offset, len(data)), crc.crc32(data)))


def checksummed(files: Iterable[WeightFile]) -> list[WeightFile]:
    return [file for file in files if file.index.checksum is not None]


def checksum_problem(reader: Reader, file: WeightFile, known: Sums) -> Problem | None:
    """Verify a file's own checksum. Only the bytes that `known` does not cover are read."""
    base, known = file.index.data_start, sorted(known)

    def read(extent: Extent) -> bytes:
        into = reader.band.view(extent.length)
        return bytes(reader.files.read_at(file, base + extent.offset, into))

    def crc_of(extent: Extent) -> int:
        return crc_from_sums(reader, file, Extent(base + extent.offset, extent.length), known)

    found = CODECS[file.index.format].checksum(file.index, read, crc_of)
    if found == file.index.checksum:
        return None
    return Problem(
        f"its checksum is {file.index.checksum}, but its bytes sum to {found}: it is corrupt",
        file.path,
        actual=found,
        expected=file.index.checksum,
        hint="copy it again, or remove it if it has replicas; --no-verify reads it as it is",
        fault=Fault.CHECKSUM,
    )


def crc_from_sums(reader: Reader, file: WeightFile, extent: Extent, known: Sums) -> int:
    """The CRC-32 of a range. It reads what `known`, which is sorted, does not cover."""
    total, at = 0, extent.offset
    for place in range(bisect_left(known, at, key=lambda one: one[0].offset), len(known)):
        noted, value = known[place]
        if noted.end > extent.end:
            break
        if noted.offset >= at:
            total = crc_of_range(reader, file, Extent(at, noted.offset - at), total)
            total, at = crc.append(total, value, noted.length), noted.end
    return crc_of_range(reader, file, Extent(at, extent.end - at), total)


def crc_of_range(reader: Reader, file: WeightFile, extent: Extent, before: int = 0) -> int:
    for at in range(extent.offset, extent.end, reader.band_bytes):
        chunk = reader.band.view(min(reader.band_bytes, extent.end - at))
        before = crc.crc32(reader.files.read_at(file, at, chunk), before)
    return before
