"""Whether the files at hand hold every shard."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from stratckpt.checkpoint.counters import GLOBAL_STEP
from stratckpt.checkpoint.model import Checkpoint, Placement
from stratckpt.core import names
from stratckpt.findings import Fault, Problem
from stratckpt.text import numbered, some


def with_coverage(checkpoint: Checkpoint, *, optimizer: bool) -> Checkpoint:
    """Leave out the optimizer's state if it is not wanted, and see whether the rest is there."""
    if not optimizer:
        known = checkpoint.names | {problem.item for problem in checkpoint.problems}
        state = {name for name in known if names.is_optimizer_state(name, known)}
        in_its_files = {*state, GLOBAL_STEP}
        checkpoint = replace(
            checkpoint,
            tensors={n: tensor for n, tensor in checkpoint.tensors.items() if n not in state},
            unseen={n: ranks for n, ranks in checkpoint.unseen.items() if n not in in_its_files},
            problems=[problem for problem in checkpoint.problems if problem.item not in state],
        )
    problem = coverage_problem(checkpoint)
    return replace(checkpoint, problems=[*checkpoint.problems, problem]) if problem else checkpoint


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
