"""Comparing each byte that is copied with a second replica, as it is read.

Where the two differ, the other replicas are read too. A copy is outvoted only where it looks
damaged, and not like another shard, since a wrong strategy makes copies differ as well.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING

from stratckpt.checkpoint.arrays import as_array, bytes_of
from stratckpt.checkpoint.checks.copies import differing, differing_between_stages
from stratckpt.checkpoint.model import Copy, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.core import names
from stratckpt.core.box import Box
from stratckpt.findings import Problem
from stratckpt.weights.index import WeightFile

if TYPE_CHECKING:
    from stratckpt.weights.numbers import Array

Replica = Sequence[tuple[Box, Copy]]
"""Shards that cover a box, each with one of its copies. Another stage may cut it otherwise."""


class ReplicaCheck:
    """Compares shards with their replicas. The threads of one pass over the source share it."""

    def __init__(self, vouched: Container[WeightFile]) -> None:
        """`vouched` are the files whose checksums will be verified. They need no comparing."""
        self._vouched = vouched
        self.outvoted: dict[WeightFile, str] = {}
        """Damaged files that were passed over, each with a tensor that is damaged there."""

    def witness(self, tensor: Tensor, part: Box, copy: Copy) -> Replica:
        """What a part of a shard's copy is compared with. Empty if there is nothing, or no need."""
        return () if copy.file in self._vouched else next(_others(tensor, part, copy), ())

    def check(
        self, reader: Reader, tensor: Tensor, part: Box, copy: Copy, held: "memoryview | Array"
    ) -> None:
        """Leave the right bytes in `held`, which was read from `copy`, or raise."""
        witness = self.witness(tensor, part, copy)
        if not witness or _is_equal(held, reader.read_copies(tensor, part, witness)):
            return
        if names.is_per_rank(tensor.name):
            return
        replicas = [[(_shard_of(tensor, copy), copy)], *_others(tensor, part, copy)]
        if not (settled := _settle(reader, tensor, part, replicas)):
            raise _problem(tensor, copy, witness[0][1]).error()
        values, outvoted = settled
        if isinstance(held, memoryview):
            held[:] = bytes_of(values)
        else:
            held[...] = values
        for _, odd in (piece for replica in outvoted for piece in replica):
            self.outvoted.setdefault(odd.file, tensor.name)


def _others(tensor: Tensor, part: Box, copy: Copy) -> Iterator[Replica]:
    """The replicas of a part in other files than `copy`'s: its own stage's, then other stages'."""
    placements = tensor.placements
    if len(placements) == 1 and placements[0].layout.shards == len(placements[0].ranks):
        return  # As where the optimizer is fully sharded.
    for placement in sorted(placements, key=lambda one: copy.rank not in one.ranks):
        grid = placement.layout.grid(tensor.shape)
        shards = grid.overlapping(part)
        boxes = list(map(grid.box, shards))
        for copies in zip(*(placement.copies[shard] for shard in shards), strict=False):
            if all(other.file is not copy.file for other in copies):
                yield list(zip(boxes, copies, strict=True))


def _shard_of(tensor: Tensor, copy: Copy) -> Box:
    placement = next(one for one in tensor.placements if copy.rank in one.ranks)
    return placement.layout.box(tensor.shape, placement.ranks.index(copy.rank))


def _is_equal(held: "memoryview | Array", other: bytearray) -> bool:
    if isinstance(held, memoryview):
        return other.startswith(held)
    if held.flags.c_contiguous:
        return other.startswith(bytes_of(held))
    return bool((held == as_array(memoryview(other), held.shape, held.itemsize)).all())


def _settle(
    reader: Reader, tensor: Tensor, part: Box, replicas: Sequence[Replica]
) -> "tuple[Array, list[Replica]] | None":
    """The values that most replicas hold, and the rest. None unless those all look damaged."""

    def read(replica: Replica) -> "Array":
        data = memoryview(reader.read_copies(tensor, part, replica))
        return as_array(data, part.shape, tensor.dtype.size)

    alike: dict[bytes, list[Replica]] = defaultdict(list)
    for replica in replicas:
        majority = alike[sha256(bytes_of(read(replica))).digest()]
        majority.append(replica)
        if 2 * len(majority) > len(replicas):
            break
    else:
        return None
    values = read(majority[0]).copy()
    minorities = [group for group in alike.values() if group is not majority]
    if not all(_looks_damaged(read(group[0]), values) for group in minorities):
        return None
    return values, [replica for group in minorities for replica in group]


def _looks_damaged(odd: "Array", usual: "Array") -> bool:
    """Whether `odd` is `usual` with blocks lost to zeros, or with a few values changed.

    Zeros and constants prove nothing by agreeing: they may be shards that are yet to be trained,
    or blocks that several files have lost.
    """
    differs = odd != usual
    if not usual[differs].any() or usual.min() == usual.max():
        return False
    is_set = usual != 0
    return not odd[differs].any() or 2 * int(differs.sum()) < int(is_set.sum())


def _problem(tensor: Tensor, copy: Copy, witness: Copy) -> Problem:
    if any(copy.rank in one.ranks and witness.rank in one.ranks for one in tensor.placements):
        return differing(tensor, copy, [witness])
    return differing_between_stages(tensor, copy, witness)
