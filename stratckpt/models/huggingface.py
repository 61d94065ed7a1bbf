"""A model as Hugging Face has it: its tensors' names, and its config.json."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from stratckpt.core.box import Shape
from stratckpt.errors import StratckptError, warn
from stratckpt.models.families import FAMILIES, family_named
from stratckpt.models.model import (
    NAMING_OPTIONS,
    ROW_ORDER_OPTIONS,
    Model,
    Parameter,
    options_shown,
)
from stratckpt.models.sizes import usual_keys
from stratckpt.text import some

ConfigJson = Mapping[str, Any]

CONFIG = "config.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_IN_LAYER = re.compile(r"model\.layers\.([0-9]{1,9})\.(.*)", re.DOTALL)
_SIZES = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads head_dim moe_intermediate_size num_experts n_shared_experts
    first_k_dense_replace q_lora_rank kv_lora_rank qk_rope_head_dim qk_nope_head_dim
    v_head_dim""".split()
_BEHAVIOUR = """rope_theta rms_norm_eps hidden_act num_experts_per_tok norm_topk_prob n_group
    topk_group routed_scaling_factor""".split()
"""Keys that no tensor shows, yet that change what the model computes."""
_CARRIED = """max_position_embeddings rope_scaling bos_token_id eos_token_id
    pad_token_id sliding_window use_sliding_window max_window_layers""".split()
POSITIONS = ("position_embedding_type", "extend_method")
_SHOWN_BY_TENSORS = ("qkv_has_bias", "attn_proj_has_bias", "qk_layernorm")
OPTIONS = (*NAMING_OPTIONS, *ROW_ORDER_OPTIONS, *_SHOWN_BY_TENSORS)
"""Those of a job that choose names and row orders."""
REMEMBERED = (*_SIZES, *_BEHAVIOUR, *_CARRIED, "tie_word_embeddings", "num_nextn_predict_layers")


def has_huggingface_names(names: Collection[str]) -> bool:
    tails = (found[2] for found in map(_IN_LAYER.fullmatch, names) if found)
    return EMBEDDING in names or any(tail.startswith(("self_attn.", "mlp.")) for tail in tails)


def layer_of(name: str) -> int | None:
    return int(found[1]) if (found := _IN_LAYER.fullmatch(name)) else None


def segments_of(parameter: Parameter, model: Model, expert: int = 0) -> dict[str, Shape]:
    """The tensors that a parameter joins, with their shapes. For routed experts, one expert's."""
    weight, sizes = parameter.weight, model.sizes
    prefix = "" if parameter.layer is None else f"model.layers.{parameter.layer}."
    columns = () if weight.columns is None else (sizes[weight.columns],)
    return {
        prefix + name.replace("*", str(expert)): (sizes[length], *columns)
        for name, length in weight.rows.items()
    }


def mtp_copies(model: Model) -> dict[str, str]:
    """An MTP layer repeats the embedding and the head. By the copy's name, the original's."""
    head = EMBEDDING if model.holds("tie_word_embeddings") else HEAD
    layers = range(model.sizes.layers, model.sizes.layers + (model.mtp_layers or 0))
    return {
        f"model.layers.{layer}.{name}.weight": original
        for layer in layers
        for name, original in (("embed_tokens", EMBEDDING), ("shared_head.head", head))
    }


def model_of(config: ConfigJson, where: object) -> Model:
    """Either spelling of config.json. Raises for a model that the tables would get wrong."""
    if not (family := family_named(config.get("model_type"))):
        raise StratckptError(
            f"the model_type {config.get('model_type')!r:.60} is not a known family",
            where=where,
            hint=f"those are {', '.join(sorted(family.name for family in FAMILIES))}",
        )
    for refusal in family.refusals:
        value = config.get(refusal.key)
        if value is not None and value not in refusal.allowed:
            raise StratckptError(
                f"{refusal.key} is {value!r:.60}, which would give a different model: "
                f"{refusal.reason}",
                where=where,
            )
    return Model(family, usual_keys({**config, **_older_rope_keys(config)}))


def with_options_shown(model: Model, names: Collection[str]) -> Model:
    """With the biases, norms and MTP layers that a Hugging Face checkpoint really has."""
    tails = {found[2] for found in map(_IN_LAYER.fullmatch, names) if found}
    present = [w for w in model.family.attention if tails.issuperset(w.rows)]
    shown = options_shown(present)
    last = max(filter(None, map(layer_of, names)), default=0)
    mtp_layers = max(last + 1 - model.sizes.layers, 0) if "eh_proj.weight" in tails else 0
    options = {option: shown.get(option, False) for option in _SHOWN_BY_TENSORS}
    return model.with_keys({**options, "num_nextn_predict_layers": mtp_layers})


def as_transformers_builds(model: Model) -> dict[str, bool]:
    """The options that config.json settles, whatever tensors there are."""
    has_biases = model.holds("qkv_has_bias")
    return {
        "qkv_has_bias": has_biases,
        "attn_proj_has_bias": has_biases and model.family.name == "llama",
        **({"qk_layernorm": True} if "kv_lora_rank" in model.family.defaults else {}),
    }


def misreadings(config: ConfigJson) -> Iterator[str]:
    """What MindFormers 2.1 gets wrong in a config.json that transformers 5 wrote."""
    rope = config.get("rope_parameters")
    if isinstance(rope, dict):
        if "rope_theta" not in config and rope.get("rope_theta", 10000) != 10000:
            yield f"rope_parameters (it takes theta 10000: add rope_theta: {rope['rope_theta']})"
        if rope.get("rope_type", "default") != "default" and not config.get("rope_scaling"):
            yield f"the rope_type {rope['rope_type']} (it scales nothing: add rope_scaling)"
    if (count := config.get("num_local_experts", 128)) != 128 and "num_experts" not in config:
        yield f"num_local_experts (it takes 128: add num_experts: {count})"
    if "qk_head_dim" in config:
        yield "qk_head_dim (it raises: remove the key)"


def behaviour_differences(ours: Model, theirs: Model) -> list[str]:
    """Such as "rope_theta 10000.0, not 1000000.0"."""
    expected = {**theirs.keys, **theirs.family.export_defaults}
    return [
        f"{key} {ours.keys[key]}, not {expected[key]}"
        for key in _BEHAVIOUR
        if key in ours.keys and key in expected and ours.keys[key] != expected[key]
    ]


def behaviour_of(job: Model) -> dict[str, Any]:
    """What it computes with. Without its config.json, only what it states is known."""
    keys = job.keys if job.has_default_sizes else job.given
    return {key: keys[key] for key in _BEHAVIOUR if key in keys}


def require_exportable(job: Model) -> None:
    for key, only in job.family.export_defaults.items():
        if (value := job.keys.get(key)) not in (None, only):
            raise StratckptError(
                f"it was trained with {key} {value}, which Hugging Face's {job.family.name} lacks: "
                f"that computes as with {only}"
            )


def config_from_job(job: Model) -> dict[str, Any]:
    """For a run that has no config.json to start from."""
    keys, family = job.keys, job.family
    if (scaled := _scalings(job)) and not keys.get("rope_scaling"):
        raise StratckptError(
            f"the job's positions are {some(scaled)}, which only a config.json "
            "can state for Hugging Face",
            hint="give --model",
        )
    has_biases = family.is_legacy and job.holds("qkv_has_bias !attn_proj_has_bias")
    family = (family_named("qwen2") if has_biases else None) or family
    wanted = (key for key in REMEMBERED if key in keys and key not in family.export_defaults)
    config = {_spelt_for(family.name, key): keys[key] for key in wanted}
    config |= {"intermediate_size": job.sizes.ffn, "num_key_value_heads": job.sizes.kv_heads}
    config |= {"attention_bias": True} if job.holds("attn_proj_has_bias") else {}
    return {"architectures": [family.architecture], "model_type": family.name, **config}


def position_difference(job: Model, model: Model) -> str | None:
    """The two libraries spell scaled positions too differently to translate."""
    ours, theirs = job.given.get("rope_scaling"), model.given.get("rope_scaling")
    if ours:
        scaling, differs = ours, ours != theirs
    elif kinds := _scalings(job):
        scaling, differs = some(kinds), not theirs
    else:  # A job may have it from a config.json that is missing here.
        scaling, differs = "nothing", bool(theirs) and job.has_default_sizes
    text = f"the job scales its positions by {scaling}, and config.json by {theirs or 'nothing'}"
    return text if differs else None


def config_for(base: ConfigJson, model: Model, behaviour: ConfigJson, dtype: str) -> dict[str, Any]:
    """`base`, made true of `model`'s tensors and of the `behaviour` that they were trained with."""
    config = {key: value for key, value in base.items() if key != "quantization_config"}
    config.setdefault("architectures", [model.family.architecture])
    for key in (key for key in _BEHAVIOUR if key in behaviour and key in model.family.defaults):
        if (value := behaviour[key]) != model.keys[key]:
            warn(f"config.json gets the job's {key}, {value}, in place of {model.keys[key]}")
            config[key] = value
            if key == "rope_theta" and isinstance(rope := config.get("rope_parameters"), dict):
                config["rope_parameters"] = {**rope, key: value}
    config["vocab_size"] = model.sizes.vocabulary
    config["tie_word_embeddings"] = model.holds("tie_word_embeddings")
    if model.family.mtp and (model.mtp_layers or "num_nextn_predict_layers" in config):
        config["num_nextn_predict_layers"] = model.mtp_layers
    # transformers casts the weights to this as it loads them.
    spellings = [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]
    return config | dict.fromkeys(spellings, dtype)


def _older_rope_keys(config: ConfigJson) -> dict[str, Any]:
    """transformers 5's `rope_parameters`, as `rope_theta` and `rope_scaling`."""
    if not isinstance(rope := config.get("rope_parameters"), dict):
        return {}
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    keys = {"rope_scaling": scaling} if rope.get("rope_type", "default") != "default" else {}
    return keys | ({"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {})


def _scalings(job: Model) -> list[str]:
    kinds = map(job.keys.get, POSITIONS)
    return [str(kind) for kind in kinds if kind not in (None, "None", "rope")]


def _spelt_for(model_type: str, key: str) -> str:
    return "n_routed_experts" if key == "num_experts" and model_type != "qwen3_moe" else key
