"""`show --steps`: every save of a run, and whether each is whole."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from stratckpt.checkpoint.checks.copies import CopyCheck
from stratckpt.checkpoint.counters import COUNTERS
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError, warn
from stratckpt.findings import Fault, Problem, ProblemError
from stratckpt.forms.checking import ALLOWED_TO_BE_MISSING, SURVIVABLE
from stratckpt.forms.history import History
from stratckpt.forms.places import Save
from stratckpt.forms.registry import form_of_checkpoint
from stratckpt.forms.stored import Series
from stratckpt.options import Reading
from stratckpt.origin.evidence import evidence_of
from stratckpt.progress import Progress
from stratckpt.results.degrees import Setting
from stratckpt.results.saves import SavedStep
from stratckpt.storage.listing import each
from stratckpt.storage.location import Location

_ALWAYS_OPENED = 8
"""The newest saves are opened in full. An older one need only have the sizes of one that was."""


class _State(NamedTuple):
    is_whole: bool
    reason: str
    form: str
    setting: Setting | None = None


def list_saves(path: Location, reading: Reading) -> list[SavedStep]:
    """Every save of a run, the latest first. A damaged one is listed, and does not raise."""
    history = History.of(path, replace(reading, step=None))
    return [row for _, row in rows_of(history)]


def rows_of(history: History) -> Iterator[tuple[Save, SavedStep]]:
    """Each save with its description, the latest first."""
    history.require_saves()
    taken, saves = _taken(history), history.saves
    known: dict[tuple[Series, frozenset[tuple[object, int]]], _State] = {}
    all_sizes = each(_sizes, saves, history.root)
    for number, (save, sizes) in enumerate(zip(saves, all_sizes, strict=True)):
        key = save.series, frozenset(sizes.items())
        state = known.get(key) if number >= _ALWAYS_OPENED and save.position else None
        state = state or _state_of(save, history)
        if not state.reason:
            known[key] = state
        step = save.stored.step
        row = SavedStep(
            step=str(step) if step else None,
            restart=save.stored.restart,
            global_step=save.global_step,
            whole=state.is_whole,
            reason=state.reason,
            path=save.path.public,
            name=save.name,
            launch=save.launch,
            samples=save.samples,
            form=state.form,
            setting=state.setting,
            bytes=sum(sizes.values()),
            copy=save.is_copy,
            abandoned=history.is_abandoned(save),
            taken=save is taken and state.is_whole,
        )
        yield save, row


def _taken(history: History) -> Save | None:
    try:
        return history.chosen()
    except ProblemError as error:
        warn(f"no save is taken without --step: {error.message}")
        return None


def _sizes(save: Save) -> Mapping[object, int]:
    with suppress(FileNotFoundError):  # The trainer has just removed it.
        return save.stored.sizes()
    return {}


def _state_of(save: Save, history: History) -> _State:
    try:
        checkpoint = history.inspect(save)
        problems = checkpoint.problems
        fatal = _fatal_problems(checkpoint, history.reading)
    except StratckptError as error:
        reason = f"{error.where}: {error.message}".removeprefix(": ")
        return _State(False, reason, save.form.title)
    except OSError as error:
        return _State(False, f"{error.filename}: {error.strerror}", save.form.title)
    if not fatal and (flaw := history.flaw(save)):
        fatal = [replace(flaw, message=f"it {flaw.message}")]
    reason = next((problem.text for problem in (*fatal, *problems)), "")
    return _State(not fatal, reason, form_of_checkpoint(checkpoint).title, _setting(checkpoint))


def _fatal_problems(checkpoint: Checkpoint, reading: Reading) -> list[Problem]:
    allowed = (*SURVIVABLE, *(ALLOWED_TO_BE_MISSING if reading.allow_missing else ()))
    if fatal := [problem for problem in checkpoint.problems if problem.fault not in allowed]:
        return fatal
    # Files of different steps show only in their counters.
    counters = filter(None, map(checkpoint.tensors.get, COUNTERS))
    problems = CopyCheck(checkpoint, Workers()).problems(counters, Progress())
    return [problem for problem in problems if problem.fault is Fault.MIXED_STEPS]


def _setting(checkpoint: Checkpoint) -> Setting | None:
    """The degrees that a save's record or layouts show, unless they fit several."""
    with suppress(StratckptError):
        evidence = evidence_of(Outline.of(checkpoint))
        return None if evidence.rivals else evidence.parallelism.setting
    return None
