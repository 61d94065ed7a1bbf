"""Every save in a folder, and whether each is whole."""

from dataclasses import replace

from stratckpt.checkpoint.checks.copies import CopyCheck
from stratckpt.checkpoint.counters import COUNTERS, global_step_of
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault
from stratckpt.forms.checking import ALLOWED_TO_BE_MISSING, SURVIVABLE, inspected
from stratckpt.forms.form import Save
from stratckpt.forms.registry import require_form
from stratckpt.options import Reading
from stratckpt.progress import Progress
from stratckpt.record.unfinished import unfinished_problem
from stratckpt.results.saves import SavedStep
from stratckpt.storage.location import Location


def list_saves(path: Location, reading: Reading) -> list[SavedStep]:
    """Every save of a run, the latest first. A damaged one is listed, and does not raise."""
    reading = replace(reading, step=None)
    states = [_state_of(save, reading) for save in require_form(path).saves(path, reading)]
    if all(state.global_step is not None for state in states):
        # The names of a resumed job's files may count from 1 again.
        states.sort(key=lambda state: state.global_step or 0, reverse=True)
    return states


def _state_of(save: Save, reading: Reading) -> SavedStep:
    step, global_step = save.step, None
    try:
        checkpoint = inspected(save.open(), reading)
        step, global_step = checkpoint.step or step, global_step_of(checkpoint)
        unfinished = unfinished_problem(checkpoint.path) if checkpoint.path.is_dir() else None
        problems = [*filter(None, [unfinished]), *checkpoint.problems]
        allowed = (*SURVIVABLE, *(ALLOWED_TO_BE_MISSING if reading.allow_missing else ()))
        fatal = [problem for problem in problems if problem.fault not in allowed]
        if not fatal:  # Files of different steps show only in their counters.
            counters = filter(None, map(checkpoint.tensors.get, COUNTERS))
            fatal = [
                problem
                for problem in CopyCheck(checkpoint, Workers()).problems(counters, Progress())
                if problem.fault is Fault.MIXED_STEPS
            ]
        is_whole, reason = not fatal, next((problem.text for problem in (*fatal, *problems)), "")
    except StratckptError as error:
        is_whole, reason = False, f"{error.where}: {error.message}".removeprefix(": ")
    except OSError as error:
        is_whole, reason = False, f"{error.filename}: {error.strerror}"
    return SavedStep(str(step) if step else None, save.restart, global_step, is_whole, reason)
