"""Working out the parallelism of the job that saved a run or a strategy.

In order of trust: the job's YAML, the record of an output, the pynative trainer's axis names, a
known family's parameter names, and the cuts alone. The first two must agree with the layouts.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

from stratckpt.checkpoint.counters import SAMPLES
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.core.layout import Layout
from stratckpt.findings import Problem
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import OptimizerShards, Parallelism
from stratckpt.models import Model, Trainer
from stratckpt.origin.layers import Layers
from stratckpt.origin.optimizer import MASTER
from stratckpt.strategy.model import Strategy
from stratckpt.strategy.spec import ALL_REPLICAS

RECORD_TOPIC = "parallelism"
STACKED_EXPERTS = re.compile(
    r"(^|\.)(routed_)?experts\.(?![0-9])|\.mlp\.ffn\.|\.feed_forward\.ffn\."
)
"""The name of a weight that holds all routed experts of a layer."""


@dataclass(frozen=True)
class Evidence:
    parallelism: Parallelism
    model: Model | None = None
    job: Job | None = None
    is_stated: bool = False
    """Whether a YAML or a record gives it. If not, dp counts all replicas."""
    rivals: tuple[Parallelism, ...] = ()
    """Other readings that fit the layouts."""
    shown_cp: int = 1
    """What a known family's mesh shows of cp."""
    trainer_evidence: str = ""
    """What shows the trainer. Without any, it is taken to be the graph trainer."""

    @property
    def doubt(self) -> str:
        readings = (one.setting.degrees for one in (self.parallelism, *self.rivals))
        return f"its layouts fit {'; and also '.join(readings)}"


def evidence_of(outline: Outline, job: Job | None = None) -> Evidence:
    strategy, checkpoint = outline.strategy, outline.checkpoint
    known = checkpoint.names if checkpoint else strategy.parameters.keys()
    named = Model.from_names(known)
    layers = Layers.of(outline.parameters, named)
    shown = _shown(outline, named, layers)
    if job:
        devices = strategy.devices if job.trainer == "pynative" else None
        if not outline.has_layouts:  # Whole tensors do not show how many devices there were.
            devices = devices and job.fewest_devices
        elif job.stated.devices == strategy.devices:
            devices = strategy.devices
        stated = job.parallelism(devices, layers.count)
        for difference in _differences(stated, shown, outline):
            message = f"this is not the job that saved {strategy.path}: {difference}"
            hint = "--config takes the job as it was, and --to the job as it is to be"
            raise Problem(message, job.path, hint=hint).error()
        return Evidence(
            stated,
            job.model_among(known) or named,
            job,
            is_stated=True,
            trainer_evidence=str(job.path),
        )
    recorded = _recorded(checkpoint.recorded if checkpoint else {})
    if recorded and not outline.has_layouts:
        whole = whole_for(recorded.trainer, shown.parallelism)
        return replace(shown, parallelism=whole, trainer_evidence="its record")
    if recorded and not any(_differences(recorded, shown, outline)):
        return Evidence(recorded, named, is_stated=True, trainer_evidence="its record")
    return shown


def optimizer_shards_in(strategy: Strategy) -> OptimizerShards:
    """The optimizer shard size that a strategy shows.

    Each entry's size is capped at its parameter's replicas, so the setting is the largest.
    """
    specs = {spec for _, _, spec in strategy.entries() if spec.shard_size}
    sizes = {spec.shard_size for spec in specs if spec.layout.optimizer_shards > 1}
    return "off" if not sizes else "full" if ALL_REPLICAS in sizes else max(sizes)


def _shown(outline: Outline, model: Model | None, layers: Layers) -> Evidence:
    strategy, checkpoint = outline.strategy, outline.checkpoint
    chunks, folds_back = layers.chunks_in(strategy)
    staged = Parallelism(
        dp=strategy.stage_devices,
        pp=strategy.stage_count,
        interleave=max(len(chunks), 1),
        chunks=chunks,
        folds_back=folds_back,
    )
    if strategy.names_axes:
        return Evidence(_by_axis_names(strategy, staged), model, trainer_evidence="its meshes")
    if not outline.has_layouts and (sign := _sign_of_pynative(checkpoint, model)):
        return Evidence(whole_for("pynative", staged), model, trainer_evidence=sign)
    staged = replace(staged, opt_shard=optimizer_shards_in(strategy))
    layouts = {n: next(iter(strategy.parameters[n].values())).layout for n in outline.parameters}
    if model and (found := _by_roles(layouts, model, staged)):
        return found
    first, *rivals = _by_cuts(layouts, staged)
    return Evidence(first, model, rivals=tuple(rivals))


def _sign_of_pynative(checkpoint: Checkpoint | None, model: Model | None) -> str:
    """What shows that the pynative trainer saved whole tensors, if anything does."""
    if checkpoint and SAMPLES in checkpoint.extras:
        return f"its {SAMPLES}"
    if checkpoint and any(name.startswith(f"{MASTER}.") for name in checkpoint.owners):
        return "its float32 masters"
    return "its tensors' names" if model and model.trainer == "pynative" else ""


def whole_for(trainer: Trainer, shown: Parallelism) -> Parallelism:
    """The parallelism of whole tensors, with the trainer's own default for optimizer sharding."""
    return replace(shown, trainer=trainer, opt_shard="full" if trainer == "pynative" else "off")


def _by_axis_names(strategy: Strategy, staged: Parallelism) -> Parallelism:
    meshes = {(spec.axis_names, spec.dev_matrix) for _, _, spec in strategy.entries()}
    sizes = {name: size for axes, mesh in meshes for name, size in zip(axes, mesh, strict=False)}
    mp, ep = sizes.get("tp", 1), sizes.get("ep", 1)
    dp = max(staged.dp // mp, 1)
    fsdp = sizes.get("fsdp") or sizes.get("efsdp", 0) * ep // mp or dp
    dense = next((size for name, size in sizes.items() if name.startswith("fsdp_shard_")), None)
    shards: OptimizerShards = "full" if fsdp == dp else fsdp
    return replace(
        staged, dp=dp, mp=mp, ep=ep, opt_shard=shards, dense_shards=dense, trainer="pynative"
    )


def _by_roles(layouts: Mapping[str, Layout], model: Model, staged: Parallelism) -> Evidence | None:
    """The degrees that the weights' roles show.

    mp is read from weights cut on dim 1, which the optimizer never cuts.
    """
    roles = {
        (weight, x) for name, x in layouts.items() if (weight := model.weight(name)) and x.ndim
    }
    dense = {layout for weight, layout in roles if weight.mp_dim == 1 and layout.ndim == 2}
    mps = {layout.mesh_cuts[1] for layout in dense}
    eps = {layout.mesh_cuts[0] for weight, layout in roles if weight.is_routed}
    others = (x for name, x in layouts.items() if STACKED_EXPERTS.search(name) and x.ndim)
    eps = eps or {layout.mesh_cuts[0] for layout in others} or {1}
    if len(mps) != 1 or len(eps) != 1:
        return None
    [mp], [ep] = mps, eps
    replica_axes = dense.pop().squeezed().mesh.sizes[: -1 if mp > 1 else None]
    cp = replica_axes[1] if len(replica_axes) == 2 and not model.family.is_legacy else 1
    return Evidence(replace(staged, dp=staged.dp // mp, mp=mp, ep=ep), model, shown_cp=cp)


def _by_cuts(layouts: Mapping[str, Layout], staged: Parallelism) -> list[Parallelism]:
    """Every reading: an axis that cuts weights is mp's, and one that cuts experts is ep's."""
    kinds = Counter((bool(STACKED_EXPERTS.search(n)), layout) for n, layout in layouts.items())
    sizes: dict[bool, Counter[int]] = {False: Counter(), True: Counter()}
    for (is_experts, layout), count in kinds.items():
        squeezed = layout.squeezed()
        if axes := [axis for axes in squeezed.tensor_map for axis in axes]:
            # Of several axes, the model's is the fastest.
            sizes[is_experts][squeezed.mesh.size(min(axes))] += count
    experts = [layout for is_experts, layout in kinds if is_experts and layout.ndim]
    ep = max((layout.mesh_cuts[0] for layout in experts), default=1)
    within_experts = max((prod(layout.mesh_cuts[1:]) for layout in experts), default=1)
    mps = sorted(sizes[False], key=lambda size: (-sizes[False][size], size)) or [within_experts]
    readings = [(mp, ep) for mp in mps]
    if ep > 1 and within_experts == 1 and sizes[False].keys() <= {ep}:
        readings.append((ep, 1))  # It may as well be mp that cuts the experts.
    return [replace(staged, dp=max(staged.dp // mp, 1), mp=mp, ep=ep) for mp, ep in readings]


def _differences(stated: Parallelism, shown: Evidence, outline: Outline) -> Iterator[str]:
    found = shown.parallelism
    is_shown = bool(shown.trainer_evidence) or (outline.has_layouts and found.devices > 1)
    if stated.trainer != found.trainer and is_shown:
        yield f"it is for the {stated.trainer} trainer, not the {found.trainer} one"
    if not outline.has_layouts:
        return
    if (stated.stage_devices, stated.pp) != (found.stage_devices, found.pp):
        yield f"it has {stated.setting.degrees}, and the layouts have {found.setting.degrees}"
    is_unclear = outline.checkpoint is not None and outline.checkpoint.row_cuts_are_ambiguous
    has_experts = any(map(STACKED_EXPERTS.search, outline.parameters))
    fitting = (
        one.mp == stated.mp and (one.ep == stated.ep or not has_experts)
        for one in (found, *shown.rivals)
    )
    may_hide_experts = stated.ep > 1 and not has_experts and not shown.model
    if not (any(fitting) or is_unclear or may_hide_experts):
        yield f"it has {stated.setting.degrees}, and the layouts have {found.setting.degrees}"
    if stated.pp > 1 and found.chunks and stated.layer_stages != found.layer_stages:
        yield "it puts the layers on other stages"
    if stated.opt_shard == "off" != found.opt_shard and found.trainer == "graph":
        yield "it has no optimizer sharding, which the layouts have"


def _recorded(record: Mapping[str, object]) -> Parallelism | None:
    entry = record.get(RECORD_TOPIC)
    return Parallelism.from_json(entry) if isinstance(entry, dict) else None
