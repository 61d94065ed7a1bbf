"""Parsing metadata.json, which has hundreds of megabytes for a job of thousands of ranks.

Nearly all of it repeats from layer to layer. So it is only split into one piece of text for each
tensor and each shard, and only pieces that have not been seen before are decoded.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from math import prod
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from stratckpt.core.box import Shape
from stratckpt.core.layout import Layout
from stratckpt.core.limits import MAX_DEVICES, MAX_DIMS, MAX_METADATA_BYTES
from stratckpt.core.mesh import LayoutError
from stratckpt.findings import SchemaError
from stratckpt.storage.documents import as_utf8, not_json, read_document
from stratckpt.storage.location import Location

Decoded = TypeVar("Decoded")
_Rank = Annotated[int, Meta(ge=0, lt=MAX_DEVICES)]
_Sizes = Annotated[tuple[Annotated[int, Meta(ge=0, le=2**63 - 1)], ...], Meta(max_length=MAX_DIMS)]
_NULL = Raw(b"null")
_NO_COPIES = Raw(b"[]")


class _Document(Struct):
    state_dict_metadata: dict[str, Raw]
    storage_data: dict[str, Raw]


class _Entry(Struct):
    global_shape: _Sizes
    axis_fragmentations: _Sizes
    layout: Raw = _NULL


class _SpelledLayout(Struct):
    device_matrix: _Sizes
    tensor_map: list[int | list[int]]
    rank_list: tuple[_Rank, ...]
    alias_name: tuple[str, ...] = ()


class _Copy(Struct, gc=False):
    file_name: str
    storage_rank: _Rank


class _Holders(Struct):
    rank_group: list[_Rank] | None = None


@dataclass(frozen=True, eq=False)
class ListedLayout:
    layout: Layout
    aliases: tuple[str, ...]
    """One for each mesh axis, or none."""
    ranks: tuple[int, ...]
    """`rank_list`, which may name only some of the holders."""


@dataclass(frozen=True, eq=False)
class Storage:
    """Where a tensor's shards are. Tensors that are stored alike share one."""

    listed: ListedLayout | None
    """None for a tensor that is whole on each rank."""
    shards: Sequence[int]
    ranks: Sequence[int]
    file_names: Sequence[str]
    """These three have one item for each stored copy."""
    first_holders: frozenset[int]
    """The ranks that hold shard 0, whether they stored it or not."""


class ListedTensor(NamedTuple):
    shape: Shape
    storage: Storage


class Metadata:
    def __init__(self, path: Location) -> None:
        self.path = path
        self.tensors: dict[str, ListedTensor] = {}
        self.misfits: dict[str, str] = {}
        """Tensors whose entries make no sense, each with the reason."""
        self._layouts: dict[bytes, ListedLayout | None] = {}
        self._storages: dict[tuple[ListedLayout | None, bytes], Storage] = {}
        self._file_names: dict[str, str] = {}
        text = as_utf8(read_document(path, MAX_METADATA_BYTES), path)
        document = self._decode(text, _Document, "$")
        for name, entry in document.state_dict_metadata.items():
            try:
                self.tensors[name] = self._tensor(name, entry, document.storage_data)
            except LayoutError as error:
                self.misfits[name] = error.message

    def rank_of_files(self) -> dict[str, int]:
        ranks: dict[str, int] = {}
        for storage in self._storages.values():
            ranks.update(zip(storage.file_names, storage.ranks, strict=True))
        return dict(sorted(ranks.items()))

    def _tensor(self, name: str, text: Raw, storage_data: dict[str, Raw]) -> ListedTensor:
        place = f"$.state_dict_metadata[{name!r}]"
        entry = self._decode(text, _Entry, place)
        shape, listed = entry.global_shape, self._layout(bytes(entry.layout), f"{place}.layout")
        layout = listed.layout if listed else Layout.replicated(len(shape))
        layout.grid(shape)
        if layout.ndim and layout.cuts != entry.axis_fragmentations:
            raise LayoutError(
                f"its layout makes {list(layout.cuts)} parts; axis_fragmentations is "
                f"{list(entry.axis_fragmentations)}"
            )
        keys = storage_keys(name, prod(layout.cuts))
        by_shard = list(map(storage_data.get, keys, repeat(_NO_COPIES)))
        joined = b",".join(by_shard)
        key = listed, hashlib.sha256(joined).digest()
        if key not in self._storages:
            self._storages[key] = self._storage(name, listed, joined, by_shard[0])
        return ListedTensor(shape, self._storages[key])

    def _layout(self, text: bytes, place: str) -> ListedLayout | None:
        if text not in self._layouts:
            spelled = None if text == b"null" else self._decode(text, _SpelledLayout, place)
            self._layouts[text] = None if spelled is None else _listed_layout(spelled)
        return self._layouts[text]

    def _storage(
        self, name: str, listed: ListedLayout | None, joined: bytes, first_shard: Raw
    ) -> Storage:
        place = f"$.storage_data[{name!r}]"
        by_shard = self._decode(b"[%b]" % joined, list[list[_Copy]], place)
        copies = [copy for stored in by_shard for copy in stored]
        holders = {copy.storage_rank for copy in by_shard[0]}
        for first in self._decode(first_shard, list[Raw], place)[:1]:
            holders.update(self._decode(first, _Holders, place).rank_group or ())
        file_names = [copy.file_name for copy in copies]
        return Storage(
            listed,
            [shard for shard, stored in enumerate(by_shard) for _ in stored],
            [copy.storage_rank for copy in copies],
            list(map(self._file_names.setdefault, file_names, file_names)),  # One string a file.
            frozenset(holders),
        )

    def _decode(self, text: Any, kind: type[Decoded], place: str) -> Decoded:
        try:
            return msgspec.json.decode(text, type=kind)
        except msgspec.ValidationError as error:
            message, _, within = str(error).partition(" - at `$")
            hint = "see schemas/checkpoint2-metadata.schema.json"
            faults = [(place + within.rstrip("`"), message)]
            raise SchemaError(faults, where=self.path, hint=hint) from None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise not_json(error, self.path) from None


def storage_keys(name: str, shards: int) -> Iterator[str]:
    """The keys of a tensor's shards. MindFormers keys each shard by a Python tuple's text.

    >>> list(storage_keys("w", 2))
    ["('w', (0,))", "('w', (1,))"]
    """
    return map(f"({name!r}, (".__add__, _key_endings(shards))


@lru_cache(maxsize=64)
def _key_endings(shards: int) -> list[str]:
    return [f"{shard},))" for shard in range(shards)]


def _listed_layout(spelled: _SpelledLayout) -> ListedLayout:
    layout, ranks = Layout.of(spelled.device_matrix, spelled.tensor_map), spelled.rank_list
    if not len(ranks) == len(set(ranks)) == layout.mesh.devices:
        raise LayoutError(f"rank_list is not {layout.mesh.devices} distinct ranks")
    aliases = spelled.alias_name if len(spelled.alias_name) == len(layout.mesh.sizes) else ()
    return ListedLayout(layout, aliases, ranks)
