"""TeleChat3, which is Qwen3 with optional norms on q and k, and its MoE, which is DeepSeek-V3."""

from dataclasses import replace

from stratckpt.models.families import deepseek_v3, mcore, mcore_forward, mcore_keys, qwen3
from stratckpt.models.forward import carried

_DROPPED = """tie_word_embeddings logn training_seqlen embed_layernorm flash_attn base_seqlen
    share_attention share_ffn""".split()

FAMILY = replace(
    qwen3.FAMILY,
    name="telechat3",
    architecture="Telechat3ForCausalLM",
    own_class="TeleChat3ForCausalLM",
    marks=["self_attention.linear_qkv.weight"],
    defaults={
        **qwen3.FAMILY.defaults,
        "vocab_size": 131072,
        "num_nextn_predict_layers": 0,
        "qk_layernorm": False,
    },
    forward=(
        *qwen3.FORWARD,
        carried("num_attention_heads", 32),
        mcore_forward.activation(),
        mcore_forward.Window(),
    ),
    job=replace(
        mcore_keys.JOB,
        ignored=(*mcore_keys.JOB.ignored, *_DROPPED),
        spellings={**mcore_keys.JOB.spellings, "num_nextn_predict_layers": "mtp_num_layers"},
    ),
    attention=(
        *mcore.LAYER_NORMS,
        *qwen3.PROJECTIONS,
        *(replace(weight, when="qk_layernorm") for weight in qwen3.QK_NORMS),
    ),
    mtp=mcore.MTP,
    trainers=["graph"],
    hub=replace(qwen3.FAMILY.hub, spellings={"qk_layernorm": ""}),
)

MOE_FAMILY = replace(
    deepseek_v3.FAMILY,
    name="telechat3_moe",
    architecture="Telechat3MoeForCausalLM",
    own_class="TeleChat3MoeForCausalLM",
    marks=[],
    defaults={
        **deepseek_v3.FAMILY.defaults,
        "vocab_size": 131072,
        "hidden_size": 2560,
        "intermediate_size": 7680,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "moe_intermediate_size": 1536,
        "num_experts": 192,
    },
    forward=(
        *deepseek_v3.FORWARD,
        carried("num_attention_heads", 32),
        carried("routed_scaling_factor", 2.8),
    ),
    trainers=["graph"],
    first_release=(1, 7),
    hub=replace(deepseek_v3.FAMILY.hub, other_types=[], defaults={"num_key_value_heads": 32}),
)
