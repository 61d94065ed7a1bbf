"""A model's config.json: reading it as transformers does, and writing one for a job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stratckpt.errors import StratckptError
from stratckpt.models import rope
from stratckpt.models.families import FAMILIES, family_named
from stratckpt.models.family import Family
from stratckpt.models.forward import Keys, described, same
from stratckpt.models.model import Model

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
LENGTHS = ("max_position_embeddings", "max_position_embedding", "seq_length")
SHARED = "n_shared_experts"
_TIED, _LENGTH, _ROPE = "tie_word_embeddings", "max_position_embeddings", "rope_parameters"
_MTP_LAYERS = "num_nextn_predict_layers"


@dataclass(frozen=True)
class Description:
    """A config.json for a job's model, with the factors and remarks that must go with it."""

    config: dict[str, Any]
    factors: dict[str, float]
    """What to multiply some tensors by, named as in `Weight.rows`."""
    unstated: list[str]
    """What the job computes and config.json cannot state, in words."""
    replaced: list[str]
    """What the job has in place of the values of the config.json that it started from."""


def model_of(config: Keys, where: object) -> Model:
    """The model that transformers builds. Raises for one that the tables would get wrong."""
    if not (family := family_named(config.get("model_type"))):
        raise StratckptError(
            f"the model_type {config.get('model_type')!r:.60} is not a known family",
            where=where,
            hint=f"those are {', '.join(sorted(family.name for family in FAMILIES))}",
        )
    with _located(where):
        keys = in_release_keys(config, family)
        _refuse_others(keys, family)
        forward = {row.key: row.in_config(keys) for row in family.forward}
        sizes = {key: keys.get(_spelt(key, family), v) for key, v in _default_sizes(family).items()}
        given = {key: keys[key] for key in (*TOKEN_IDS, _LENGTH) if key in keys} | sizes
        given |= {"qk_layernorm": True} if forward.get("qk_layernorm") else {}
        model = Model(family, given, family.trainers[0], settled=forward)
        model.require_parameters()
    return model


def in_release_keys(config: Keys, family: Family) -> dict[str, Any]:
    """`config` as transformers 4 spelt it, which every loader reads, MindFormers included."""
    keys = dict(family.hub.in_release_keys(config))
    for newer, key in ("num_local_experts", "num_experts"), ("num_mtp_layers", _MTP_LAYERS):
        if newer in keys:
            keys[_spelt(key, family)] = keys.pop(newer)
    scaling = dict(rope.stated_scaling(keys) or rope.stated_scaling(keys, _ROPE))
    keys.pop(_ROPE, None)
    if "rope_theta" in scaling:
        keys["rope_theta"] = scaling.pop("rope_theta")
    if scaling:
        is_plain = scaling.get("rope_type", scaling.get("type", "default")) == "default"
        keys[rope.SCALING] = None if is_plain else scaling
    return keys


def sizes_of(model: Model, family: Family | None = None) -> dict[str, Any]:
    """The keys that decide its tensors, in the terms that the config.json of `family` has."""
    family, sizes = family or model.family, model.sizes
    keys = {**model.keys, **model.family.job.repairs({}, sizes)}
    layers = range(sizes.layers)
    derived: dict[str, Callable[[], object]] = {
        "intermediate_size": lambda: sizes.ffn,
        "head_dim": lambda: sizes.head,
        "num_key_value_heads": lambda: sizes.kv_heads,
        "first_k_dense_replace": lambda: sum(not model.has_experts(layer) for layer in layers),
        SHARED: lambda: sizes.of(SHARED, 0) and sizes.shared_ffn // max(sizes.expert_ffn, 1),
        _MTP_LAYERS: lambda: model.mtp_layers,
    }
    found: dict[str, Any] = {}
    for key, default in _default_sizes(family).items():
        if isinstance(default, bool):
            found[key] = model.holds(key)
        elif key in derived or key in keys:
            found[key] = derived[key]() if key in derived else keys[key]
    return found


def description_of(model: Model, base: Keys | None) -> Description:
    """Describe `model`, changing as little as possible of the config.json that it started from.

    What is unknown of its forward pass stays as `base` has it.
    """
    family = model_of(base, "").family if base else _family_for(model)
    start = base or {"architectures": [family.architecture], "model_type": family.name}
    before = in_release_keys(start, family)
    keys = before | _changed_sizes(model, family, base)
    if keys.get("num_hidden_layers") != before.get("num_hidden_layers"):
        keys.pop("layer_types", None)
    wanted, replaced = model.forward, []
    rows = [row for row in family.forward if row.key in wanted]
    for row in rows:
        if base and same(found := row.in_config(keys), wanted[row.key]):
            continue
        changes = row.config_keys(wanted, keys)
        keys = {k: v for k, v in (keys | {**changes}).items() if v is not None or k not in changes}
        if base and changes:
            replaced.append(f"{row.key} {described(wanted[row.key])}, not {described(found)}")

    factors: dict[str, float] = {}
    unstated = list(_unstated_sizes(model))
    for row in rows:
        if same(found := row.in_config(keys), wanted[row.key]):
            continue
        if row.scales:
            factors |= dict.fromkeys(row.scales, wanted[row.key] / found)
        else:
            [name] = model.family.job.spelt({row.key: None})
            unstated.append(f"{name} {described(wanted[row.key])}, not {described(found)}")
    config = _in_spelling_of(start, before, keys)
    others = {"architectures": [family.architecture], **family.hub.always}
    others |= {} if base else _token_ids(model)
    return Description(others | config | _length(model, config), factors, unstated, replaced)


def _default_sizes(family: Family) -> dict[str, Any]:
    return {**family.defaults, _TIED: False, **family.hub.defaults}


def _spelt(key: str, family: Family) -> str:
    """config.json's name for a size, or "" if it has none."""
    return {"qkv_has_bias": "attention_bias", **family.hub.spellings}.get(key, key)


def _refuse_others(keys: Keys, family: Family) -> None:
    for refusal in family.hub.refusals:
        if refusal.applies_to(keys):
            raise StratckptError(
                f"{refusal.key} is {keys[refusal.key]!r:.60}, which would give a different model: "
                f"{refusal.reason}"
            )


def _family_for(model: Model) -> Family:
    """Legacy Llama with biases on q, k and v alone is Hugging Face's Qwen2."""
    is_qwen2 = model.family.is_legacy and model.holds("qkv_has_bias !attn_proj_has_bias")
    return (family_named("qwen2") if is_qwen2 else None) or model.family


def _changed_sizes(model: Model, family: Family, base: Keys | None) -> dict[str, Any]:
    def spelt(sizes: Keys) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in sizes.items():  # Llama has one key for all its biases.
            if name := _spelt(key, family):
                found[name] = found.get(name) or value
        return found

    before = spelt(sizes_of(model_of(base, ""))) if base else {}
    after = spelt(sizes_of(model, family))
    changed = {key: value for key, value in after.items() if before.get(key, ...) != value}
    # transformers always builds a shared expert. The export fills one with zeros.
    return changed | ({SHARED: 1} if changed.get(SHARED) == 0 else {})


def _unstated_sizes(model: Model) -> Iterator[str]:
    sizes = model.sizes
    if model.family.moe and model.holds(SHARED) and sizes.shared_ffn % sizes.expert_ffn:
        yield f"moe_shared_expert_intermediate_size {sizes.shared_ffn}, not whole experts"
    has_experts = [model.has_experts(layer) for layer in range(sizes.layers)]
    if has_experts != sorted(has_experts):
        yield f"moe_layer_freq {described(model.keys['moe_layer_freq'])}, not dense layers first"


def _in_spelling_of(base: Keys, before: Keys, after: Keys) -> dict[str, Any]:
    """`after`, spelt as `base` is. It is a change of `before`: `base` in the release's keys."""
    changes = {key: value for key, value in after.items() if before.get(key, ...) != value}
    if before.keys() <= after.keys() and changes.keys() <= {"vocab_size", _TIED, _MTP_LAYERS}:
        return {**base, **changes}
    if "rope_theta" not in rope.stated_scaling(base, _ROPE):
        return dict(after)
    scaling = rope.stated_scaling(after) or {"rope_type": "default"}
    return {**after, _ROPE: {**scaling, "rope_theta": after["rope_theta"]}}


def _token_ids(model: Model) -> dict[str, Any]:
    """The special token IDs that are in the vocabulary. A job may give -1 or None for no token."""

    def are_tokens(value: object) -> bool:
        ids = value if isinstance(value, list) else [value]
        return all(type(one) is int and 0 <= one < model.sizes.vocabulary for one in ids)

    return {key: model.given[key] for key in TOKEN_IDS if are_tokens(model.given.get(key))}


def _length(model: Model, config: Keys) -> dict[str, int]:
    """The longest sequence that a loader is to allow: at least what the job trained on."""
    lengths = [config.get(_LENGTH), model.given.get("seq_length")]
    if _LENGTH not in config:
        lengths += map(model.given.get, LENGTHS)
        if (scaling := model.forward.get(rope.SCALING)) and rope.ORIGINAL_LENGTH in scaling:
            lengths.append(int(scaling[rope.ORIGINAL_LENGTH] * scaling["factor"]))
    known = [length for length in lengths if type(length) is int]
    return {_LENGTH: max(known)} if known else {}


@contextmanager
def _located(where: object) -> Iterator[None]:
    try:
        yield
    except StratckptError as error:
        raise StratckptError(error.message, where=where, hint=error.hint) from None
