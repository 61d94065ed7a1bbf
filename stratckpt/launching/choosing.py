"""Choosing the degrees for a number of devices: the nearest that fit and keep the global batch."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import islice

from stratckpt.core.limits import MAX_DEVICES
from stratckpt.errors import StratckptError
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.launching.described import Described
from stratckpt.launching.judging import Search, Trial
from stratckpt.options import Degrees
from stratckpt.risks import Risk
from stratckpt.text import counted

_ANY = Degrees()
_MAX_TRIALS = 20_000
"""How many settings are judged in each direction, in looking for other device counts."""


class NoSettingError(StratckptError):
    """No setting fits a number of devices. `nearest` has the counts below and above that do."""

    def __init__(self, message: str, nearest: tuple[int, ...], *, where: object, hint: str) -> None:
        super().__init__(message, where=where, hint=hint)
        self.nearest = nearest


def choose(
    devices: int,
    job: Job | None,
    source: Described | None = None,
    *,
    batch: int | None = None,
    fixed: Degrees = _ANY,
    accepted: Collection[Risk] = (),
) -> Parallelism:
    """The setting nearest the job's own that fits exactly `devices` and keeps the global batch.

    `source` is a save. It gives the shapes of a model that no table describes, and without a job
    the degrees to stay near. `batch` replaces the job's own. Raises `NoSettingError`.
    """
    search = Search.of(devices, job, source, batch=batch, fixed=fixed)
    # Only a YAML shows whether the model has the attention that cp needs.
    space = search.space if job else replace(search.space, may_grow=False)
    search = replace(search, space=space, may_guess=Risk.GUESSED_LAYOUT in accepted)
    if found := _first_fitting(search, _settings(search, devices, search.batch)):
        return found.parallelism
    raise _no_setting(search, devices)


def _settings(search: Search, devices: int, batch: int | None) -> list[Parallelism]:
    """The settings that allow exactly this batch, if one is given, nearest first."""
    space, counts = search.space, search.counts
    # Where the heads are unknown, only the job's own mp is sure to divide them.
    heads = space.fixed.mp or counts.kv_heads or counts.heads or space.own.mp
    found = space.settings(devices, batch=batch or 0, heads=heads)
    return sorted(
        (new for new in found if not batch or search.dealt(batch, new)), key=space.distance
    )


def _first_fitting(search: Search, settings: Iterable[Parallelism]) -> Trial | None:
    return next((trial for trial in map(search.judge, settings) if not trial.obstacle), None)


def _no_setting(search: Search, devices: int) -> NoSettingError:
    """The refusal, with its cause: the batch, or else what stops the nearest setting."""
    nearest = _nearest_counts(search, devices)
    flags = " or ".join(f"--devices {count}" for count in nearest)
    ways = [f"the nearest counts that work are {flags}"] if nearest else []
    message = f"no setting fits {counted(devices, 'device')}"
    settings = _settings(search, devices, None)
    if rebatched := _first_fitting(search, settings):
        message += f" and keeps the global batch of {search.batch}"
        ways.append(f"go on with another batch: --new-batch {rebatched.batch}")
    elif settings:
        closest = search.judge(settings[0])
        message += f". With {closest.parallelism.setting.degrees}, {closest.obstacle}"
    if search.job and not (search.counts.kv_heads or search.counts.heads):
        ways.append("state the model's heads, so that mp may grow")
    ways = ways or [f"`stratckpt infer degrees -v … --devices {devices}` says more"]
    where = search.job.path if search.job else ""
    return NoSettingError(message, nearest, where=where, hint="; or ".join(ways))


def _nearest_counts(search: Search, devices: int) -> tuple[int, ...]:
    """The nearest numbers of devices, below and above, for which a setting can be chosen."""
    least = search.fewest_devices
    most = min(max(4 * devices, 4 * least, 2 * search.space.own.devices, 64), MAX_DEVICES)
    nearest = []
    for counts in (range(devices - 1, least - 1, -1), range(max(devices + 1, least), most + 1)):
        allowed = filter(search.can_launch_on, counts)
        settings = (new for count in allowed for new in _settings(search, count, search.batch))
        if found := _first_fitting(search, islice(settings, _MAX_TRIALS)):
            nearest.append(found.parallelism.devices)
    return tuple(nearest)
