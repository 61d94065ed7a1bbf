"""Deriving the target that a user asks for: by a job, by degrees, or by a number of devices."""

from collections.abc import Collection
from functools import partial

from stratckpt.checkpoint.outline import Outline
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault
from stratckpt.jobs.constraints import with_fitting_shards
from stratckpt.jobs.job import Job, is_job
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.launching.choosing import choose
from stratckpt.launching.described import Described, deriver_for, note_device_count
from stratckpt.launching.fit import fit, require_fit
from stratckpt.options import Degrees, Reading, StrPath
from stratckpt.origin.evidence import Evidence
from stratckpt.origin.facts import origin_of
from stratckpt.placing.derive import Derived
from stratckpt.placing.inventory import Inventory
from stratckpt.placing.request import requested
from stratckpt.risks import Risk
from stratckpt.storage.location import Location, locate
from stratckpt.text import counted

_UNCHANGED = Degrees()
_OF_VALUES = (Fault.OTHER_ROW_ORDER, Fault.UNKNOWN_FIT)
"""Misfits that do not matter to a strategy, which holds no values."""


def read_target(
    to: StrPath | Degrees | None, devices: int | None
) -> Job | Location | Degrees | None:
    """What `--to`, the degrees and `--devices` ask for. A location is a strategy's."""
    if to is None:
        return None if devices is None else Degrees()
    if isinstance(to, Degrees):
        return to
    return Job.read(path) if is_job(path := locate(to)) else path


def derive_strategy(
    path: Location, reading: Reading, to: StrPath | Degrees, devices: int | None
) -> Derived:
    """The strategy that a run, a strategy or a job would have under another job or degrees."""
    target = read_target(to, devices)
    if not isinstance(target, Job | Degrees):
        raise StratckptError("a strategy is derived from degrees, or from a job's YAML", where=to)
    source = Described.read(path, reading)
    if isinstance(target, Job) and source.outline.parameters:
        origin = origin_of(source.outline, reading, source.evidence.job, source.evidence)
        problems = fit(source.outline, origin, target, resumes=False)
        require_fit((p for p in problems if p.fault not in _OF_VALUES), reading.accepted)
    derived = derive(source.outline, source.evidence, target, devices, accepted=reading.accepted)
    if derived.parallelism.trainer == "pynative":
        raise StratckptError(
            "the pynative trainer has no strategy files", hint="reshard the run itself"
        )
    return derived


def derive(
    source: Outline,
    evidence: Evidence,
    to: Job | Degrees | Parallelism,
    devices: int | None = None,
    *,
    batch: int | None = None,
    accepted: Collection[Risk] = (),
) -> Derived:
    """The layouts that a source's tensors have under a job, or under other degrees.

    Given `devices` and no degree, it chooses them, for the global `batch` or else the job's.
    Raises where the trainer could not launch them, and where weights would be cut on a guess.
    """
    deriver = deriver_for(source, evidence, _UNCHANGED if isinstance(to, Parallelism) else to)
    inventory = deriver.inventory
    if isinstance(to, Parallelism):
        derived = deriver.by_parallelism(to)
    elif to == _UNCHANGED and devices:
        nearest = partial(choose, devices, evidence.job, batch=batch, accepted=accepted)
        derived = deriver.agreed(lambda reading: nearest(Described(source, reading)))
    elif isinstance(to, Degrees):
        derived = deriver.agreed(lambda reading: _asked_for(to, devices, reading, inventory))
    else:
        if not to.trains:
            raise StratckptError("this job does not train, so it has other layouts", where=to.path)
        derived = deriver.by_parallelism(_launched_with(to, devices, inventory.layers.count))
    if inventory.is_for_launch:
        for guess in derived.guesses:
            Risk.GUESSED_LAYOUT.refuse(guess, accepted)
    if not inventory.job:  # With one, a launch rule refuses it.
        note_device_count(derived.parallelism)
    return derived


def _asked_for(
    degrees: Degrees, devices: int | None, source: Evidence, inventory: Inventory
) -> Parallelism:
    """The source's parallelism with these degrees, and with a shard size that they allow."""
    new = requested(source, degrees, inventory.layers.count, devices)
    if isinstance(degrees.opt_shard, int):
        return new
    return with_fitting_shards(new, inventory.counts, uses_muon=inventory.uses_muon)


def _launched_with(job: Job, devices: int | None, layers: int) -> Parallelism:
    """A job's parallelism. Raises where only its launcher knows whether the degrees take effect."""
    new, stated = job.parallelism(devices, layers), job.stated
    if devices is None and new.devices < stated.devices:
        raise StratckptError(
            f"it switches off its {stated.setting.degrees}, and a launcher may switch them on",
            where=job.path,
            hint=f"say whether it runs on {counted(new.devices, 'device')} or {stated.devices}: "
            f"--devices {new.devices} or --devices {stated.devices}",
        )
    return new
