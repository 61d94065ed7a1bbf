"""`prune`: decide which of a run's saves to keep, and then remove the others."""

from contextlib import nullcontext
from dataclasses import replace

from stratckpt.errors import StratckptError
from stratckpt.forms.checkpoint2.files import iteration_number
from stratckpt.forms.history import History
from stratckpt.forms.launches import LOCK, last_launch, launch_number, launch_roots
from stratckpt.forms.saves import WEIGHTS_FOLDER
from stratckpt.options import Reading
from stratckpt.progress import Progress
from stratckpt.results.saves import Pruned, PrunedSave
from stratckpt.storage.listing import each
from stratckpt.storage.location import Location
from stratckpt.storage.locks import exclusive
from stratckpt.workflows.prune.choosing import Policy, Verdict, judge
from stratckpt.workflows.prune.removing import remove

__all__ = ["Policy", "prune"]


def prune(
    path: Location, policy: Policy, reading: Reading, progress: Progress, *, yes: bool
) -> Pruned:
    path.status()
    if not path.is_dir():
        raise StratckptError("this is a file", where=path, hint="give the job's output folder")
    _require_whole_run(path)
    root = (launch_roots(path) or [path])[0]
    # A `resume` that ran meanwhile could load a save that is about to go.
    with exclusive(root / LOCK) if yes else nullcontext():
        path.store.refresh()
        history = History(root, replace(reading, step=None))
        verdicts = [one for one in judge(history, policy, progress) if one.save.stored.files()]
        rows = tuple(each(_row, verdicts, path))
        if yes:
            remove(history, verdicts, progress)
    return Pruned(path.public, rows, dry_run=not yes)


def _row(verdict: Verdict) -> PrunedSave:
    save, kept, reason = verdict
    size = sum(save.stored.sizes().values())
    return PrunedSave(save.name, save.path.public, save.global_step, size, kept, reason)


def _require_whole_run(path: Location) -> None:
    """Refuse a part of a folder of launches, since a later launch may load from it."""
    inner = path.resolve()
    if last_launch(inner):
        return
    for outer in inner.parents[:3]:
        is_part = inner.name == WEIGHTS_FOLDER or launch_number(inner) or iteration_number(inner)
        if is_part and last_launch(outer):
            raise StratckptError(
                "this is only a part of a run, and another of its launches may load from it",
                where=path,
                hint=f"give the whole run: `stratckpt prune {outer}`",
            )
        if not is_part and launch_number(outer) is None:
            return
        inner = outer
