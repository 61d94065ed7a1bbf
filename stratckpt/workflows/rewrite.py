"""`reshard JOB -o FILE.yaml`: a job for other degrees or the other trainer, with no weights."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import gcd, lcm

from stratckpt.errors import StratckptError
from stratckpt.jobs import keys
from stratckpt.jobs.adapting import adapt, stated_batch_size
from stratckpt.jobs.constraints import with_fitting_shards
from stratckpt.jobs.job import Job
from stratckpt.jobs.learning_rate import schedule_keys
from stratckpt.jobs.loading import OLD_LOAD_PATH
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.launching.batching import BatchChoice
from stratckpt.launching.choosing import choose
from stratckpt.launching.switching import switched
from stratckpt.models import Trainer
from stratckpt.models.huggingface import CONFIG
from stratckpt.options import Degrees
from stratckpt.origin.evidence import Evidence
from stratckpt.placing.request import requested
from stratckpt.results.written import Written
from stratckpt.risks import Risk
from stratckpt.storage.location import Location, locate
from stratckpt.text import counted
from stratckpt.writing.safety import save_document


@dataclass(frozen=True)
class Change:
    """What is to be different in the new job."""

    degrees: Degrees
    devices: int | None
    trainer: Trainer | None
    new_batch: int | None
    accepted: Collection[Risk]

    def __post_init__(self) -> None:
        if self.degrees == Degrees() and not (self.devices or self.trainer or self.new_batch):
            hint = "give degrees such as --mp 2, --devices N, --trainer or --new-batch N"
            raise StratckptError("there is no target", hint=hint)
        for flag, count in (("--devices", self.devices), ("--new-batch", self.new_batch)):
            if count is not None and count < 1:
                raise StratckptError(f"{flag} is {count}; expected at least 1")
        if self.degrees.like or self.degrees.opt_exclude:
            message = "--like and --opt-exclude have no effect on a job alone"
            raise StratckptError(message, hint="leave them out")


def rewrite_job(job: Job, output: Location, change: Change, *, force: bool) -> Written:
    if not job.trains:
        raise StratckptError("this job does not train, so it has other layouts", where=job.path)
    devices = _own_devices(job, change)
    old = job.with_layers(job.degrees(devices), job.counts.layers)
    is_plain = change.degrees == Degrees() and not change.devices
    trainer = change.trainer or job.trainer
    moved = switched(job, trainer, devices, change.accepted, may_choose=is_plain)
    is_dp_open = _leaves_dp_open(job, change)
    new = _degrees(moved, old, change, is_dp_open=is_dp_open)
    batch = BatchChoice(new, None, None, change.new_batch, change.accepted)
    size, own = batch.size_for(moved, moved.counts), stated_batch_size(moved, new)
    result = adapt(moved, new, batch=size).require()
    if own and own != size and not moved.config.get(keys.BATCH_RAMP):
        result = result.with_keys(schedule_keys(moved.config, moved.trainer, own, size))
    _require_loadable(job, old, new, change.accepted)
    data = result.text.encode()
    save_document(output, data, force=force)
    count = "at least " * is_dp_open + counted(new.devices, "device")
    summary = f"{new.trainer} trainer, {count}, {new.setting}"
    return Written((output.public,), len(data), summary)


def _own_devices(job: Job, change: Change) -> int:
    """The old job's devices. A pynative job states no dp, so it is taken to have the new job's."""
    if job.trainer == "graph":
        return job.stated.devices
    if change.degrees.dp:
        return change.degrees.dp * job.stated.devices
    if not change.devices and change.trainer == "graph":
        message = "a job of the pynative trainer does not state its dp"
        raise StratckptError(message, where=job.path, hint="give --devices N or --dp N")
    return change.devices or job.fewest_devices


def _leaves_dp_open(job: Job, change: Change) -> bool:
    return job.trainer == "pynative" and not (change.devices or change.degrees.dp)


def _degrees(job: Job, old: Parallelism, change: Change, *, is_dp_open: bool) -> Parallelism:
    """The degrees that were given, over the job's own. --devices alone chooses them all."""
    if change.devices and change.degrees == Degrees():
        return choose(change.devices, job, batch=change.new_batch, accepted=change.accepted)
    layers = job.counts.layers
    own = job.with_layers(job.degrees(old.devices), layers)
    new = requested(Evidence(own, job.model, job), change.degrees, layers or 0, change.devices)
    if is_dp_open:  # It is checked on the fewest devices that its degrees allow.
        sharing = lcm(new.dense_shards or 1, new.opt_shard if isinstance(new.opt_shard, int) else 1)
        return replace(new, dp=lcm(sharing, new.ep // gcd(new.ep, new.mp * new.cp)))
    if isinstance(change.degrees.opt_shard, int):
        return new
    return with_fitting_shards(new, job.counts, uses_muon=job.uses_muon)


def _require_loadable(
    job: Job, old: Parallelism, new: Parallelism, accepted: Collection[Risk]
) -> None:
    """Refuse a job that would go on loading weights which were laid out for the old one."""
    if not job.load_path or (locate(job.load_path) / CONFIG).is_file():
        return
    reshards = (job.loading and job.loading.is_checkpoint2) or job.config.get(keys.RESHARDS_ON_LOAD)
    model = job.model
    # A loader moves no rows, and some fused weights group theirs by rank.
    weights = (one.weight for one in ((model and model.parameters()) or {}).values())
    moves_rows = old.mp != new.mp and any(
        model and model.holds(x.grouped_per_rank_when) for x in weights
    )
    is_alike = old.setting == new.setting and old.is_staged_like(new)
    if is_alike or (reshards and old.trainer == new.trainer and not moves_rows):
        return
    problem = job.config.problem(
        keys.LOAD_PATH if job.config.get(keys.LOAD_PATH) else OLD_LOAD_PATH,
        "the new job could not load these weights as they are",
        f"`stratckpt reshard {job.load_path} --config {job.path} … -o DIR` writes both",
    )
    Risk.MISSING_WEIGHTS.refuse(problem, accepted)
