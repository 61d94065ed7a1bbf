"""The user's job, fitted to the devices that there are this time."""

from collections.abc import Collection

from stratckpt.jobs import keys
from stratckpt.jobs.adapting import adapt, stated_batch_size
from stratckpt.jobs.config import BASES
from stratckpt.jobs.job import Job
from stratckpt.jobs.learning_rate import schedule_keys
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.jobs.yaml_values import block_lines
from stratckpt.launching.choosing import choose
from stratckpt.launching.described import Described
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


def _standing_alone(job: Job) -> Job:
    """The job with its bases merged in, so that a later edit of those cannot change a launch."""
    if not job.config.bases:
        return job
    values = {key: value for key, value in job.config.values.items() if key != BASES}
    return Job.from_text(job.path, "".join(f"{line}\n" for line in block_lines(values)))
