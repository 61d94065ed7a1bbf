"""Which source files a target rank reads.

Say that the source is dp 2, mp 2, so ranks 0 and 2 hold the top half of each weight, and ranks 1
and 3 the bottom half. The optimizer has cut `w` again, into quarters on ranks 0, 2, 1 and 3. A
target rank that wants the third quarter of `w`, the bottom of `v` and all of `norm` has:

    w     only in rank 1's file       so rank 1 is required
    v     in rank 1's or rank 3's     rank 1 is being read already
    norm  in any rank's               rank 1 again

So it reads one file. Shards with the fewest copies choose first.
"""

from collections.abc import Iterable, Sequence
from math import lcm
from typing import NamedTuple, TypeVar

from stratckpt.checkpoint.checks.coverage import absent_holders, missing_shards
from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.core.box import Box
from stratckpt.core.layout import Layout
from stratckpt.errors import StratckptError
from stratckpt.planning.plan import Entry, Task
from stratckpt.strategy.model import LayoutLookup, Strategy
from stratckpt.strategy.spec import LayoutSpec, aligned, saved_layout
from stratckpt.weights.index import WeightFile

Item = TypeVar("Item")


class _Demand(NamedTuple):
    """What one target shard is made from."""

    required: frozenset[WeightFile]
    """Files with the only copy of a source shard."""
    choices: tuple[tuple[WeightFile, ...], ...]
    """For each other source shard, the files of its replicas."""


class Sourcing:
    """Finds the source files that each task reads.

    The work grows with the shards that overlap, and never with all pairs of ranks.
    """

    def __init__(self, source: Checkpoint) -> None:
        self._source = source
        self._demands: dict[object, _Demand] = {}
        self._files: dict[Task, frozenset[WeightFile]] = {}

    def files_for(self, tasks: Iterable[Task]) -> set[WeightFile]:
        return {file for task in tasks for file in self._files_of(task)}

    def _files_of(self, task: Task) -> frozenset[WeightFile]:
        if task not in self._files:
            demands = {
                id(demand): demand
                for file in task.files
                for entry in file.contents.routes
                for demand in [self._demand(entry, entry.layout.shard_of_rank[file.local_rank])]
            }.values()
            own = {source for file in task.files for _, source in file.own_state}
            required = own.union(*(demand.required for demand in demands))
            choices = (replicas for demand in demands for replicas in demand.choices)
            self._files[task] = frozenset(_one_of_each(choices, required))
        return self._files[task]

    def _demand(self, entry: Entry, shard: int) -> _Demand:
        key = entry, shard
        if key not in self._demands:
            tensor, layout = entry
            origins = tensor.origins(layout.grid(tensor.shape).box(shard))
            found = (files for stored, box in origins for files in self._copies(stored, box))
            copies = {id(files): files for files in found}.values()
            required = frozenset(files[0] for files in copies if len(files) == 1)
            choices = (files for files in copies if len(files) > 1)
            self._demands[key] = _Demand(required, tuple(choices))
        return self._demands[key]

    def _copies(self, tensor: Tensor, box: Box) -> list[tuple[WeightFile, ...]]:
        """For each stored shard that meets `box`, the files that have it."""
        absent: list[int] = []
        for placement in tensor.placements:
            shards = placement.layout.grid(tensor.shape).overlapping(box)
            if all(placement.copies[shard] for shard in shards):
                return [placement.files_by_shard[shard] for shard in shards]
            absent = absent or absent_holders(placement, shards)
        if absent:
            raise missing_shards(self._source, [tensor.name], set(absent)).error()
        return []


def source_ranks(source: Strategy, target: Strategy, rank: int) -> list[int]:
    """The source ranks that a target rank reads, for a run that has all its replicas."""
    stage, local_rank = target.stage_of(rank), rank % target.stage_devices
    wanted = LayoutLookup(target, source.parameters.keys() | target.parameters.keys())
    choices = set()
    for name, specs in source.parameters.items():
        (number, held), listed = next(iter(specs.items())), wanted.specs(name)
        if listed and stage not in listed:
            continue
        whole = LayoutSpec.of(Layout.replicated(held.ndim, target.stage_devices))
        if not (pair := aligned(held, listed.get(stage, whole))):
            raise StratckptError(f"{name} has another shape in {source.path}", where=target.path)
        old, new = (saved_layout(name, spec) for spec in pair)
        # With equal cuts, any shape that both divide has the same overlaps.
        shape = tuple(map(lcm, old.cuts, new.cuts))
        if blocks := old.row_blocks or new.row_blocks:
            shape = (sum(blocks), *shape[1:])
        for shard in old.grid(shape).overlapping(new.box(shape, local_rank)):
            choices.add(tuple(source.ranks(number)[holder] for holder in old.holders[shard]))
    return sorted(_one_of_each(sorted(choices), set())) or [0]


def _one_of_each(choices: Iterable[Sequence[Item]], chosen: set[Item]) -> set[Item]:
    """A small set that has one of each shard's replicas, chosen greedily."""
    for replicas in sorted(choices, key=len):
        if chosen.isdisjoint(replicas):
            chosen.add(replicas[0])
    return chosen
