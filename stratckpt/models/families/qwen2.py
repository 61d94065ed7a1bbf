"""Qwen2, which MindFormers trains as its legacy Llama with biases on q, k and v."""

from dataclasses import replace

from stratckpt.models.families import llama, mcore_forward
from stratckpt.models.family import Hub

FAMILY = replace(
    llama.FAMILY,
    name="qwen2",
    architecture="Qwen2ForCausalLM",
    marks=[],
    defaults={**llama.FAMILY.defaults, "qkv_has_bias": True},
    forward=(
        *llama.FORWARD,
        mcore_forward.Window(hub_key="sliding_window", first_sliding_layer=28, is_read=False),
    ),
    hub=Hub(
        defaults={
            "vocab_size": 151936,
            "intermediate_size": 22016,
            "num_key_value_heads": 32,
            "head_dim": None,
        },
        spellings={"qkv_has_bias": "", "attn_proj_has_bias": ""},
    ),
)
