"""`show --steps --stats`: read every save of a run, and find where training went wrong."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from math import hypot, isfinite, log
from typing import NamedTuple

from stratckpt.checkpoint.checks.finite import must_be_finite
from stratckpt.checkpoint.forward_order import in_forward_order
from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError
from stratckpt.forms.history import History
from stratckpt.forms.places import Save
from stratckpt.models import Model
from stratckpt.options import Reading
from stratckpt.progress import Progress
from stratckpt.results.saves import BadSave, Diagnosis, Jump, MeasuredStep
from stratckpt.storage.location import Location
from stratckpt.workflows.statistics import measure, selected
from stratckpt.workflows.steps import rows_of

_WEIGHT_JUMP, _STATE_JUMP = log(1.25), log(3)
"""The least change of a norm that is a jump. The optimizer's moments wander more than weights."""
_UNUSUAL = 4
"""How many times the largest of its neighbours a change must be."""
_NEIGHBOURS = 3


class _Figures(NamedTuple):
    """What is kept of one save."""

    save: Save
    norm: float
    not_finite: tuple[str, ...]
    norms: Mapping[str, float]
    """Of each weight and each tensor of optimizer state, if it is finite."""


def diagnose(
    path: Location, glob: str | None, reading: Reading, workers: Workers, progress: Progress
) -> Diagnosis:
    history = History.of(path, replace(reading, step=None))
    steps: list[MeasuredStep] = []
    read: list[_Figures] = []
    owners: dict[str, str] = {}
    for save, row in rows_of(history):
        if not row.whole:
            steps.append(MeasuredStep(**vars(row), finite=None, norm=None))
            continue
        run = history.open(save)
        owners |= run.owners
        read.append(figures := _figures(save, run, glob, reading, workers, progress))
        steps.append(MeasuredStep(**vars(row), finite=not figures.not_finite, norm=figures.norm))
    if not read:
        hint = "`stratckpt show RUN --steps` says what each lacks"
        raise StratckptError("none of its saves is whole", where=path, hint=hint)

    read.reverse()
    line = [one for one in read if not history.is_abandoned(one.save)]
    bad = next((one for one in (*line, *read) if one.not_finite), None)
    first_bad = bad and BadSave(bad.save.global_step, bad.save.name, bad.not_finite)
    jumps = _jumps([one for one in line if not one.save.is_copy], owners)
    return Diagnosis(path.public, tuple(steps), first_bad, tuple(jumps))


def _figures(
    save: Save,
    run: Checkpoint,
    glob: str | None,
    reading: Reading,
    workers: Workers,
    progress: Progress,
) -> _Figures:
    tensors = [tensor for tensor in selected(run, glob) if must_be_finite(tensor)]
    found = measure(run, tensors, reading, workers, progress)
    model = Model.from_names(run.names)
    trained = [one for one in found if _is_trained(run.tensors[one.name], model)]
    return _Figures(
        save,
        hypot(*(one.norm for one in trained if one.name not in run.owners)),
        tuple(in_forward_order((one.name for one in found if one.nan or one.inf), run.owners)),
        {one.name: one.norm for one in trained if not one.nan and not one.inf},
    )


def _is_trained(tensor: Tensor, model: Model | None) -> bool:
    """Whether a tensor is a weight or its state, and not a count or a setting."""
    weight = model.weight(tensor.name) if model else None
    return not weight.is_counter if weight else not tensor.is_scalar


def _jumps(saves: Sequence[_Figures], owners: Mapping[str, str]) -> list[Jump]:
    """The jumps in each tensor's norm over these saves, which come in the order of training."""
    found = []
    for name in in_forward_order({name for one in saves for name in one.norms}, owners):
        norms = [(n, x.norms[name]) for n, x in enumerate(saves) if _is_positive(x.norms.get(name))]
        changes = [abs(log(after) - log(before)) for (_, before), (_, after) in pairwise(norms)]
        for at in _outliers(changes, _STATE_JUMP if name in owners else _WEIGHT_JUMP):
            (_, before), (number, after) = norms[at : at + 2]
            found.append((number, Jump(saves[number].save.global_step, name, before, after)))
    return [jump for _, jump in sorted(found, key=lambda pair: pair[0])]


def _is_positive(norm: float | None) -> bool:
    return norm is not None and norm > 0 and isfinite(norm)


def _outliers(changes: Sequence[float], least: float) -> Iterator[int]:
    """Where a change is large, and far larger than those just before it.

    The first is compared with the calmest of those after it. So neither the steady growth of a
    tensor that began at zero, nor the way back from a spike, counts.

    >>> list(_outliers([0.7, 0.4, 0.3, 0.2], 0.2)), list(_outliers([0.01, 0.02, 1.5, 1.4], 0.2))
    ([], [2])
    """
    for at, change in enumerate(changes):
        before, after = changes[max(at - _NEIGHBOURS, 0) : at], changes[1:_NEIGHBOURS]
        usual = max(before) if before else min(after, default=least)
        if change >= least and change > _UNUSUAL * usual:
            yield at
