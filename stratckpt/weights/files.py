"""Weight files of either format."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Protocol

from stratckpt.errors import StratckptError
from stratckpt.storage.documents import STANDARD_STREAM, WrongKindError
from stratckpt.weights import ckpt, safetensors
from stratckpt.weights.index import Blueprint, Extent, Index, TensorInfo, WeightFile, WeightFormat
from stratckpt.weights.kinds import HEAD_BYTES, Kind, kind_of

SUFFIXES: dict[str, WeightFormat] = {".ckpt": "ckpt", ".safetensors": "safetensors"}


class Codec(Protocol):
    """What the two format modules have in common."""

    def lay_out(
        self,
        tensors: Iterable[TensorInfo],
        strings: Mapping[str, str],
        metadata: Mapping[str, str],
        checksummed: bool,
    ) -> Blueprint: ...

    def checksum(
        self, index: Index, read: Callable[[Extent], bytes], crc_of: Callable[[Extent], int]
    ) -> int: ...

    def seal(self, index: Index, value: int) -> tuple[int, bytes]: ...


CODECS: dict[WeightFormat, Codec] = {"ckpt": ckpt, "safetensors": safetensors}


class WeightIndexer:
    """Reads headers, and shares what a run's files have in common."""

    def __init__(self) -> None:
        self._indexers: dict[Kind, Callable[[int, int, Path], Index]] = {
            Kind.CKPT: ckpt.Indexer(),
            Kind.SAFETENSORS: safetensors.Indexer(),
        }

    def __call__(self, path: Path) -> WeightFile:
        with path.open("rb", buffering=0) as file:
            advise(file.fileno(), "POSIX_FADV_RANDOM")  # Read-ahead would fetch the tensors too.
            kind = kind_of(file.read(HEAD_BYTES), path)
            if not kind.holds_weights:
                raise WrongKindError(
                    f"this is {kind.value}, not a weight file",
                    where=path,
                    hint="weights are in a run's checkpoint/rank_N/ folders",
                )
            status = os.fstat(file.fileno())
            index = self._indexers[kind](file.fileno(), status.st_size, path)
        return WeightFile(path, index, status.st_mtime_ns)


def weight_format_for(output: Path, asked: str | None, for_a_pipe: WeightFormat) -> WeightFormat:
    by_suffix = SUFFIXES.get(output.suffix.lower())
    chosen = SUFFIXES.get(f".{asked}") if asked else by_suffix
    if chosen is None and asked is None and output == STANDARD_STREAM:
        return for_a_pipe
    if chosen is None or by_suffix not in (None, chosen):
        raise StratckptError(
            "weights are written as .ckpt or .safetensors, under a name that says which",
            where=output,
            hint="end the name in one of those; for a pipe, give --as ckpt or --as safetensors",
        )
    return chosen


def advise(fd: int, advice: str, offset: int = 0, length: int = 0) -> None:
    """A hint to the page cache, on the systems that take one."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, offset, length, getattr(os, advice))
