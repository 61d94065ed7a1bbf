"""The checks that every form's headers go through, and which of their problems stop a command."""

from dataclasses import replace

from stratckpt.checkpoint.checks.coverage import with_coverage
from stratckpt.checkpoint.counters import EXTRAS, whole_number
from stratckpt.checkpoint.model import Checkpoint, Step
from stratckpt.errors import StratckptError, warn
from stratckpt.findings import Fault, Problem
from stratckpt.models.adapters import Factor
from stratckpt.options import Reading
from stratckpt.record.provenance import with_record
from stratckpt.storage.location import Location
from stratckpt.text import counted, some
from stratckpt.views.viewed import EXTRAS_TOPIC

_GAPS = (Fault.LOST_RANKS, Fault.MISSING_SHARDS)
ALLOWED_TO_BE_MISSING = (Fault.MISSING_PARAMETER, Fault.MISSING_PARTS)
SURVIVABLE = (Fault.LOST_RANKS, Fault.INCOMPLETE_STEP, Fault.DOUBTFUL_STEP)


def inspected(checkpoint: Checkpoint, reading: Reading, *, sample: bool = True) -> Checkpoint:
    """What a form has opened, with the checks and facts that are the same for every form."""
    checkpoint = with_coverage(checkpoint, optimizer=reading.optimizer)
    is_explained = any(
        p.fault not in (*SURVIVABLE, Fault.MISSING_PARAMETER) for p in checkpoint.problems
    )
    if not is_explained and not any(tensor.placements for tensor in checkpoint.tensors.values()):
        checkpoint = replace(
            checkpoint, problems=[no_tensors(checkpoint.path), *checkpoint.problems]
        )
    if checkpoint.step is None:
        epoch, step = (whole_number(checkpoint, name) for name in ("epoch_num", "step_num"))
        checkpoint = replace(checkpoint, step=None if step is None else Step(epoch or 0, step))
    checkpoint = _awaiting_adapters(checkpoint)
    return _with_recorded_extras(with_record(checkpoint, verify=reading.verify and sample))


def _awaiting_adapters(checkpoint: Checkpoint) -> Checkpoint:
    """Excuse a base that a LoRA job is to start from for lacking the adapters of its strategy."""
    absent = (p for p in checkpoint.problems if p.fault is Fault.MISSING_PARAMETER)
    factors = {problem.item for problem in absent if Factor.named(problem.item)}
    has_started = checkpoint.step not in (None, Step(0, 0))
    if not factors or has_started or any(map(Factor.named, checkpoint.tensors)):
        return checkpoint
    return replace(checkpoint, problems=[p for p in checkpoint.problems if p.item not in factors])


def require_usable(checkpoint: Checkpoint, reading: Reading, *, in_part: bool) -> None:
    """Raise for all that is wrong with the headers, and warn of what can be lived with."""
    problems = [p for p in checkpoint.problems if not in_part or p.item or p.fault not in _GAPS]
    survivable = (*SURVIVABLE, Fault.MISSING_PARTS) if reading.allow_missing else SURVIVABLE
    absent = [p for p in problems if p.fault is Fault.MISSING_PARAMETER]
    for problem in problems:
        if problem.fault in survivable:
            warn(f"{problem.file}: {problem.text}")
        elif problem.fault is not Fault.MISSING_PARAMETER:
            raise problem.error()
    if absent and not reading.allow_missing:
        raise StratckptError(
            f"the strategy lists {counted(len(absent), 'parameter')} that no weight file has: "
            f"{some([problem.item for problem in absent])}",
            where=checkpoint.path,
            hint=absent[0].hint,
        )


def no_tensors(path: Location) -> Problem:
    hint = "check that the job saved its weights, and not an empty selection of them"
    return Problem("it holds no tensors", path, hint=hint, fault=Fault.NO_TENSORS)


def _with_recorded_extras(checkpoint: Checkpoint) -> Checkpoint:
    """Take the extras from an output's record, where its form has no place for them."""
    kept = checkpoint.recorded.get(EXTRAS_TOPIC)
    if checkpoint.extras or not isinstance(kept, dict):
        return checkpoint
    extras = {name: kept[name] for name in EXTRAS if type(kept.get(name)) is int}
    return replace(checkpoint, extras=extras)
