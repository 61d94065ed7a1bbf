"""A job's degrees, as results give them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Setting:
    """A job's parallel degrees."""

    dp: int
    mp: int
    pp: int
    opt_shard: Literal["full", "off"] | int
    ep: int = 1
    cp: int = 1
    interleave: int = 1
    """How many chunks of layers each stage has."""

    def __str__(self) -> str:
        optimizer = "" if self.opt_shard == "off" else f", optimizer sharding {self.opt_shard}"
        return self.degrees + optimizer

    @property
    def degrees(self) -> str:
        rarer = {"ep": self.ep, "cp": self.cp, "interleave": self.interleave}
        others = "".join(f", {name} {count}" for name, count in rarer.items() if count > 1)
        return f"dp {self.dp}, mp {self.mp}, pp {self.pp}{others}"


@dataclass(frozen=True)
class Derivation:
    source: Setting
    target: Setting
    stage_layers: tuple[int, ...]
    """How many layers each stage has. Empty for a model without numbered layers."""
    assumptions: tuple[str, ...]


@dataclass(frozen=True)
class Candidate:
    """A setting for some number of devices."""

    setting: Setting
    bytes_per_rank: int | None
    """On the fullest rank. None where shapes are unknown, or the setting does not fit."""
    obstacle: str | None
    """Why it does not fit, if so."""
