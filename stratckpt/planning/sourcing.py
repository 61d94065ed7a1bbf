"""Which source files a target rank reads."""

from collections.abc import Iterable, Sequence
from math import lcm
from typing import NamedTuple, TypeVar

from stratckpt.checkpoint.coverage import absent_holders, missing_shards
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core.fused import origins
from stratckpt.core.layout import Layout
from stratckpt.errors import StratckptError
from stratckpt.planning.plan import Entry, Task
from stratckpt.strategy.model import Families, Strategy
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
    """The work grows with the shards that overlap, and never with all pairs of ranks."""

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
            required = set().union(*(demand.required for demand in demands))
            choices = (replicas for demand in demands for replicas in demand.choices)
            self._files[task] = frozenset(_one_of_each(choices, required))
        return self._files[task]

    def _demand(self, entry: Entry, shard: int) -> _Demand:
        tensor, layout, regrouping = entry
        # With equal cuts, which shards overlap depends on their number and not on the shape.
        uneven = regrouping or layout.row_blocks or not tensor.nbytes
        uneven = uneven or any(placement.layout.row_blocks for placement in tensor.placements)
        key = tensor.placements, layout, shard, (tensor.shape, regrouping) if uneven else None
        if key not in self._demands:
            self._demands[key] = self._work_out(entry, shard)
        return self._demands[key]

    def _work_out(self, entry: Entry, shard: int) -> _Demand:
        tensor, layout, regrouping = entry
        box = layout.grid(tensor.shape).box(shard)
        boxes = [part.shifted(rows) for part, rows in origins(box, regrouping)]
        absent: list[int] = []
        for placement in tensor.placements:
            grid = placement.layout.grid(tensor.shape)
            shards = dict.fromkeys(s for box in boxes for s in grid.overlapping(box))
            if all(placement.copies[s] for s in shards):
                stored = [placement.files_by_shard[s] for s in shards]
                required = frozenset(files[0] for files in stored if len(files) == 1)
                return _Demand(required, tuple(files for files in stored if len(files) > 1))
            absent = absent or absent_holders(placement, shards)
        if absent:
            raise missing_shards(self._source, [tensor.name], set(absent)).error()
        return _Demand(frozenset(), ())


def source_ranks(source: Strategy, target: Strategy, rank: int) -> list[int]:
    """The same question for two strategies alone, of a run that has all its replicas."""
    stage, local_rank = target.stage_of(rank), rank % target.stage_devices
    wanted = Families(target, source.parameters.keys() | target.parameters.keys())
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
    """As few as is easy: a replica comes from where something is read anyway, if it can."""
    for replicas in sorted(choices, key=len):
        if chosen.isdisjoint(replicas):
            chosen.add(replicas[0])
    return chosen
