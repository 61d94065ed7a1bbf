"""Where each tensor's bytes lie in a weight file, be it an existing one or one to be written."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Literal, NamedTuple

from stratckpt.core.box import Shape
from stratckpt.findings import FormatError
from stratckpt.storage.location import Location
from stratckpt.storage.store import Extent, Status
from stratckpt.weights.dtypes import DType

WeightFormat = Literal["ckpt", "safetensors"]


class TensorInfo(NamedTuple):
    name: str
    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size


class StoredTensor(NamedTuple):
    dtype: DType
    shape: Shape
    extents: tuple[Extent, ...]
    """Counted from the file's `data_start`. Only a large tensor in a .ckpt has several."""

    def locate(self, start: int, length: int) -> Iterator[tuple[Extent, int, int]]:
        """Each extent that holds some of these bytes, with their start and count within it."""
        for extent in self.extents:
            count = min(length, extent.length - start)
            if count > 0:
                yield extent, start, count
                length -= count
            start = max(0, start - extent.length)


@dataclass(frozen=True, eq=False)
class Index:
    format: WeightFormat
    tensors: Mapping[str, StoredTensor]
    """In the order of their bytes. Files with equal headers share one mapping."""
    size: int
    data_start: int = 0
    strings: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    """A safetensors header's free-form entries."""
    checksum: int | None = None

    def ranges(self, name: str, start: int, length: int) -> Iterator[Extent]:
        """Where in the file these bytes of a tensor lie."""
        for extent, skip, count in self.tensors[name].locate(start, length):
            yield Extent(self.data_start + extent.offset + skip, count)


@dataclass(frozen=True, eq=False)
class WeightFile:
    path: Location
    index: Index
    status: Status
    """As it was when the index was read."""


@dataclass(frozen=True)
class Blueprint:
    """A file to be written: all but the tensors' bytes and the checksum's value."""

    index: Index
    framing: tuple[tuple[int, bytes], ...]
    """Offsets in the file, and the bytes that go there."""


def corrupt(name: object, detail: str) -> FormatError:
    return FormatError(
        f"the file is corrupt: {detail}", where=name, hint="copy it again, or pick another --step"
    )
