"""A job under the other trainer, on degrees that this one can run."""

from collections.abc import Collection

from stratckpt.jobs.adapting import adapt
from stratckpt.jobs.job import Job
from stratckpt.jobs.translation import translated
from stratckpt.launching.choosing import choose
from stratckpt.models import Trainer
from stratckpt.risks import Risk


def switched(
    job: Job, trainer: Trainer, devices: int, accepted: Collection[Risk], *, may_choose: bool
) -> Job:
    """The job for `trainer` on `devices`, with its own degrees if those launch there.

    If they do not, and the user has named none, it gets the nearest that do. The pynative trainer
    has no pipeline for Qwen3, for one.
    """
    new = translated(job, trainer, devices=devices, accepted=accepted)
    if new is job or not may_choose or not adapt(new, new.parallelism(devices)).obstacles:
        return new
    return adapt(new, choose(devices, new, accepted=accepted)).require()
