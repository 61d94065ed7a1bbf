"""The adapters in a MindFormers save, and merging any adapter into such a save.

Under Hugging Face's names, each part of a fused weight gets the whole of A and its own rows of B,
taken apart as the weight is.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import product

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.core.box import Box
from stratckpt.errors import StratckptError
from stratckpt.models import NAMING_OPTIONS, Model, Parameter, Trainer
from stratckpt.models.adapters import SIDES, Factor, Naming
from stratckpt.models.huggingface import segments_of, shared_parameters, tensors_of
from stratckpt.origin.rows import RowOrders
from stratckpt.text import dims
from stratckpt.views import building
from stratckpt.views.lora.updates import Update, Updates, require_fit
from stratckpt.views.segments import assembled, default_groups, taken_apart

TIED = "tie_word_embeddings"


def own_updates(save: Checkpoint, alpha: float) -> dict[str, Update]:
    """A save's adapters as updates, under the names of the weights that they adapt."""
    factors = (Factor.named(name) for name in save.tensors if name not in save.owners)
    updates = {}
    for base, naming in {factor.base: factor.naming for factor in factors if factor}.items():
        names = [Factor(base, side, naming).name for side in SIDES]
        if absent := [name for name in names if name not in save.tensors]:
            raise StratckptError(f"the adapter of {base} lacks {absent[0]}", where=save.path)
        a, b = (save.tensors[name] for name in names)
        update = Update.checked(*((a, b) if len(a.shape) == 3 else (b, a)), alpha, save.path)
        updates[base] = update._replace(scale=alpha / update.rank)
    return updates


def vocabulary_ends(model: Model | None) -> tuple[str | None, str | None]:
    """The names of a model's embedding and its head, whether or not it has the head."""
    if not model:
        return None, None
    names = {name: weight.name for weight in model.family.ends for name in weight.rows}
    return names.get(model.family.hub.embedding), names.get(model.family.hub.head)


def spelt_as(model: Model, names: Collection[str], trainer: Trainer) -> Model:
    """`model`, untied, with the options under which `trainer` gives it the most of `names`."""
    untied = replace(model, trainer=trainer, lora=None).with_keys({TIED: False})
    choices = product((False, True), repeat=len(NAMING_OPTIONS))
    models = (untied.with_keys(dict(zip(NAMING_OPTIONS, one, strict=True))) for one in choices)
    return min(models, key=lambda one: len({*names} - one.require_parameters().keys()))


def under_hub_names(updates: Updates, naming: Naming, model: Model, rows: RowOrders) -> Updates:
    """`updates` under Hugging Face's names. `rows` are those of the save that they are from."""
    model = spelt_as(model, updates.shapes, "pynative" if naming is Naming.PYNATIVE else "graph")
    parameters = model.require_parameters()
    require_fit(
        {name: one.shape for name, one in parameters.items()}, updates.shapes, updates.where
    )
    added: dict[str, Update] = {}
    for name, update in updates.added.items():
        parameter = parameters[name]
        if parameter.weight.is_routed:
            added |= _by_expert(update, parameter, model)
        else:
            parts = _parts(update.left, parameter, model, rows, Factor(name, "b", naming).name)
            added |= {part.name: update._replace(left=part) for part in parts}
    replaced = {
        part.name: part
        for name, tensor in updates.replaced.items()
        if not parameters[name].weight.is_counter
        for part in _parts(tensor, parameters[name], model, rows, name)
    }
    return Updates(updates.where, added, replaced)


def merged_by_parts(
    run: Mapping[str, Tensor], updates: Updates, model: Model, rows: RowOrders
) -> dict[str, Tensor]:
    """For updates under Hugging Face's names: take weights apart, merge, and join them again."""
    hub, model = model.family.hub, spelt_as(model, run, model.trainer)
    changed = {*updates.shapes, hub.embedding, hub.head}
    touched = [p for p in shared_parameters(model) if changed & dict(tensors_of(p, model)).keys()]
    held = [parameter for parameter in touched if parameter.name in run]
    for parameter in held:
        if (shape := run[parameter.name].shape) != parameter.shape:
            message = f"{parameter.name} is {dims(shape)}; its model gives {dims(parameter.shape)}"
            raise StratckptError(message, hint="check --config or --model")
    parts = {t.name: t for p in held for t in _parts(run[p.name], p, model, rows, p.name)}
    merged = updates.merged_into(parts, hub.embedding, hub.head)
    result = dict(run)
    for parameter in touched:
        names = [name for name, _ in tensors_of(parameter, model)]
        if all(merged.get(name) is parts.get(name) for name in names):
            continue
        if parameter.weight.groups:
            groups = _groups(parameter, model, rows, parameter.name)
            segments = [merged[name] for name in names]
            result[parameter.name] = building.joined(parameter.name, segments, groups=groups)
        else:
            result[parameter.name] = assembled(parameter, model, merged)
    return result


def _groups(parameter: Parameter, model: Model, rows: RowOrders, name: str) -> int:
    default = default_groups(parameter, model)
    return rows.groups(name, default) if parameter.weight.groups else default


def _parts(
    tensor: Tensor, parameter: Parameter, model: Model, rows: RowOrders, name: str
) -> Iterator[Tensor]:
    """A tensor's Hugging Face parts. `name` is the one that `rows` knows the tensor by."""
    return taken_apart(tensor, parameter, model, _groups(parameter, model, rows, name))


def _by_expert(update: Update, parameter: Parameter, model: Model) -> dict[str, Update]:
    """An update for each expert.

    Hugging Face's are not transposed, so the factors change places.
    """
    lefts = list(taken_apart(update.right, parameter, model, 1))
    count = len(segments_of(parameter, model))
    whole, found = Box.whole(update.left.shape), {}
    for expert in range(model.sizes.experts):
        own = building.sliced(update.left, whole.with_rows(expert, expert + 1))
        right = building.permuted(own, (2, 1))
        for left in lefts[expert * count : (expert + 1) * count]:
            found[left.name] = Update(left, right, update.scale)
    return found
