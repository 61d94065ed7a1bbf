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
    """How a target was derived from its source."""

    source: Setting
    target: Setting
    stage_layers: tuple[int, ...]
    """How many layers each stage has. Empty for a model without numbered layers."""
    assumptions: tuple[str, ...]
    """How layouts were worked out where no table or strategy gives them."""


@dataclass(frozen=True)
class Memory:
    """The bytes that a rank holds throughout training. Activations come on top."""

    weights: int
    gradients: int
    optimizer_state: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer_state


@dataclass(frozen=True)
class Candidate:
    """A setting for some number of devices."""

    setting: Setting
    bytes_per_rank: int | None
    """The total of `memory`."""
    obstacle: str | None
    """Why it does not fit, if so."""
    memory: Memory | None = None
    """That of the fullest rank. None where shapes are unknown, or the degrees do not fit them."""
    global_batch: int | None = None
    """The nearest to the job's that these degrees allow. None where the job's is unknown."""
    keeps_batch: bool | None = None


@dataclass(frozen=True)
class Sizing:
    """The settings for some number of devices, and the terms on which they were judged."""

    devices: int
    candidates: tuple[Candidate, ...]
    """Those that fit come first: the nearest to a job's own, or without a job the leanest."""
    global_batch: int | None
    device_memory: int | None
    optimizer: str
    counts_optimizer_state: bool
    """False where that is kept on the host, or the optimizer is unknown."""
