"""The names of a model's tensors in Hugging Face."""

import re
from collections.abc import Collection, Iterator

from stratckpt.core.box import Shape
from stratckpt.errors import StratckptError
from stratckpt.models.families import FAMILIES
from stratckpt.models.family import Hub
from stratckpt.models.model import (
    NAMING_OPTIONS,
    ROW_ORDER_OPTIONS,
    Model,
    Parameter,
    options_shown,
)

CONFIG = "config.json"
_BIASES = ("qkv_has_bias", "attn_proj_has_bias")
OPTIONS = (*NAMING_OPTIONS, *ROW_ORDER_OPTIONS, *_BIASES, "qk_layernorm")
"""The keys of a job that choose names and row orders."""
_IN_LAYER = re.compile(r"([a-z.]+)\.([0-9]{1,9})\.(.*)", re.DOTALL)


def has_huggingface_names(names: Collection[str]) -> bool:
    marks = {family.hub.layers: family.hub.marks for family in FAMILIES}
    in_layers = (found for found in map(_IN_LAYER.fullmatch, names) if found)
    return Hub.embedding in names or any(f[3].startswith(marks.get(f[1], ())) for f in in_layers)


def layer_of(name: str, model: Model) -> int | None:
    """The layer of a tensor. MTP layers count on from the others."""
    hub, found = model.family.hub, _IN_LAYER.fullmatch(name)
    if not found or found[1] not in (hub.layers, hub.mtp_layers):
        return None
    return int(found[2]) + (model.sizes.layers if found[1] == hub.mtp_layers else 0)


def segments_of(parameter: Parameter, model: Model, expert: int = 0) -> dict[str, Shape]:
    """The tensors that a parameter joins, with their shapes. For routed experts, one expert's."""
    weight, sizes, prefix = parameter.weight, model.sizes, _prefix(parameter.layer, model)
    columns = () if weight.columns is None else (sizes[weight.columns],)
    return {
        prefix + name.replace("*", str(expert)): (sizes[length], *columns)
        for name, length in weight.rows.items()
    }


def tensors_of(parameter: Parameter, model: Model) -> Iterator[tuple[str, Shape]]:
    """All the tensors that a parameter joins, with their shapes."""
    for expert in range(model.sizes.experts if parameter.weight.is_routed else 1):
        yield from segments_of(parameter, model, expert).items()


def shared_parameters(model: Model) -> list[Parameter]:
    """The parameters that Hugging Face has too."""
    parameters = model.require_parameters().values()
    return [p for p in parameters if not (p.weight.is_counter or p.weight.is_adapter)]


def quantized_names(model: Model) -> set[str]:
    """The tensors that the family's own FP8 releases quantize."""
    if not model.family.hub.has_fp8_blocks:
        raise StratckptError(
            f"{model.family.name}'s releases are not quantized in blocks with float32 scales",
            hint="leave out --quantize",
        )
    parameters = (p for p in shared_parameters(model) if p.weight.is_quantized)
    return {name for parameter in parameters for name, _ in tensors_of(parameter, model)}


def mtp_copies(model: Model) -> dict[str, str]:
    """The embedding and head that an MTP layer repeats: by the copy's name, the original's."""
    hub, first = model.family.hub, model.sizes.layers
    head = hub.embedding if model.holds("tie_word_embeddings") else hub.head
    return {
        f"{_prefix(layer, model)}{name}.weight": original
        for layer in range(first, first + (0 if hub.mtp_layers else model.mtp_layers or 0))
        for name, original in (("embed_tokens", hub.embedding), ("shared_head.head", head))
    }


def with_options_shown(model: Model, names: Collection[str]) -> Model:
    """`model`, with the biases, norms and MTP layers that a Hugging Face checkpoint really has."""
    tails = {found[3] for found in map(_IN_LAYER.fullmatch, names) if found}
    shown = options_shown(w for w in model.family.attention if tails.issuperset(w.rows))
    keys: dict[str, object] = {option: shown.get(option, False) for option in _BIASES}
    keys["qk_layernorm"] = model.holds("qk_layernorm") or shown.get("qk_layernorm", False)
    return with_mtp_shown(model.with_keys(keys), names)


def with_mtp_shown(model: Model, names: Collection[str]) -> Model:
    """`model`, with the MTP layers among `names`. transformers saves none, whatever its config."""
    firsts = (layer_of(name, model) or 0 for name in names if name.endswith(".enorm.weight"))
    count = sum(layer >= model.sizes.layers for layer in firsts)
    return model.with_keys({"num_nextn_predict_layers": count})


def _prefix(layer: int | None, model: Model) -> str:
    if layer is None:
        return ""
    hub = model.family.hub
    if hub.mtp_layers and layer >= model.sizes.layers:
        return f"{hub.mtp_layers}.{layer - model.sizes.layers}."
    return f"{hub.layers}.{layer}."
