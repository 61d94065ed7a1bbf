"""The user's job, fitted to the devices that there are this time."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from stratckpt.checkpoint.counters import BATCH_SIZE, whole_number
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.errors import StratckptError
from stratckpt.jobs import keys
from stratckpt.jobs.adapting import adapt, stated_batch_size
from stratckpt.jobs.batch import nearest_sizes
from stratckpt.jobs.config import BASES
from stratckpt.jobs.job import Job
from stratckpt.jobs.learning_rate import schedule_keys
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.jobs.yaml_values import block_lines
from stratckpt.launching.choosing import choose
from stratckpt.launching.described import Described
from stratckpt.origin.evidence import evidence_of
from stratckpt.risks import Risk


def fitted(
    job: Job,
    devices: int,
    source: Described | None,
    *,
    batch_size: int | None,
    is_new_batch: bool,
    accepted: Collection[Risk],
) -> tuple[Job, Parallelism]:
    """The job on the nearest degrees that use `devices`, with this global batch or else its own.

    For a batch that the user has asked for, the schedule is made to cover the same samples.
    """
    job = _standing_alone(job)
    new = choose(devices, job, source, batch=batch_size, accepted=accepted)
    moved = adapt(job, new, batch=batch_size).require()
    own = stated_batch_size(job, new)
    if is_new_batch and own and batch_size and not job.config.get(keys.BATCH_RAMP):
        moved = moved.with_keys(schedule_keys(job.config, job.trainer, own, batch_size))
    return moved, new


def as_it_saved(job: Job, source: Checkpoint) -> Job | None:
    """The job with the degrees that a checkpoint shows, since its own may have been edited.

    None if the other trainer saved it.
    """
    outline = Outline.of(source)
    with suppress(StratckptError):
        evidence_of(outline, job)
        return job
    shown = evidence_of(outline)
    if shown.parallelism.trainer != job.trainer:
        return None
    if shown.rivals:
        return job  # To be refused: no one reading of the layouts can stand in for it.
    dp, cp = shown.parallelism.dp // shown.shown_cp, shown.parallelism.cp * shown.shown_cp
    degrees = replace(shown.parallelism, dp=dp, cp=cp)
    batch_size = whole_number(source, BATCH_SIZE) or stated_batch_size(job, degrees) or 1
    return adapt(job, degrees, batch=nearest_sizes(batch_size, degrees)[0]).job


def _standing_alone(job: Job) -> Job:
    """The job with its bases merged in, so that a later edit of those cannot change a launch."""
    if not job.config.bases:
        return job
    values = {key: value for key, value in job.config.values.items() if key != BASES}
    return Job.from_text(job.path, "".join(f"{line}\n" for line in block_lines(values)))
