"""What MindFormers demands of a job's degrees. `validate`, `reshard` and `infer` all ask here."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stratckpt.jobs.parallelism import Parallelism


@dataclass(frozen=True)
class Counts:
    """What the degrees must divide. Each is None where it is unknown."""

    layers: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    experts: int | None = None


class Obstacle(NamedTuple):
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
