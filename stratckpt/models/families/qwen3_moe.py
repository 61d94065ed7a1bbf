"""Qwen3-MoE: Qwen3's attention, and routed experts in every layer."""

from stratckpt.models.families import mcore, qwen3
from stratckpt.models.family import Family, Refusal

_ALL_LAYERS = "MindFormers ignores it, and puts experts in every layer"

FAMILY = Family(
    name="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    marks=["mlp.experts.weight1"],
    defaults={
        **mcore.DEFAULTS,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    },
    ends=mcore.ENDS,
    attention=qwen3.FAMILY.attention,
    moe=mcore.ROUTED_EXPERTS,
    trainers=["graph"],
    refusals=[
        qwen3.NO_OUTPUT_BIAS,
        Refusal("mlp_only_layers", [[]], _ALL_LAYERS),
        Refusal("decoder_sparse_step", [1], _ALL_LAYERS),
    ],
    export_defaults={"routed_scaling_factor": 1},
)
