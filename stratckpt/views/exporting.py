"""A run, seen as a Hugging Face model."""

from collections.abc import Collection
from dataclasses import replace

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.errors import StratckptError
from stratckpt.models import NAMING_OPTIONS, Model
from stratckpt.models.huggingface import HEAD, as_transformers_builds, mtp_copies
from stratckpt.models.model import MTP_PREFIX
from stratckpt.origin.facts import Origin
from stratckpt.views.building import renamed
from stratckpt.views.edits import parameter_names
from stratckpt.views.hub import refuse_unmapped, require_shapes
from stratckpt.views.segments import default_groups, shapes_of, taken_apart


def exported(source: Checkpoint, model: Model, origin: Origin) -> tuple[Checkpoint, Model]:
    """`model` is config.json's. It is returned with the head and MTP layers that the run has."""
    names = parameter_names(source)
    if not (named := origin.named):
        raise StratckptError(
            "its parameters are not named as any known family's",
            where=source.path,
            hint="--rename can give them MindFormers' names",
        )
    model = _as_run(model, named, names)
    parameters = {n: p for n, p in model.require_parameters().items() if not p.weight.is_counter}
    others = (name for name in names if name not in parameters)
    unmapped = [n for n in others if not ((weight := model.weight(n)) and weight.is_counter)]
    shapes = {name: parameter.shape for name, parameter in parameters.items()}
    require_shapes(source.tensors, shapes, "the model's config", source.path)
    refuse_unmapped(unmapped, model.family.name, source.path)

    tensors: dict[str, Tensor] = {}
    for name, parameter in parameters.items():
        tensor, groups = source.tensors[name], default_groups(parameter, model)
        if parameter.weight.groups:
            groups = origin.rows.groups(name, groups)
        tensors |= {one.name: one for one in taken_apart(tensor, parameter, model, groups)}
    return _with_copies(source, tensors, model), model


def checked_as_is(source: Checkpoint, model: Model) -> tuple[Checkpoint, Model]:
    """For a source that has `hub.plain_tensors` already."""
    if HEAD in source.tensors:
        model = model.with_keys({"tie_word_embeddings": False})
    parameters = (p for p in model.require_parameters().values() if not p.weight.is_counter)
    expected = {name: shape for p in parameters for name, shape in shapes_of(p, model).items()}
    require_shapes(source.tensors, expected, "config.json", source.path)
    unmapped = source.tensors.keys() - expected.keys() - mtp_copies(model).keys()
    refuse_unmapped(unmapped, model.family.name, source.path)
    return _with_copies(source, {name: source.tensors[name] for name in expected}, model), model


def _as_run(model: Model, named: Model, names: Collection[str]) -> Model:
    """With the trainer and the options that the run's names show."""
    keys = {option: named.holds(option) for option in NAMING_OPTIONS}
    keys["qk_layernorm"] = any(".self_attention.k" in name for name in names)
    if not named.holds("tie_word_embeddings"):
        keys["tie_word_embeddings"] = False
    keys |= as_transformers_builds(model)
    mtp = {name.split(".")[2] for name in names if name.startswith(f"{MTP_PREFIX}.")}
    model = model.with_keys({**keys, "num_nextn_predict_layers": len(mtp)})
    return replace(model, trainer=named.trainer)


def _with_copies(source: Checkpoint, tensors: dict[str, Tensor], model: Model) -> Checkpoint:
    copies = {name: renamed(tensors[of], name) for name, of in mtp_copies(model).items()}
    return replace(source, tensors=tensors | copies, strategy=None)
