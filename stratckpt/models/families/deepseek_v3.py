"""DeepSeek-V3: latent attention under two sets of names, shared experts, and MTP."""

from dataclasses import replace

from stratckpt.models.families import mcore
from stratckpt.models.family import Family, Refusal, Weight

_Q = {"self_attn.q_proj.weight": "mla_q"}
_Q_DOWN = {"self_attn.q_a_proj.weight": "q_latent"}
_Q_UP = {"self_attn.q_b_proj.weight": "mla_q"}
_KV_DOWN = {"self_attn.kv_a_proj_with_mqa.weight": "kv_latent_and_rope"}
_KV_UP = {"self_attn.kv_b_proj.weight": "mla_kv"}


def _linear(name: str, rows: dict[str, str], columns: str, mp_dim: int | None, when: str) -> Weight:
    return Weight(f"self_attention.{name}.weight", rows, columns, mp_dim, when)


_APART = tuple(
    replace(weight, optimizer_shards="not with Muon")
    for weight in (
        _linear("linear_q_proj", _Q, "hidden", 0, "!mla_qkv_concat !q_lora_rank"),
        _linear("linear_q_down_proj", _Q_DOWN, "hidden", None, "!mla_qkv_concat q_lora_rank"),
        _linear("linear_q_up_proj", _Q_UP, "q_latent", 0, "!mla_qkv_concat q_lora_rank"),
        _linear("linear_kv_down_proj", _KV_DOWN, "hidden", None, "!mla_qkv_concat"),
        _linear("linear_kv_up_proj", _KV_UP, "kv_latent", 0, "!mla_qkv_concat"),
    )
)
_JOINED = (
    _linear("linear_qkv", _Q | _KV_DOWN, "hidden", None, "mla_qkv_concat !q_lora_rank"),
    _linear("linear_qkv", _Q_DOWN | _KV_DOWN, "hidden", None, "mla_qkv_concat q_lora_rank"),
    _linear("linear_qb", _Q_UP, "q_latent", 0, "mla_qkv_concat q_lora_rank"),
    _linear("linear_kvb", _KV_UP, "kv_latent", 0, "mla_qkv_concat"),
)
_LATENT_NORMS = tuple(
    mcore.norm(f"self_attention.{name}", f"self_attn.{source}", length, f"qk_layernorm {when}")
    for name, source, length, when in (
        ("q_layernorm", "q_a_layernorm", "q_latent", "q_lora_rank"),
        ("kv_layernorm", "kv_a_layernorm", "kv_latent", "!mla_qkv_concat"),
        ("k_layernorm", "kv_a_layernorm", "kv_latent", "mla_qkv_concat"),
    )
)

_BIASED = "moe_router_enable_expert_bias"
_ROUTER_BIAS = replace(
    mcore.counter("mlp.router.expert_bias", f"{_BIASED} !pynative"),
    rows={"mlp.gate.e_score_correction_bias": "experts"},
)
_SHARED = mcore.gated_mlp("mlp.shared_experts", "mlp.shared_experts", "shared_ffn", is_cut=False)

FAMILY = Family(
    name="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    marks=["self_attention.linear_kv_up_proj.weight", "self_attention.linear_kvb.weight"],
    defaults={
        **mcore.DEFAULTS,
        "mla_qkv_concat": True,
        _BIASED: True,
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_nextn_predict_layers": 1,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "num_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
    ends=mcore.ENDS,
    attention=(
        *mcore.LAYER_NORMS,
        *_APART,
        *_JOINED,
        *_LATENT_NORMS,
        _linear("linear_proj", {"self_attn.o_proj.weight": "hidden"}, "mla_v", 1, ""),
    ),
    dense=mcore.DENSE_MLP,
    moe=(
        *mcore.ROUTED_EXPERTS,
        *(replace(weight, when="n_shared_experts") for weight in _SHARED),
        _ROUTER_BIAS,
        replace(_ROUTER_BIAS, name="mlp.expert_bias", when=f"{_BIASED} pynative"),
        mcore.counter("mlp.router.expert_load", f"{_BIASED} !pynative"),
    ),
    mtp=mcore.MTP,
    refusals=[
        Refusal("rope_interleave", [True], "MindFormers takes the rope rows as interleaved"),
    ],
)
