"""Weight files of either format."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from stratckpt.errors import StratckptError
from stratckpt.findings import WrongKindError
from stratckpt.storage.listing import each
from stratckpt.storage.location import STANDARD_STREAM, Location
from stratckpt.storage.store import Extent, Source
from stratckpt.weights import ckpt, safetensors
from stratckpt.weights.index import Blueprint, Index, TensorInfo, WeightFile, WeightFormat
from stratckpt.weights.kinds import FileKind, head_of, kind_of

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
        self._indexers: dict[FileKind, Callable[[Source], Index]] = {
            FileKind.CKPT: ckpt.Indexer(),
            FileKind.SAFETENSORS: safetensors.Indexer(),
        }

    def __call__(self, path: Location) -> WeightFile:
        with path.open() as source:
            kind = kind_of(head_of(source), path)
            if not kind.holds_weights:
                raise WrongKindError(
                    f"this is {kind.value}, not a weight file",
                    where=path,
                    hint="weights are in a run's checkpoint/rank_N/ folders",
                )
            return WeightFile(path, self._indexers[kind](source), source.status)

    def all(self, paths: Sequence[Location]) -> list[WeightFile]:
        """Index files. The first is read alone, so that the others can share its header."""
        return [self(paths[0]), *each(self, paths[1:], paths[0])] if paths else []


def weight_format_for(
    output: Location, asked: str | None, for_a_pipe: WeightFormat
) -> WeightFormat:
    by_suffix = SUFFIXES.get(output.suffix)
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
