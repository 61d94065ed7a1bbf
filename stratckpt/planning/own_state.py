"""State that differs between replicas by nature, such as random state and BatchNorm's statistics.

Where the ranks keep their places, each keeps its own. Where they do not, every rank gets the lowest
rank's, as it does when MindFormers reshards a checkpoint while loading it.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.core import names
from stratckpt.core.layout import Layout
from stratckpt.planning.plan import Contents, Entry, OutputFile, Plan, Task
from stratckpt.weights.index import WeightFile


def with_own_state(plan: Plan, source: Checkpoint) -> Plan:
    """Let each rank keep its own state, if the ranks stay. `source` is as it was opened."""
    held = {file.contents for task in plan.tasks for file in task.files}
    is_per_rank = cache(names.is_per_rank)
    state = {
        contents: [
            (entry, saved)
            for entry in contents.entries
            if (saved := _saved(entry, source))
            and is_per_rank(saved.name)
            and _is_stored_as(saved, entry)
        ]
        for contents in held
    }
    if not (source.strings or any(state.values())) or not _ranks_stay(plan, held, source):
        return plan
    file_of = {rank: file for file, rank in source.files.items() if file.index.strings}

    @cache
    def with_strings(contents: Contents, strings: tuple[tuple[str, str], ...]) -> Contents:
        own = {name: dict(strings).get(name, text) for name, text in contents.strings.items()}
        return contents if own == contents.strings else replace(contents, strings=own)

    def own_file(file: OutputFile, rank: int) -> OutputFile:
        sources = (
            (entry, _own_copy(saved, rank, file.local_rank, entry.layout))
            for entry, saved in state[file.contents]
        )
        strings = file_of[rank].index.strings if rank in file_of else {}
        contents = with_strings(file.contents, tuple(strings.items()))
        return file._replace(contents=contents, own_state=tuple(sources))

    def own_task(task: Task) -> Task:
        return replace(task, files=tuple(own_file(file, task.rank) for file in task.files))

    return replace(plan, tasks=list(map(own_task, plan.tasks)))


def _saved(entry: Entry, source: Checkpoint) -> Tensor | None:
    """The one tensor of the source that an entry is made from, with all its copies."""
    stored = entry.tensor.stored
    saved = source.tensors.get(stored[0].name) if len(stored) == 1 else None
    return saved if saved and saved.placements and saved.content is None else None


def _is_stored_as(saved: Tensor, entry: Entry) -> bool:
    """Whether the entry's shards are the saved ones, and some file has each."""
    tensor, layout = entry
    if tensor.content is not None or (tensor.dtype, tensor.shape) != (saved.dtype, saved.shape):
        return False
    cuts = layout.cuts, layout.row_blocks
    return all(
        placement.is_complete and (placement.layout.cuts, placement.layout.row_blocks) == cuts
        for placement in saved.placements
    )


def _ranks_stay(plan: Plan, held: Iterable[Contents], source: Checkpoint) -> bool:
    """Whether there are as many ranks as before, each with the same slice of each parameter."""
    stages, pairs = len({task.stage for task in plan.tasks}), set()
    for entry in (entry for contents in held for entry in contents.entries):
        if entry.layout.mesh.devices * stages != source.devices:
            return False
        saved = _saved(entry, source)
        if saved and saved.has_layout and saved.name not in source.owners:
            pairs.add((saved.placements[0].layout, entry.layout))
    return all(_slices(before) & _slices(after) for before, after in pairs)


def _slices(layout: Layout) -> set[object]:
    """Which rank holds which slice, with and without the optimizer's cut, which may change."""
    return {(one.cuts, one.shard_of_rank) for one in (layout, layout.without_optimizer_shards())}


def _own_copy(saved: Tensor, rank: int, local_rank: int, layout: Layout) -> WeightFile:
    """The file with a rank's copy, or else the lowest rank's.

    A layer that has moved to another stage has its state from the same place in its old stage.
    """
    placement = next((p for p in saved.placements if rank in p.ranks), saved.placements[0])
    place = placement.ranks.index(rank) if rank in placement.ranks else local_rank
    shard = layout.shard_of_rank[local_rank]
    is_held = place < len(placement.ranks) and placement.layout.shard_of_rank[place] == shard
    return (is_held and placement.files[place]) or placement.copies[shard][0].file
