"""MindFormers' Checkpoint 2.0: model and optimizer files per rank, described by metadata.json."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import orjson

import stratckpt.forms.checkpoint2.reading as spelling
from stratckpt.checkpoint.counters import read_counter, whole_number
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core import names
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import LayoutError
from stratckpt.errors import StratckptError
from stratckpt.forms.saves import WEIGHTS_FOLDER
from stratckpt.planning.plan import Contents, Entry, OutputFile, Plan, Task, contents_for
from stratckpt.planning.targeting import Assignment

_NEEDED_TO_RESUME = ("epoch_num", "step_num", "global_step", "global_batch_size")
_MODEL, _OPTIMIZER = "model", "opt"


def plan_checkpoint2(source: Checkpoint, assignment: Assignment, *, deduplicate: bool) -> Plan:
    common = _common(source)
    iteration = common["global_step"] or common["step_num"]
    folder = f"{WEIGHTS_FOLDER}/{spelling.iteration_name(iteration)}"
    listed = _listed_entries(assignment)
    contents = _contents(source, assignment, listed, deduplicate)

    file_names: dict[tuple[str, int], str] = {}
    for kind in (_MODEL, _OPTIMIZER):
        writers = [rank for rank, by_kind in contents.items() if kind in by_kind]
        for index, rank in enumerate(writers):
            file_names[kind, rank] = (
                f"{source.prefix}-{kind}-{index:07d}-{len(writers):07d}.safetensors"
            )
    tasks = []
    for rank, by_kind in contents.items():
        stage, local_rank = divmod(rank, assignment.strategy.stage_devices)
        files = (
            OutputFile(f"{folder}/{file_names[kind, rank]}", held, local_rank)
            for kind, held in by_kind.items()
        )
        tasks.append(Task(rank, tuple(files), stage=stage))

    described, storage = {}, {}
    for stage, entries in listed.items():
        ranks = assignment.strategy.ranks(stage)
        for tensor, layout in entries:
            described[tensor.name] = _describe(Entry(tensor, layout), ranks)
            kind = _kind(tensor.name, source)
            for shard, holders in enumerate(layout.holders):
                group = [ranks[holder] for holder in holders]
                storage[spelling.storage_key(tensor.name, shard)] = [
                    {"file_name": file_names[kind, rank], "storage_rank": rank, "rank_group": group}
                    for rank in (group[:1] if deduplicate else group)
                ]
    metadata = {"state_dict_metadata": described, "storage_data": storage}
    opening = {
        f"{folder}/{spelling.METADATA}": orjson.dumps(metadata),
        f"{folder}/{spelling.COMMON}": orjson.dumps(common, option=orjson.OPT_INDENT_2),
    }
    return Plan(tasks, opening, {f"{WEIGHTS_FOLDER}/{spelling.LATEST}": str(iteration).encode()})


def _common(source: Checkpoint) -> dict[str, Any]:
    counters = {name: whole_number(source, name) for name in _NEEDED_TO_RESUME}
    if absent := [name for name, value in counters.items() if value is None]:
        options = (
            "--global-batch-size N" if name == "global_batch_size" else f"--counter {name}=N"
            for name in absent
        )
        raise StratckptError(
            f"a resume from Checkpoint 2.0 needs {', '.join(absent)}, which the source lacks",
            where=source.path,
            hint=f"give the saved job's values: {' '.join(options)}",
        )
    return {**counters, "loss_scale": read_counter(source, "loss_scale"), **source.extras}


def _listed_entries(assignment: Assignment) -> dict[int, list[Entry]]:
    """By stage. The format has one layout per name, so the first stage keeps a shared tensor."""
    seen: set[str] = set()
    listed = {}
    for stage, entries in assignment.entries.items():
        listed[stage] = [e for e in entries if not e.tensor.is_scalar and e.tensor.name not in seen]
        seen.update(entry.tensor.name for entry in entries)
    return listed


def _kind(name: str, source: Checkpoint) -> str:
    return _OPTIMIZER if names.is_optimizer_state(name, source.names) else _MODEL


def _contents(
    source: Checkpoint,
    assignment: Assignment,
    listed: Mapping[int, list[Entry]],
    deduplicate: bool,
) -> dict[int, dict[str, Contents]]:
    """By rank and kind of file, for the ranks that write any."""
    result = {}
    for stage, entries in listed.items():
        scalars = [entry for entry in assignment.entries[stage] if entry.tensor.is_scalar]
        layouts = {entry.layout for entry in entries}
        shared: dict[frozenset[Layout], dict[str, Contents]] = {}
        for local, rank in enumerate(assignment.strategy.ranks(stage)):
            saved = frozenset(
                layout
                for layout in layouts
                if not deduplicate or layout.holders[layout.shard_of_rank[local]][0] == local
            )
            if saved not in shared:
                shared[saved] = _by_kind(source, [e for e in entries if e.layout in saved], scalars)
            if shared[saved]:
                result[rank] = shared[saved]
    return result


def _by_kind(source: Checkpoint, entries: list[Entry], scalars: list[Entry]) -> dict[str, Contents]:
    kinds: dict[str, list[Entry]] = {}
    for entry in entries:
        kinds.setdefault(_kind(entry.tensor.name, source), []).append(entry)
    if kinds:  # Scalars go unlisted, where MindFormers puts them.
        kinds[_OPTIMIZER if _OPTIMIZER in kinds else _MODEL] += scalars
    return {kind: contents_for(source, "safetensors", held) for kind, held in sorted(kinds.items())}


def _describe(entry: Entry, ranks: Sequence[int]) -> dict[str, object]:
    tensor, layout = entry
    try:
        if len(set(layout.row_blocks)) > 1:
            raise LayoutError("its slices are not all of one size")
        nested = layout.with_optimizer_shards_nested()
    except LayoutError as error:
        raise StratckptError(
            f"{tensor.name}: Checkpoint 2.0 cannot describe its layout, as {error.message}",
            hint="pick another target; MindFormers reshards this format as it loads it",
        ) from None
    replica_ids = [0] * len(ranks)
    for holders in layout.holders:
        for position, holder in enumerate(holders):
            replica_ids[holder] = position
    return {
        "properties": {
            "dtype": tensor.dtype.name.lower(),
            "replica_id": replica_ids,
            "allow_shape_mismatch": False,
            "allow_to_save": True,
        },
        "global_shape": tensor.shape,
        "axis_fragmentations": layout.cuts,
        "layout": {  # MindFormers reads these five by position.
            "device_matrix": nested.mesh.sizes,
            "tensor_map": nested.spelled_map,
            "interleaved_parallel": False,
            "alias_name": _aliases(nested, layout),
            "rank_list": list(ranks),
        },
        "chunk": [
            {"global_offset": [shard], "local_shape": layout.box(tensor.shape, 0).shape}
            for shard in dict.fromkeys(layout.shard_of_rank)
        ],
    }


def _aliases(nested: Layout, layout: Layout) -> list[str]:
    first = nested.tensor_map[0] if nested.ndim else ()
    optimizer_axes = {
        axis
        for place, axis in enumerate(first)
        if prod(map(nested.mesh.size, first[:place])) >= layout.mesh_cuts[0]
    }
    return [
        f"{spelling.OPTIMIZER_ALIAS if axis in optimizer_axes else spelling.MODEL_ALIAS}{axis}"
        for axis in nested.mesh.axes
    ]
