"""A run, seen under the names and shapes of a job that spells the same model otherwise.

That is the other trainer, or the same one with another `mla_qkv_concat` or `qkv_concat`.
"""

from collections.abc import Mapping
from dataclasses import replace

from stratckpt.checkpoint.checks.coverage import require_seen
from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.errors import StratckptError
from stratckpt.models import NAMING_OPTIONS, Model, Parameter
from stratckpt.models.huggingface import segments_of
from stratckpt.origin.facts import Origin
from stratckpt.origin.optimizer import MASTER
from stratckpt.origin.rows import RowOrders
from stratckpt.text import some
from stratckpt.views.building import renamed
from stratckpt.views.hub import require_shapes
from stratckpt.views.segments import assembled, default_groups, restacked, taken_apart
from stratckpt.views.viewed import Viewed

_MASTER = f"{MASTER}."


def respelt_from(origin: Origin, wanted: Model) -> Model | None:
    """`wanted`, spelt as the source spells it. None if there is nothing to translate."""
    named = origin.named
    if named is None or named.family.layer_prefix != wanted.family.layer_prefix:
        return None
    shown = {option: named.keys[option] for option in NAMING_OPTIONS if option in named.given}
    model = replace(wanted.with_keys(shown), trainer=origin.trainer)
    is_same = all(model.holds(word) == wanted.holds(word) for word in ("pynative", *NAMING_OPTIONS))
    return None if is_same else model


def translated(viewed: Viewed, wanted: Model, dtype: str | None) -> Viewed:
    """The tensors under the names and shapes of `wanted`.

    Optimizer state moves with its parameter. Tensors of no known role stay as they are.
    """
    source, rows = viewed.checkpoint, viewed.origin.rows
    if not (saved := respelt_from(viewed.origin, wanted)):
        return viewed
    require_seen(source, list(source.unseen))
    old, new = saved.require_parameters(), wanted.require_parameters()
    shapes = {name: p.shape for name, p in old.items() if name in source.tensors}
    require_shapes(source.tensors, shapes, "the job", source.path)
    result: dict[str, Tensor] = {}
    by_prefix: dict[str, dict[str, Tensor]] = {}
    for name, tensor in source.tensors.items():
        owner = source.parameter_of(name)
        weight = saved.weight(owner)
        if weight and weight.is_counter and owner not in new:
            continue  # A router's counts are of one step, and start from zero in each.
        if owner in old and name.endswith(owner) and tensor.shape == old[owner].shape:
            by_prefix.setdefault(name.removesuffix(owner), {})[owner] = tensor
        else:
            result[name] = tensor
    _settle_masters(by_prefix, old, saved, wanted, dtype, source)
    for prefix, tensors in by_prefix.items():
        for name, tensor in _respelt(tensors, saved, wanted, rows).items():
            result[prefix + name] = renamed(tensor, prefix + name)
    before, after = ({n: t.shape for n, t in side.items()} for side in (source.tensors, result))
    run = replace(source, tensors=result, strategy=source.strategy if before == after else None)
    joined = RowOrders.default(result.keys() & new.keys() - source.tensors.keys(), wanted)
    rows = rows.renamed({name: name for name in result}).updated(joined)
    model = viewed.origin.model and viewed.origin.model.with_keys(
        {option: wanted.holds(option) for option in NAMING_OPTIONS}
    )
    return viewed.showing(run, rows=rows, model=model)


def _respelt(
    tensors: Mapping[str, Tensor], saved: Model, wanted: Model, rows: RowOrders
) -> dict[str, Tensor]:
    """`tensors` as `wanted` spells them.

    Two spellings of a parameter are matched by the Hugging Face tensors that they join.
    """
    old = saved.require_parameters()
    new = {tuple(segments_of(p, wanted)): p for p in wanted.require_parameters().values()}
    result: dict[str, Tensor] = {}
    segments: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        parameter = old[name]
        if parameter.weight.is_counter:
            result[name] = tensor
        elif same := new.get(tuple(segments_of(parameter, saved))):
            experts = wanted.sizes.experts if same.weight.is_routed else 0
            result[same.name] = restacked(tensor, experts, len(same.shape)) if experts else tensor
        else:
            groups = default_groups(parameter, saved)
            groups = rows.groups(name, groups)
            segments |= {one.name: one for one in taken_apart(tensor, parameter, saved, groups)}
    for names, parameter in new.items():
        if segments.keys() >= set(names):
            result[parameter.name] = assembled(parameter, wanted, segments)
            segments = {name: one for name, one in segments.items() if name not in names}
    if segments:
        raise StratckptError(f"the job has no parameter for {some(list(segments))}")
    return result


def _settle_masters(
    by_prefix: dict[str, dict[str, Tensor]],
    old: Mapping[str, Parameter],
    saved: Model,
    wanted: Model,
    dtype: str | None,
    source: Checkpoint,
) -> None:
    """Fit the master weights to the new trainer.

    Only the pynative trainer keeps a float32 master of each 16-bit weight.
    """
    weights = by_prefix.get("", {})
    if (saved.trainer, wanted.trainer) == ("pynative", "graph") and _MASTER in by_prefix:
        is_narrow = any(one.dtype != "float32" for one in wanted.require_parameters().values())
        if is_narrow and dtype != "float32":
            raise StratckptError(
                f"it has 16-bit weights with float32 masters ({_MASTER}*), and the graph trainer "
                "keeps only one of the two",
                where=source.path,
                hint="--dtype float32 takes the masters as the weights; "
                f"--exclude '{_MASTER}*' keeps the 16-bit ones",
            )
        weights |= by_prefix.pop(_MASTER)
    elif (saved.trainer, wanted.trainer) == ("graph", "pynative") and _MASTER not in by_prefix:
        as_wanted = replace(saved, trainer="pynative")
        is_narrow = next(iter(old.values())).dtype != "float32"
        trained = {name for prefix, state in by_prefix.items() if prefix for name in state}
        masters = {
            name: tensor
            for name, tensor in weights.items()
            if is_narrow and name in trained and not as_wanted.keeps_float32(old[name].weight)
        }
        if narrow := [name for name, tensor in masters.items() if tensor.dtype.code != "F32"]:
            raise StratckptError(
                f"the pynative trainer needs a float32 master of {some(narrow, 1)}",
                where=source.path,
                hint="--no-optimizer writes the weights alone",
            )
        by_prefix[_MASTER] = masters
