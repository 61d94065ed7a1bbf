"""Scaled rotary positions, in the terms of config.json's `rope_scaling`.

The value of a `Scaling` row is None for plain positions, or a dict with every parameter spelt out.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from stratckpt.errors import StratckptError
from stratckpt.models.forward import Forward, Keys, Setting, count_of, number_of, same, value_of

SCALING = "rope_scaling"
ORIGINAL_LENGTH = "original_max_position_embeddings"


@dataclass(frozen=True)
class Scaling(Setting):
    """The row for rope scaling, as config.json has it. Each network reads a job's keys itself."""

    key: str = SCALING
    hub_key: str = field(default=SCALING, kw_only=True)

    def in_config(self, config: Keys) -> Any:
        stated = stated_scaling(config)
        kind = stated.get("rope_type", stated.get("type", "default"))
        if kind == "default":
            return None
        stated = {ORIGINAL_LENGTH: config.get("max_position_embeddings"), **stated}
        if kind == "yarn":
            found = yarn(stated, attention_factor=self.attention_factor(stated))
            return found and found | ({} if stated.get("truncate", True) else {"truncate": False})
        if kind == "linear":
            return linear(number_of(stated, "factor"))
        return llama3(stated) if kind == "llama3" else {"rope_type": str(kind)}

    def config_keys(self, wanted: Forward, config: Keys) -> Keys:
        if (scaling := wanted[SCALING]) is None:
            return {SCALING: None}
        if scaling.get("rope_type") not in self.hub_choices:
            return {}
        # The models' own code, and transformers 4, read `type`.
        stated = {"type": scaling["rope_type"], **scaling}
        stated.pop("angle_factor", None)
        if scaling["rope_type"] == "yarn":
            stated |= self.yarn_keys(wanted)
            factor = stated.pop("attention_factor", 1.0)
            if not same(self.attention_factor(stated), factor):
                stated["attention_factor"] = factor
        return {SCALING: stated}

    def attention_factor(self, stated: Keys) -> float:
        """What transformers multiplies YaRN's cosines and sines by."""
        factor = number_of(stated, "factor")
        one, every = (number_of(stated, key, 0) for key in ("mscale", "mscale_all_dim"))
        ratio = magnitude(factor, one) / magnitude(factor, every)
        return number_of(stated, "attention_factor", ratio if one and every else magnitude(factor))

    def yarn_keys(self, wanted: Forward) -> Keys:
        """The further YaRN keys that the family's config.json has in `rope_scaling`."""
        return {}


def stated_scaling(keys: Keys, key: str = SCALING) -> Keys:
    stated = value_of(keys, key, {})
    if not isinstance(stated, dict):
        raise StratckptError(f"the model's {key} is {stated!r:.40}; expected a mapping or null")
    return stated


def yarn(keys: Keys, **factors: float) -> dict[str, Any] | None:
    """YaRN's parameters. `factors` are those on the rotation, and are listed unless they are 1."""
    others = {name: factor for name, factor in factors.items() if not same(factor, 1.0)}
    if number_of(keys, "factor") == 1 and not others:
        return None
    return {
        "rope_type": "yarn",
        "factor": number_of(keys, "factor"),
        ORIGINAL_LENGTH: count_of(keys, ORIGINAL_LENGTH),
        "beta_fast": number_of(keys, "beta_fast", 32),
        "beta_slow": number_of(keys, "beta_slow", 1),
        **others,
    }


def linear(factor: float) -> dict[str, Any] | None:
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def llama3(keys: Keys) -> dict[str, Any]:
    factors = {
        key: number_of(keys, key) for key in ("factor", "low_freq_factor", "high_freq_factor")
    }
    return {"rope_type": "llama3", **factors, ORIGINAL_LENGTH: count_of(keys, ORIGINAL_LENGTH)}


def parameters(scaling: Keys) -> dict[str, Any]:
    """The parameters in a row's value that MindFormers spells as config.json does."""
    others = ("rope_type", "attention_factor", "angle_factor", "truncate")
    return {key: value for key, value in scaling.items() if key not in others}


def magnitude(factor: float, mscale: float = 1) -> float:
    """YaRN's correction for positions that are `factor` times as dense."""
    return 0.1 * mscale * math.log(factor) + 1 if factor > 1 else 1.0


def mscale_for(factor: float, wanted: float) -> float:
    """The inverse of `magnitude`.

    >>> mscale_for(40, magnitude(40, 0.707))
    0.707
    """
    return round((wanted - 1) / (0.1 * math.log(factor)), 12) if factor > 1 else 1.0
