"""Writing metadata.json. Its text is built once for each layout, and repeated for each tensor."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import orjson

from stratckpt.checkpoint.model import Tensor
from stratckpt.core.box import Shape
from stratckpt.core.layout import Layout
from stratckpt.core.limits import MAX_METADATA_BYTES
from stratckpt.errors import StratckptError
from stratckpt.planning.documents import Streamed
from stratckpt.text import byte_size


@dataclass(frozen=True)
class Listing:
    """How a tensor is listed and stored. Many tensors have equal ones."""

    layout: Layout
    """With any optimizer shards as mesh axes."""
    aliases: tuple[str, ...] | None
    """None for a tensor that is listed without a layout."""
    stages: tuple[range, ...]
    """The ranks of each stage that holds it."""
    kind: str
    """Of its files: "model" or "opt"."""

    def holders(self, shard: int) -> list[int]:
        return [ranks[local] for ranks in self.stages for local in self.layout.holders[shard]]


class Listed(NamedTuple):
    tensor: Tensor
    listing: Listing


def encode_metadata(
    tensors: Sequence[Listed],
    file_names: Mapping[tuple[str, int], str],
    *,
    deduplicate: bool,
    is_pynative: bool,
) -> Streamed:
    """metadata.json, to be made a tensor at a time. `file_names` are by kind and rank."""

    @cache
    def entry(listing: Listing, dtype: str, shape: Shape) -> bytes:
        return orjson.dumps(_entry(listing, dtype if is_pynative else dtype.lower(), shape))

    @cache
    def shards(listing: Listing) -> list[bytes]:
        """Each shard's item of `storage_data`, from after the tensor's name in its key."""
        items = []
        for shard in range(listing.layout.shards):
            holders = listing.holders(shard)
            savers, group = holders[:1] if deduplicate else holders, orjson.dumps(holders)
            _require_readable(len(savers) * len(group) * listing.layout.shards)
            copies = b",".join(
                b'{"file_name":%b,"storage_rank":%d,"rank_group":%b}'
                % (orjson.dumps(file_names[listing.kind, rank]), rank, group)
                for rank in savers
            )
            items.append(b'%d,))":[%b]' % (shard, copies))
        return items

    def described(tensor: Tensor, listing: Listing) -> tuple[bytes, ...]:
        return orjson.dumps(tensor.name), b":", entry(listing, tensor.dtype.name, tensor.shape)

    def pieces() -> Iterator[bytes]:
        yield _OPENING
        for number, listed in enumerate(tensors):
            yield from (b"," if number else b"", *described(*listed))
        yield _MIDDLE
        for number, (tensor, listing) in enumerate(tensors):
            key = _key(tensor)
            yield from (b"," if number else b"", key, (b"," + key).join(shards(listing)))
        yield _CLOSING

    shard_bytes = cache(lambda listing: sum(map(len, shards(listing))))
    size = len(_OPENING + _MIDDLE + _CLOSING)
    for number, (tensor, listing) in enumerate(tensors):
        size += sum(map(len, described(tensor, listing))) + 2 * bool(number)
        size += shard_bytes(listing) + (len(_key(tensor)) + 1) * listing.layout.shards - 1
        _require_readable(size)
    return Streamed(size, pieces)


_OPENING, _MIDDLE, _CLOSING = b'{"state_dict_metadata":{', b'},"storage_data":{', b"}}"


def _key(tensor: Tensor) -> bytes:
    """How each of a tensor's keys in `storage_data` begins."""
    return orjson.dumps(f"({tensor.name!r}, (")[:-1]


def _entry(listing: Listing, dtype: str, shape: Shape) -> dict[str, object]:
    layout, ranks = listing.layout, listing.stages[0]
    replica_ids = [0] * len(ranks)
    for holders in layout.holders:
        for position, holder in enumerate(holders):
            replica_ids[holder] = position
    described = {  # MindFormers reads these five by position.
        "device_matrix": layout.mesh.sizes,
        "tensor_map": layout.spelled_map,
        "interleaved_parallel": False,
        "alias_name": listing.aliases,
        "rank_list": list(ranks),
    }
    local_shape = layout.box(shape, 0).shape
    return {
        "properties": {
            "dtype": dtype,
            "replica_id": replica_ids if listing.aliases else 0,
            "allow_shape_mismatch": False,
            "allow_to_save": True,
        },
        "global_shape": shape,
        "axis_fragmentations": layout.cuts,
        "layout": described if listing.aliases else None,
        "chunk": [
            {"global_offset": [shard], "local_shape": local_shape}
            for shard in dict.fromkeys(layout.shard_of_rank)
        ],
    }


def _require_readable(size: int) -> None:
    if size > MAX_METADATA_BYTES:
        raise StratckptError(
            f"metadata.json would be past the limit of {byte_size(MAX_METADATA_BYTES)}, as each "
            "copy of a shard lists all the other copies",
            hint="--remove-redundancy stores one copy. Or write fewer ranks: MindFormers reshards "
            "this format as it loads it",
        )
