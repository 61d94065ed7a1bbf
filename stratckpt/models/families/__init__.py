"""The model families. To add one, write its file and list it here."""

from stratckpt.models.families import deepseek_v3, llama, qwen2, qwen3, qwen3_moe, telechat3
from stratckpt.models.family import Family

FAMILIES = (
    deepseek_v3.FAMILY,
    telechat3.MOE_FAMILY,
    qwen3_moe.FAMILY,
    qwen3.FAMILY,
    telechat3.FAMILY,
    llama.FAMILY,
    qwen2.FAMILY,
)
"""In the order in which parameter names are tried."""

_LEGACY_CONFIGS = {"LlamaConfig": llama.FAMILY}


def family_named(name: object) -> Family | None:
    """By `model_type`, or by the `type` of a legacy YAML's model_config."""
    named = (family for family in FAMILIES if family.name == name)
    return next(named, None) or _LEGACY_CONFIGS.get(str(name))
