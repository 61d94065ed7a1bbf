"""A plan is data: the files to write, and the shard of each tensor that goes into them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.core.layout import Layout
from stratckpt.errors import warn
from stratckpt.planning.documents import Document
from stratckpt.text import some
from stratckpt.weights.files import CODECS
from stratckpt.weights.index import Blueprint, TensorInfo, WeightFile, WeightFormat


class Entry(NamedTuple):
    """A tensor or a view, and the layout that it is to have."""

    tensor: Tensor
    layout: Layout


@dataclass(frozen=True, eq=False)
class Contents:
    """What some files hold. A stage's ranks share one, and differ only in their shards."""

    format: WeightFormat
    entries: Sequence[Entry]
    strings: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    checksummed: bool = False

    def blueprint(self, local_rank: int) -> Blueprint:
        return self._lay_out(local_rank) if self.is_uneven else self._shared_blueprint

    def shards_of(self, local_rank: int) -> tuple[int, ...]:
        """A rank's shard under each layout. Ranks that agree on this have equal files."""
        return tuple(layout.shard_of_rank[local_rank] for layout in self._layouts)

    @cached_property
    def routes(self) -> dict[Entry, int]:
        """Entries grouped by the source files that they read: one of each group, and its bytes."""
        firsts: dict[object, Entry] = {}
        nbytes: Counter[Entry] = Counter()
        for entry in self.entries:
            nbytes[firsts.setdefault((route_of(entry), entry.layout), entry)] += entry.tensor.nbytes
        return nbytes

    @cached_property
    def _layouts(self) -> tuple[Layout, ...]:
        return tuple(dict.fromkeys(entry.layout for entry in self.entries))

    @cached_property
    def is_uneven(self) -> bool:
        return any(layout.row_blocks for layout in self._layouts)

    @cached_property
    def _shared_blueprint(self) -> Blueprint:
        return self._lay_out(0)

    def _lay_out(self, local_rank: int) -> Blueprint:
        shards = (
            TensorInfo(tensor.name, tensor.dtype, layout.box(tensor.shape, local_rank).shape)
            for tensor, layout in self.entries
        )
        return CODECS[self.format].lay_out(shards, self.strings, self.metadata, self.checksummed)


class OutputFile(NamedTuple):
    name: str
    """Relative to the output folder, or the whole name of a file that stands alone."""
    contents: Contents
    local_rank: int = 0
    own_state: tuple[tuple[Entry, WeightFile], ...] = ()
    """Entries whose replicas differ by nature, each with the source file that has this rank's."""

    @property
    def size(self) -> int:
        return self.contents.blueprint(self.local_rank).index.size

    @property
    def identity(self) -> object:
        """Files that have the same one have the same bytes."""
        return self.contents, self.contents.shards_of(self.local_rank), self.own_state


@dataclass(frozen=True, eq=False)
class Task:
    """One target rank's files, or one part of a unified folder: what is finished as a whole."""

    rank: int
    files: tuple[OutputFile, ...]
    documents: Mapping[str, bytes] = field(default_factory=dict)
    """Small files that follow the weights, by name."""
    stage: int = 0
    """Tasks of one stage may share reads, so they are written together."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Plan:
    tasks: Sequence[Task]
    opening: Mapping[str, Document] = field(default_factory=dict)
    """Written first. They name all that is to come, so a loader fails on a part of the output."""
    closing: Mapping[str, Document] = field(default_factory=dict)
    """Written once every task is finished."""
    unseen_stages: Collection[int] = ()
    """Stages that this machine cannot plan in full, as it sees only a part of the source."""
    advisory: Collection[str] = ()
    """Documents that name the output's own path, which may differ between machines."""
    must_be_finite: bool = False
    """Whether a job is to train on the output, so that a NaN or an infinity is refused."""

    @property
    def weight_names(self) -> list[str]:
        return [file.name for task in self.tasks for file in task.files]

    @cached_property
    def documents(self) -> dict[str, Document]:
        own = {name: data for task in self.tasks for name, data in task.documents.items()}
        return {**self.opening, **own, **self.closing}


def route_of(entry: Entry) -> object:
    """A key that is equal for entries whose target shards overlap the same source shards."""
    tensor, layout = entry
    if not tensor.placements:  # A view, or a counter that no file stores.
        return tensor
    is_uneven = layout.row_blocks or any(p.layout.row_blocks for p in tensor.placements)
    return tensor.placements, tensor.shape if is_uneven or 0 in tensor.shape else None


def file_order(entry: Entry) -> tuple[int, str]:
    """A sort key that ignores the source's order, so that all machines write equal files."""
    return -entry.tensor.dtype.size, entry.tensor.name


def contents_for(
    source: Checkpoint,
    file_format: WeightFormat,
    entries: Iterable[Entry],
    *,
    with_strings: bool = True,
    metadata: Mapping[str, str] | None = None,
) -> Contents:
    ordered = sorted(entries, key=file_order)
    strings = source.strings if with_strings else {}
    return Contents(file_format, ordered, strings, metadata or {}, source.has_checksums)


def note_strings(strings: Collection[str], form: str) -> None:
    if strings and form != "ckpt":
        warn(
            f"safetensors has no string type: keeping {some(sorted(strings))} in the header, "
            "where stratckpt looks and MindSpore does not"
        )
