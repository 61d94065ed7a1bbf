"""TeleChat3, which is Qwen3 with optional norms on q and k, and its MoE, which is DeepSeek-V3."""

from dataclasses import replace

from stratckpt.models.families import deepseek_v3, mcore, qwen3

FAMILY = replace(
    qwen3.FAMILY,
    name="telechat3",
    architecture="Telechat3ForCausalLM",
    marks=["self_attention.linear_qkv.weight"],
    defaults={**qwen3.FAMILY.defaults, "vocab_size": 131072},
    attention=(
        *mcore.LAYER_NORMS,
        *qwen3.PROJECTIONS,
        *(replace(weight, when="qk_layernorm") for weight in qwen3.QK_NORMS),
    ),
    mtp=mcore.MTP,
    trainers=["graph"],
)

MOE_FAMILY = replace(
    deepseek_v3.FAMILY,
    name="telechat3_moe",
    architecture="Telechat3MoeForCausalLM",
    marks=[],
    defaults={
        **deepseek_v3.FAMILY.defaults,
        "vocab_size": 131072,
        "hidden_size": 2560,
        "intermediate_size": 7680,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "moe_intermediate_size": 1536,
        "num_experts": 192,
        "routed_scaling_factor": 2.8,
    },
    trainers=["graph"],
)
