"""What MindFormers demands of the degrees alone, which can be asked without a YAML.

The launch rules ask the same functions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple

from stratckpt.jobs.parallelism import Parallelism


@dataclass(frozen=True)
class Counts:
    """What the degrees must divide. Each is None where it is unknown."""

    layers: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    experts: int | None = None

    def filled(self, other: "Counts") -> "Counts":
        """These counts, with the other's for those that are unknown."""
        return Counts(**{name: n or vars(other)[name] for name, n in vars(self).items()})


class Obstacle(NamedTuple):
    """Why the trainer would refuse some degrees."""

    degree: str
    """The field of `Parallelism` to change."""
    message: str


def obstacles(parallelism: Parallelism, counts: Counts) -> Iterator[Obstacle]:
    yield from uneven_heads(parallelism, counts)
    yield from uneven_experts(parallelism, counts)
    yield from uneven_groups(parallelism)


def uneven_heads(parallelism: Parallelism, counts: Counts) -> Iterator[Obstacle]:
    for count, kind in ((counts.heads, "attention heads"), (counts.kv_heads, "KV heads")):
        if count and count % parallelism.mp:
            yield Obstacle("mp", f"mp {parallelism.mp} does not divide the {count} {kind}")
            return


def uneven_experts(parallelism: Parallelism, counts: Counts) -> Iterator[Obstacle]:
    if counts.experts and counts.experts % parallelism.ep:
        yield Obstacle("ep", f"ep {parallelism.ep} does not divide the {counts.experts} experts")


def uneven_groups(parallelism: Parallelism) -> Iterator[Obstacle]:
    """Groups of devices that do not fit into the groups around them."""
    dp, mp, ep, fsdp = parallelism.dp, parallelism.mp, parallelism.ep, parallelism.fsdp
    if parallelism.trainer == "graph":
        if dp * mp % ep:
            yield Obstacle("ep", f"ep {ep} does not divide dp × mp = {dp} × {mp}")
    elif dp % parallelism.fsdp_groups:
        message = f"dp {dp} does not divide into FSDP groups of {parallelism.opt_shard}"
        yield Obstacle("opt_shard", message)
    elif fsdp * mp % ep:
        yield Obstacle("ep", f"ep {ep} does not divide the FSDP degree × mp = {fsdp} × {mp}")
    elif fsdp % (dense := parallelism.dense_shards or 1):
        message = f"the dense weights' {dense} shards do not divide the FSDP degree, {fsdp}"
        yield Obstacle("dense_shards", message)


def muon_shards(parallelism: Parallelism, counts: Counts) -> Iterator[Obstacle]:
    """Optimizer shards that the graph trainer's Muon, which gathers whole matrices, refuses."""
    size, dp, ep = parallelism.opt_shard, parallelism.dp, parallelism.ep
    if size == "off" or parallelism.trainer != "graph":
        return
    if size == "full":
        yield Obstacle("opt_shard", "Muon needs a stated number of optimizer shards, above 1")
    elif size > dp:
        yield Obstacle("opt_shard", f"Muon takes at most dp = {dp} optimizer shards, not {size}")
    elif (pieces := min(size, parallelism.stage_devices // ep) or 1) > 1:
        experts = counts.experts or 0
        if experts % (pieces * ep):
            message = f"Muon needs {pieces} optimizer shards × ep {ep} to divide {experts} experts"
            yield Obstacle("opt_shard", message)


def with_fitting_shards(new: Parallelism, counts: Counts, *, uses_muon: bool) -> Parallelism:
    """The degrees with the most optimizer shards that the trainer takes, up to their own.

    Call it before layouts are derived, as it changes them.

    >>> with_fitting_shards(Parallelism(dp=2, opt_shard=8), Counts(), uses_muon=False).opt_shard
    'full'
    >>> full = Parallelism(dp=8, ep=2, opt_shard="full")
    >>> with_fitting_shards(full, Counts(experts=4), uses_muon=True).opt_shard
    2
    """
    size = new.opt_shard
    most = min(size, new.dp) if isinstance(size, int) else new.dp
    fewer = (replace(new, opt_shard=n) for n in range(most, 1, -1) if new.dp % n == 0)
    if new.trainer == "pynative":
        if isinstance(size, int):
            tried = new, *fewer, replace(new, opt_shard="full")
            fitting = (x for x in tried if not any(uneven_groups(replace(x, dense_shards=None))))
            new = next(fitting, new)
        return replace(new, dense_shards=new.dense_shards and gcd(new.dense_shards, new.fsdp))
    if uses_muon and any(muon_shards(new, counts)):
        fitting = (x for x in fewer if not any(muon_shards(x, counts)))
        return next(fitting, replace(new, opt_shard="off"))
    return replace(new, opt_shard="full") if isinstance(size, int) and size > new.devices else new
