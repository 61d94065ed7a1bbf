"""What would spoil a resume from a run that stratckpt itself can read in full."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from stratckpt.checkpoint.counters import COUNTERS
from stratckpt.checkpoint.model import Checkpoint, Placement
from stratckpt.core import names
from stratckpt.findings import Fault, Problem
from stratckpt.text import counted, some
from stratckpt.weights.safetensors import REDUNDANCY_KEY

_MOMENTS = [("adam_m", "adam_v"), ("exp_avg", "exp_avg_sq"), ("moment1", "moment2")]
_PARTNERS = dict(_MOMENTS) | {second: first for first, second in _MOMENTS}


def lacking_ranks(checkpoint: Checkpoint) -> Iterator[Problem]:
    """Ranks whose files lack tensors, in a run that was not saved with redundancy removed."""
    users: dict[Placement, list[str]] = defaultdict(list)
    for name, tensor in checkpoint.tensors.items():
        if not names.is_per_rank(name) and (tensor.has_layout or name in COUNTERS):
            for placement in tensor.placements:
                users[placement].append(name)
    file_of = {rank: file for file, rank in checkpoint.files.items()}
    flags = {file.index.metadata.get(REDUNDANCY_KEY) for file in checkpoint.files}
    if "True" in flags or ("False" not in flags and _is_mostly_stored_once(users)):
        return
    lacked: dict[int, list[str]] = defaultdict(list)
    for placement, tensors in users.items():
        for rank, file in zip(placement.ranks, placement.files, strict=True):
            if not file and rank in file_of and placement.is_complete:
                lacked[rank] += tensors
    for rank, tensors in sorted(lacked.items()):
        yield Problem(
            f"rank {rank} lacks {counted(len(tensors), 'tensor')} that its replicas have: "
            f"{some(sorted(tensors, key=names.natural_order))}",
            file_of[rank].path,
            hint="`stratckpt reshard` to the run's own strategy writes every rank in full",
            fault=Fault.INCOMPLETE_RANK,
        )


def partial_optimizer_state(checkpoint: Checkpoint) -> Iterator[Problem]:
    """State that the strategy lists or that a moment's partner implies, and that no file has."""
    present = checkpoint.tensors.keys() | checkpoint.unseen.keys()
    present |= {problem.item for problem in checkpoint.problems}
    state = {name for name in checkpoint.owners if not names.is_accumulator(name)}
    stored = {_prefix(name) for name in state & present}
    listed = {name for name in state if {_prefix(name), _PARTNERS.get(_prefix(name))} & stored}
    implied = {
        f"{partner}.{name.partition('.')[2]}"
        for name in state & present
        if (partner := _PARTNERS.get(_prefix(name))) in stored
    }
    absent = (name for name in (listed | implied) - present if name.partition(".")[2] in present)
    if lacked := sorted(absent, key=names.natural_order):
        yield Problem(
            f"it has optimizer state, but lacks {counted(len(lacked), 'tensor')} of it: "
            f"{some(lacked)}",
            checkpoint.path,
            hint="pick another --step, or start from the weights alone with --no-optimizer",
            fault=Fault.PARTIAL_OPTIMIZER_STATE,
        )


def _prefix(name: str) -> str:
    return name.partition(".")[0]


def _is_mostly_stored_once(users: dict[Placement, list[str]]) -> bool:
    """A .ckpt does not say whether redundancy was removed, so its copies are counted."""
    is_once: Counter[bool] = Counter()
    for placement, tensors in users.items():
        if placement.layout.shards < len(placement.ranks):
            for copies in filter(None, placement.copies):
                is_once[len(copies) == 1] += sum(name not in COUNTERS for name in tensors)
    return is_once[True] >= is_once[False]
