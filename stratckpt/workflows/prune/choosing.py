"""Which saves `prune` keeps, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stratckpt.checkpoint.checks.finite import first_non_finite
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError
from stratckpt.findings import ProblemError
from stratckpt.forms.history import History
from stratckpt.forms.launches import launch_number
from stratckpt.forms.places import Save
from stratckpt.forms.saves import FileName
from stratckpt.jobs.job import Job
from stratckpt.jobs.loading import RESUMES
from stratckpt.options import JOB_FILE
from stratckpt.progress import Progress
from stratckpt.storage.location import Location, locate


@dataclass(frozen=True)
class Policy:
    """The saves that the user wants. With neither field, those are all on the current line."""

    keep_last: int | None = None
    keep_every: int | None = None

    def __post_init__(self) -> None:
        if self.keep_last is not None and self.keep_last < 0:
            raise StratckptError(f"--keep-last is {self.keep_last}; expected 0 or more")
        if self.keep_every is not None and self.keep_every < 1:
            raise StratckptError(f"--keep-every is {self.keep_every}; expected at least 1")


class Verdict(NamedTuple):
    save: Save
    kept: bool
    reason: str


def judge(history: History, policy: Policy, progress: Progress) -> list[Verdict]:
    """A verdict on each save, the latest first, and on a first launch's starting weights."""
    if not history.launches:
        history.require_saves()
    starts = [start for start in history.place.starts.values() if not start.copy_of]
    saves = [*history.saves, *(save for start in starts for save in start.saves)]
    if not (sound := _newest_sound(history, progress)):
        return [Verdict(save, True, "no save is known to be sound") for save in saves]
    newest = next(history.candidates())
    kept: dict[Save, str] = {}
    for save, reason in (
        *((save, "the newest sound save") for save in sound),
        *((save, f"{JOB_FILE} loads it") for save in _loaded(history, newest, saves)),
        *((save, "it may still be being written") for save in _unfinished(history, newest)),
        *_wanted(history, policy),
        *((x, "it is a link to another folder") for x in saves if _is_link(x, history.root)),
    ):
        kept.setdefault(save, reason)
    for save in list(_witnesses(history, list(kept))):
        kept.setdefault(save, "it shows which launch the strategy is of")
    return [Verdict(x, x in kept, kept.get(x) or _why_it_goes(x, history)) for x in saves]


def _newest_sound(history: History, progress: Progress) -> list[Save]:
    """The newest save that can be read and is finite.

    If that has only weights, the newest such save with optimizer state comes too.
    """
    known_bad = {name for launch in history.launches.values() for name in launch.not_finite}
    found: list[Save] = []
    for save in history.candidates():
        if save.name in known_bad:
            continue
        if found and not _has_state(save, history):
            continue
        checkpoint = history.open(save)
        if not first_non_finite(checkpoint, Workers(), progress):
            found.append(save)
            if checkpoint.has_optimizer_state:
                break
    return found


def _has_state(save: Save, history: History) -> bool:
    try:
        return history.inspect(save).has_optimizer_state
    except ProblemError:  # Its strategy is overwritten, so no job resumes from it as it is.
        return False


def _loaded(history: History, newest: Save, saves: Sequence[Save]) -> Iterator[Save]:
    """What the current job loads, and any earlier job that may still be running."""
    launched = history.place.launched
    paths = [folder.path / JOB_FILE for n, folder in launched.items() if n >= newest.launch]
    paths += [own] if not launched and (own := history.job_of(newest)) else []
    recorded = [launch.loaded for n, launch in history.launches.items() if n >= newest.launch]
    names = {loaded.text for loaded in recorded if loaded}
    for job in map(Job.read, paths):
        if not job.load_path:
            continue
        is_there = {path: _is_at(path, job, history.root) for path in _folders_of(saves)}
        there = [save for save in saves if is_there[save.path]]
        there = there or [save for save in saves if is_there[save.path.parent]]
        if isinstance(file_name := job.config.get(RESUMES), str):
            named = FileName.of(Location() / file_name)
            yield from (x for x in there if x.stored.named_step == named.step)
        elif len(there) == 1:
            yield from there
        else:  # The trainer takes the one that it saved last.
            yield from (x for x in there if x.name in names or _is_last_written(x))


def _folders_of(saves: Sequence[Save]) -> set[Location]:
    return {path for save in saves for path in (save.path, save.path.parent)}


def _is_at(path: Location, job: Job, root: Location) -> bool:
    """Whether a job's load path is `path`, or was before the run was moved or mirrored."""
    stated = str(job.load_path).rstrip("/")
    if path.resolve() in (locate(stated).resolve(), (job.path.parent / stated).resolve()):
        return True
    if root not in path.parents:
        return False
    inner = path.relative_to(root)
    is_in_launch = launch_number(root / inner.partition("/")[0]) is not None
    return stated.endswith(f"/{inner}" if is_in_launch else f"/{root.resolve().name}/{inner}")


def _is_last_written(save: Save) -> bool:
    is_last_launch = any(save.series is chain.series[-1] for chain in save.folder.chains)
    return is_last_launch and save.stored is next(save.series.finished(), None)


def _unfinished(history: History, newest: Save) -> Iterator[Save]:
    """The saves after the newest whole one that a running job may not have finished."""
    for save in history.saves[: history.saves.index(newest)]:
        is_finished = history.is_whole(save) and save.stored in save.series.finished()
        if save.launch >= newest.launch and not is_finished:
            yield save
    # A save that has only just begun has no counters to place it by.
    for save in history.saves:
        if save.launch >= newest.launch and save.stored is save.series.saves[0]:
            is_vouched = save.stored in save.series.finished()
            if not save.position or not (is_vouched or history.is_whole(save)):
                yield save


def _wanted(history: History, policy: Policy) -> Iterator[tuple[Save, str]]:
    """The saves that the options ask for. A copy counts only where its original is gone."""
    originals: set[str] = set()
    count = 0
    for save in history.saves:
        if history.is_abandoned(save):
            continue
        is_last = count < (policy.keep_last or 0)
        step, every = save.global_step, policy.keep_every
        is_multiple = bool(every and step and step % every == 0)
        if not (is_last or is_multiple or policy == Policy()):
            continue
        original = save.folder.copy_of.text if save.folder.copy_of else save.name
        if original not in originals and history.is_whole(save):
            originals.add(original)
            count += 1
            if is_last:
                yield save, f"one of the last {policy.keep_last}"
            else:
                yield save, f"a multiple of {every}" if is_multiple else "on the current line"


def _is_link(save: Save, root: Location) -> bool:
    return root.resolve() not in (real := save.path.resolve(), *real.parents)


def _witnesses(history: History, kept: Sequence[Save]) -> Iterator[Save]:
    """The last launch's newest save, wherever an earlier launch's are kept beside it.

    Without it, the strategy that both share would pass for the earlier launch's.
    """
    for chain in history.place.by_hand.chains:
        last, series = chain.series[-1], {save.series for save in kept if save.strategy}
        if last not in series and series.intersection(chain.series):
            yield chain.saves[last.saves[0]]


def _why_it_goes(save: Save, history: History) -> str:
    if save.folder in history.place.starts.values():
        return "a copy that no job loads now"
    return "abandoned" if history.is_abandoned(save) else "not asked for"
