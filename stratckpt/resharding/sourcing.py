"""Which source files a target rank reads."""

from collections.abc import Iterable
from typing import NamedTuple

from stratckpt.core.fused import origins
from stratckpt.resharding.plan import Entry, Task
from stratckpt.runs.checkpoint import Checkpoint
from stratckpt.runs.coverage import absent_holders, missing_shards
from stratckpt.weights.index import WeightFile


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
        """As few as is easy: a replica comes from a file that is read anyway, if there is one."""
        if task not in self._files:
            demands = {
                id(demand): demand
                for file in task.files
                for entry in file.contents.routes
                for demand in [self._demand(entry, entry.layout.shard_of_rank[file.local_rank])]
            }.values()
            chosen = set().union(*(demand.required for demand in demands))
            for replicas in sorted((r for demand in demands for r in demand.choices), key=len):
                if chosen.isdisjoint(replicas):
                    chosen.add(replicas[0])
            self._files[task] = frozenset(chosen)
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
