"""Qwen3: grouped-query attention, with norms on q and k."""

from dataclasses import replace

from stratckpt.models.families import mcore, mcore_forward, mcore_keys
from stratckpt.models.family import Family, Hub, Refusal, Weight
from stratckpt.models.forward import carried, fixed

_QKV = Weight(
    "self_attention.linear_qkv.weight",
    {
        f"self_attn.{x}_proj.weight": length
        for x, length in zip("qkv", ("q", "kv", "kv"), strict=True)
    },
    "hidden",
    mp_dim=0,
    groups="kv_heads",
    grouped_per_rank_when="use_contiguous_weight_layout_attention !pynative",
    is_quantized=True,
)
PROJECTIONS = (
    _QKV,
    replace(
        _QKV,
        name="self_attention.linear_qkv.bias",
        rows={name.replace(".weight", ".bias"): length for name, length in _QKV.rows.items()},
        columns=None,
        when="qkv_has_bias",
        is_quantized=False,
    ),
    Weight(
        "self_attention.linear_proj.weight",
        {"self_attn.o_proj.weight": "hidden"},
        "q",
        mp_dim=1,
        is_quantized=True,
    ),
    mcore.MAX_LOGITS,
)
QK_NORMS = (
    mcore.norm("self_attention.q_layernorm", "self_attn.q_norm", "head"),
    mcore.norm("self_attention.k_layernorm", "self_attn.k_norm", "head"),
)
NO_OUTPUT_BIAS = Refusal("attention_bias", [False], "MindFormers has no parameter for o_proj.bias")

FORWARD = (
    *mcore_forward.COMMON,
    *mcore_forward.ORDINARY_LAYERS,
    *fixed(multi_latent_attention=False),
    mcore_forward.PlainPositions(),
)

FAMILY = Family(
    name="qwen3",
    architecture="Qwen3ForCausalLM",
    marks=["self_attention.q_layernorm.weight"],
    defaults={
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "qkv_has_bias": False,
        "tie_word_embeddings": False,
    },
    options=mcore.OPTIONS,
    forward=(
        *FORWARD,
        carried("num_attention_heads", 32),
        mcore_forward.activation(),
        mcore_forward.Window(hub_key="sliding_window", first_sliding_layer=28),
    ),
    job=mcore_keys.JOB,
    ends=mcore.ENDS,
    attention=(*mcore.LAYER_NORMS, *PROJECTIONS, *QK_NORMS),
    dense=mcore.DENSE_MLP,
    hub=Hub(refusals=[NO_OUTPUT_BIAS]),
)
