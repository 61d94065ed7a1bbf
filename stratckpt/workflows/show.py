"""`show`: a job's layouts as plain data."""

from collections.abc import Iterator
from functools import lru_cache
from math import isfinite

from stratckpt.checkpoint.counters import read_counter
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.core import names
from stratckpt.core.box import Shape
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import LayoutError
from stratckpt.errors import StratckptError
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.launching.described import Described
from stratckpt.origin.position import global_step
from stratckpt.results.summary import OperatorStrategy, Shard, StageSummary, Summary, TensorLayout
from stratckpt.storage.location import Location
from stratckpt.strategy.model import Stage
from stratckpt.strategy.spec import saved_layout


def summarise(source: Described, path: Location, glob: str | None, rank: int | None) -> Summary:
    source.note_doubt()
    outline, parallelism = source.outline, source.evidence.parallelism
    strategy, checkpoint = outline.strategy, outline.checkpoint
    own = None if rank is None else strategy.stage_of(rank)
    stages = [stage for number, stage in strategy.stages.items() if own in (None, number)]
    stored = [*checkpoint.tensors, *checkpoint.strings] if checkpoint else []
    without_layout = [name for name in stored if name not in strategy.parameters]
    if glob is not None:
        names.require_match(glob, [*strategy.parameters, *without_layout], "--param")
    asked = [name for name in without_layout if glob and names.matches(name, [glob])]
    kind, size = (checkpoint.kind, checkpoint.nbytes) if checkpoint else ("strategy", None)
    if source.is_yaml:
        kind = f"a job for the {parallelism.trainer} trainer"
        size = sum(outline.nbytes(*item) for item in outline.shapes.items()) or None
    if not outline.has_layouts:  # Its job may have had any degrees, but its tensors are whole.
        parallelism = Parallelism(dp=strategy.devices)
    return Summary(
        source=path.public,
        kind=kind,
        step=str(checkpoint.step) if checkpoint and checkpoint.step else None,
        devices=parallelism.devices if source.is_yaml else strategy.devices,
        setting=parallelism.setting,
        bytes=size,
        rank=rank,
        stages=tuple(_stage(outline, stage) for stage in stages),
        parameters=tuple(one for stage in stages for one in _layouts(outline, stage, glob, rank)),
        operators=tuple(
            OperatorStrategy(*operator)
            for stage in stages
            for operator in stage.operator_items()
            if glob is None or names.matches(operator.parameter, [glob])
        ),
        without_layout=tuple(without_layout),
        global_step=global_step(checkpoint) if checkpoint else None,
        values={name: _value(checkpoint, name) for name in asked} if checkpoint else {},
    )


def _value(checkpoint: Checkpoint, name: str) -> float | str | None:
    """A counter's or a string's value. JSON has no infinity or NaN, so those are text."""
    if name not in checkpoint.tensors:
        return checkpoint.strings[name]
    value = read_counter(checkpoint, name)
    return value if value is None or isfinite(value) else str(value)


def _stage(outline: Outline, stage: Stage) -> StageSummary:
    ranks = outline.strategy.ranks(stage.number)
    meshes = tuple(sorted({spec.dev_matrix or (1,) for spec in stage.parameters.values()}))
    counts = len(stage.parameters), len(stage.operators)
    size = outline.rank_bytes(stage) if stage.parameters else None
    return StageSummary(stage.number, ranks[0], ranks[-1], meshes, *counts, size)


def _layouts(
    outline: Outline, stage: Stage, glob: str | None, rank: int | None
) -> Iterator[TensorLayout]:
    tensors = outline.checkpoint.tensors if outline.checkpoint else {}
    first_rank = outline.strategy.ranks(stage.number)[0]
    for name in sorted(stage.parameters, key=names.natural_order):
        if glob is not None and not names.matches(name, [glob]):
            continue
        parameter = names.parameter_of(name, stage.parameters)
        if parameter and not outline.stores(name):
            continue
        spec = stage.parameters[name]
        layout = saved_layout(name, spec)
        try:
            is_asked_for = glob is not None or rank is not None
            shards = _shards(layout, spec.shape, first_rank, rank) if is_asked_for else ()
        except LayoutError as error:
            raise StratckptError(f"{name}: {error.message}", where=stage.path) from None
        yield TensorLayout(
            name=name,
            stage=stage.number,
            dev_matrix=layout.mesh.sizes or (1,),
            tensor_map=tuple(x if isinstance(x, int) else tuple(x) for x in layout.spelled_map),
            cuts=layout.mesh_cuts,
            optimizer_shards=layout.optimizer_shards,
            manual_split=layout.row_blocks,
            shape=spec.shape,
            dtype=tensors[name].dtype.name if name in tensors else None,
            state_of=parameter,
            shards=shards,
        )


@lru_cache(maxsize=256)
def _shards(
    layout: Layout, shape: Shape | None, first_rank: int, rank: int | None
) -> tuple[Shard, ...]:
    """All of a tensor's shards, or the one that `rank` holds."""
    # A tensor with one element per part has each shard's position for its box.
    positions = Layout(layout.mesh, layout.tensor_map, layout.optimizer_shards).grid(layout.cuts)
    numbers = range(layout.shards) if rank is None else [layout.shard_of_rank[rank - first_rank]]
    shards = []
    for number in numbers:
        box = None if shape is None else layout.grid(shape).box(number)
        ranks = tuple(first_rank + holder for holder in layout.holders[number])
        part = positions.box(number).start
        shards.append(Shard(part, box.start if box else None, box.stop if box else None, ranks))
    return tuple(shards)
