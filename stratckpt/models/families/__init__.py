"""The model families. To add one, write its file and list it here."""

from stratckpt.models.families import (
    deepseek_v3,
    deepseek_v4,
    llama,
    qwen2,
    qwen3,
    qwen3_moe,
    telechat3,
)
from stratckpt.models.family import Family

FAMILIES = (
    deepseek_v4.FAMILY,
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
    """The family of a `model_type`, or of the `type` of a legacy YAML's model_config."""
    named = (family for family in FAMILIES if name in (family.name, *family.hub.other_types))
    return next(named, None) or _LEGACY_CONFIGS.get(str(name))
