"""Whether the files at hand hold every shard."""

from collections.abc import Iterable, Sequence

from stratckpt.checkpoint.model import Checkpoint, Placement
from stratckpt.findings import Fault, Problem
from stratckpt.text import numbered, some


def coverage_problem(checkpoint: Checkpoint) -> Problem | None:
    """Shards that no file has or, failing that, lost ranks whose shards all have replicas."""
    incomplete = [
        tensor
        for tensor in checkpoint.tensors.values()
        if tensor.placements and not any(p.is_complete for p in tensor.placements)
    ]
    if incomplete or checkpoint.unseen:
        ranks = {rank for holders in checkpoint.unseen.values() for rank in holders}
        for placement in {tensor.placements[0] for tensor in incomplete}:
            ranks.update(absent_holders(placement, range(placement.layout.shards)))
        return missing_shards(
            checkpoint, [*(t.name for t in incomplete), *checkpoint.unseen], ranks
        )
    if checkpoint.lost_ranks:
        return Problem(
            f"no weights of {numbered('rank', checkpoint.lost_ranks)}, but other ranks hold "
            "replicas of every shard",
            checkpoint.path,
            hint="`stratckpt reshard` to the run's own strategy writes every rank again",
            fault=Fault.LOST_RANKS,
        )
    return None


def absent_holders(placement: Placement, shards: Iterable[int]) -> list[int]:
    """The ranks that should hold those of `shards` that have no copy."""
    return [r for shard in shards if not placement.copies[shard] for r in placement.holders(shard)]


def missing_shards(checkpoint: Checkpoint, tensors: Sequence[str], ranks: set[int]) -> Problem:
    lost = ranks.intersection(checkpoint.lost_ranks)
    cause = (
        f"missing {numbered('rank', lost)}"
        if lost
        else f"the files of {numbered('rank', ranks)} lack tensors"
    )
    step = f" at step {checkpoint.step}" if checkpoint.step else ""
    return Problem(
        f"{cause}{step}: no other file has their shards of {some(tensors, 2)}",
        checkpoint.path,
        hint="copy those ranks' files here, or pick another --step",
        fault=Fault.MISSING_SHARDS,
    )


def require_seen(checkpoint: Checkpoint, needed: Sequence[str]) -> None:
    """Raise if any of its `unseen` tensors is needed."""
    if needed:
        ranks = {rank for name in needed for rank in checkpoint.unseen[name]}
        raise missing_shards(checkpoint, needed, ranks).error()
