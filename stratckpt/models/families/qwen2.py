"""Qwen2, which MindFormers trains as its legacy Llama with biases on q, k and v."""

from dataclasses import replace

from stratckpt.models.families import llama

FAMILY = replace(
    llama.FAMILY,
    name="qwen2",
    architecture="Qwen2ForCausalLM",
    marks=[],
    defaults={**llama.FAMILY.defaults, "qkv_has_bias": True, "rms_norm_eps": 1e-6},
    refusals=[],
)
