"""The functions that look at a run's saves."""

from stratckpt.api import DEFAULTS, SILENT
from stratckpt.checkpoint.workers import Workers
from stratckpt.options import Reading, StrPath
from stratckpt.progress import Progress
from stratckpt.results.saves import Diagnosis, Pruned, SavedStep, Statistics
from stratckpt.storage.location import locate
from stratckpt.workflows import command


@command
def list_steps(run: StrPath, *, reading: Reading = DEFAULTS) -> list[SavedStep]:
    """What `show --steps` prints: every save, the latest first, and whether it is whole."""
    from stratckpt.workflows.steps import list_saves

    return list_saves(locate(run), reading)


@command
def statistics(
    run: StrPath,
    *,
    param: str | None = None,
    reading: Reading = DEFAULTS,
    jobs: int | None = None,
    memory: int | None = None,
    progress: Progress = SILENT,
) -> Statistics:
    """What `show --stats` prints: each tensor's range, norm, and NaN and infinity counts."""
    from stratckpt.workflows.statistics import statistics

    return statistics(locate(run), param, reading, Workers(memory, jobs), progress)


@command
def diagnose(
    run: StrPath,
    *,
    param: str | None = None,
    reading: Reading = DEFAULTS,
    jobs: int | None = None,
    memory: int | None = None,
    progress: Progress = SILENT,
) -> Diagnosis:
    """What `show --steps --stats` prints: each save's norm, and where training went wrong."""
    from stratckpt.workflows.diagnosis import diagnose

    return diagnose(locate(run), param, reading, Workers(memory, jobs), progress)


@command
def prune(
    run: StrPath,
    *,
    keep_last: int | None = None,
    keep_every: int | None = None,
    yes: bool = False,
    reading: Reading = DEFAULTS,
    progress: Progress = SILENT,
) -> Pruned:
    """Thin a run's saves across its launches. Nothing is removed without `yes`."""
    from stratckpt.workflows.prune import Policy, prune

    return prune(locate(run), Policy(keep_last, keep_every), reading, progress, yes=yes)
