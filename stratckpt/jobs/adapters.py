"""Reading a job's LoRA settings: `pet_config` in graph mode, and `lora_config` in pynative."""

import re
from math import isfinite

from stratckpt.jobs.config import Config
from stratckpt.models import Trainer
from stratckpt.models.adapters import Lora, Naming

SECTIONS: dict[Trainer, str] = {"graph": "model.model_config.pet_config", "pynative": "lora_config"}
BASE_PATH = "checkpoint.base_load_path"
"""Where a pynative job finds the base for a save of adapters alone."""
_ADAPTERS_ALONE = "checkpoint.save_trainable_only"
DEFAULT_RANK, DEFAULT_ALPHA = 8, 16


def read_lora(config: Config, trainer: Trainer, *, is_legacy: bool) -> Lora | None:
    """A job's LoRA adapters. None if it has none."""
    section = SECTIONS[trainer]
    settings = config.section(section)
    if not settings or (trainer == "graph" and settings.get("pet_type") != "lora"):
        return None
    rank = config.count(f"{section}.lora_rank", DEFAULT_RANK)
    alpha = config.get(f"{section}.lora_alpha", DEFAULT_ALPHA)
    if type(alpha) not in (int, float) or not isfinite(alpha) or alpha <= 0:
        raise config.bad_value(f"{section}.lora_alpha", "a positive number")
    if not isinstance(targets := settings.get("target_modules"), str):
        raise config.bad_value(f"{section}.target_modules", "a regular expression")
    _require_patterns(config, f"{section}.target_modules", [targets])
    if trainer == "pynative":
        pattern = settings.get("exclude_layers")
        spared = _require_patterns(
            config, f"{section}.exclude_layers", [pattern] if pattern else []
        )
        dtype = config.get("model.compute_dtype", "bfloat16")
        # Its layers are given int(lora_alpha).
        return Lora(Naming.PYNATIVE, rank, float(int(alpha)), targets, spared, dtype=str(dtype))
    spared, frozen, unfrozen = (
        _strings(config, f"{section}.{key}")
        for key in ("exclude_layers", "freeze_include", "freeze_exclude")
    )
    _require_patterns(config, f"{section}.exclude_layers", list(spared))
    naming, dtype = Naming.LEGACY if is_legacy else Naming.MCORE, settings.get("param_init_type")
    return Lora(naming, rank, float(alpha), targets, spared, frozen, unfrozen, dtype and str(dtype))


def keys_without_lora(config: Config, trainer: Trainer) -> dict[str, object]:
    """The changes that make a job train the merged model whole."""
    cleared: dict[str, object] = {SECTIONS[trainer]: None, BASE_PATH: "", _ADAPTERS_ALONE: False}
    return {key: value for key, value in cleared.items() if config.get(key)}


def _strings(config: Config, key: str) -> tuple[str, ...]:
    """A key's list of strings. As in MindFormers, a lone string is taken letter by letter."""
    value = config.get(key, [])
    if not isinstance(value, list | str) or not all(isinstance(item, str) for item in value):
        raise config.bad_value(key, "a list of strings")
    return tuple(value)


def _require_patterns(config: Config, key: str, patterns: list[str]) -> tuple[str, ...]:
    try:
        return tuple(re.compile(pattern).pattern for pattern in patterns)
    except (re.error, TypeError, OverflowError):
        raise config.bad_value(key, "a regular expression") from None
