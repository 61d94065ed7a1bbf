"""A plan is data: the files to write, and the shard of each tensor that goes into them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.core.fused import Regrouping
from stratckpt.core.layout import Layout
from stratckpt.errors import warn
from stratckpt.text import some
from stratckpt.weights.files import CODECS
from stratckpt.weights.index import Blueprint, TensorInfo, WeightFormat


class Entry(NamedTuple):
    """A source tensor, and the layout that it is to have."""

    tensor: Tensor
    layout: Layout
    regrouping: Regrouping | None = None


@dataclass(frozen=True, eq=False)
class Contents:
    """What some files hold. A stage's ranks share one, and differ only in their shards."""

    format: WeightFormat
    entries: Sequence[Entry]
    strings: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    checksummed: bool = False

    def blueprint(self, local_rank: int) -> Blueprint:
        return self._lay_out(local_rank) if self._is_uneven else self._shared_blueprint

    @cached_property
    def routes(self) -> list[Entry]:
        """One of each set of entries that are read from the same files in the same way."""
        keys = ((e.tensor.placements, e.tensor.shape, e.layout, e.regrouping) for e in self.entries)
        return list(dict(zip(keys, self.entries, strict=True)).values())

    @cached_property
    def _is_uneven(self) -> bool:
        return any(entry.layout.row_blocks for entry in self.entries)

    @cached_property
    def _shared_blueprint(self) -> Blueprint:
        return self._lay_out(0)

    def _lay_out(self, local_rank: int) -> Blueprint:
        shards = (
            TensorInfo(tensor.name, tensor.dtype, layout.box(tensor.shape, local_rank).shape)
            for tensor, layout, _ in self.entries
        )
        return CODECS[self.format].lay_out(shards, self.strings, self.metadata, self.checksummed)


class OutputFile(NamedTuple):
    name: str
    """Relative to the output folder."""
    contents: Contents
    local_rank: int = 0

    @property
    def size(self) -> int:
        return self.contents.blueprint(self.local_rank).index.size


@dataclass(frozen=True, eq=False)
class Task:
    """One target rank's files, or one part of a unified folder: what is finished as a whole."""

    rank: int
    files: tuple[OutputFile, ...]
    documents: Mapping[str, bytes] = field(default_factory=dict)
    """Small files that follow the weights, by name."""
    stage: int = 0

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Plan:
    tasks: Sequence[Task]
    opening: Mapping[str, bytes] = field(default_factory=dict)
    """Written first. They name all that is to come, so a loader fails on a part of the output."""
    closing: Mapping[str, bytes] = field(default_factory=dict)
    """Written once every task is finished."""

    @property
    def weight_names(self) -> list[str]:
        return [file.name for task in self.tasks for file in task.files]

    @cached_property
    def documents(self) -> dict[str, bytes]:
        own = {name: data for task in self.tasks for name, data in task.documents.items()}
        return {**self.opening, **own, **self.closing}


def contents_for(
    source: Checkpoint,
    file_format: WeightFormat,
    entries: Iterable[Entry],
    *,
    with_strings: bool = True,
    metadata: Mapping[str, str] | None = None,
) -> Contents:
    """In an order that does not depend on the source's, so that all machines write alike."""
    ordered = sorted(entries, key=lambda entry: (-entry.tensor.dtype.size, entry.tensor.name))
    strings = source.strings if with_strings else {}
    return Contents(file_format, ordered, strings, metadata or {}, source.has_checksums)


def note_strings(strings: Collection[str], form: str) -> None:
    if strings and form != "ckpt":
        warn(
            f"safetensors has no string type: keeping {some(sorted(strings))} in the header, "
            "where stratckpt looks and MindSpore does not"
        )
