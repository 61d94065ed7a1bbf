"""The first steps of most commands: open what the user named."""

import os
from collections.abc import Collection
from contextlib import suppress

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.errors import warn
from stratckpt.findings import Fault, Problem, ProblemError
from stratckpt.forms.history import job_of
from stratckpt.forms.opening import inspect_run
from stratckpt.forms.own_job import job_of_launch, written_jobs
from stratckpt.forms.registry import has_weights
from stratckpt.jobs.job import Job, read_job
from stratckpt.models.comparing import differences
from stratckpt.options import Reading
from stratckpt.origin.evidence import evidence_of
from stratckpt.risks import Risk
from stratckpt.storage.location import Location
from stratckpt.strategy.loading import load_strategy
from stratckpt.strategy.model import Strategy
from stratckpt.text import some


def read_outline(path: Location, reading: Reading | None = None) -> Outline:
    """The outline of a strategy or a run. A run's faults only warn, so that it can be looked at."""
    if str(path) == os.devnull:  # How git names the other side of a new file.
        return Outline(Strategy(path, {}))
    if not has_weights(path):
        return Outline(load_strategy(path).require_sound())
    checkpoint = inspect_run(path, reading or Reading())
    if problems := [p for p in checkpoint.problems if p.fault is not Fault.MISSING_PARAMETER]:
        warn(f"{problems[0].file}: {problems[0].text}; `stratckpt validate` says more")
    return Outline.of(checkpoint)


def saved_job(path: Location, source: Outline, reading: Reading) -> Job | None:
    """The job that saved what was read at `path`: --config, or else the YAML that goes with it.

    One that was only found is passed over if it cannot have saved these layouts.
    """
    if (given := read_job(reading.config)) or not source.checkpoint:
        return given and _as_launched(given, source)
    if not (found := job_of(path, reading)):
        return None
    try:
        job = Job.read(found)
        evidence_of(source, job)
    except ProblemError as error:
        warn(f"passing over {found}: {error.message}")
        return None
    return job


def require_no_rival(job: Job, source: Checkpoint, accepted: Collection[Risk]) -> None:
    """Refuse to take `job` for a run's own, if a job.yaml with another model may have saved it.

    An import adds keys to the job.yaml that it writes, and the user's own YAML still lacks them.
    """
    if not (job.model and (file := next(iter(source.files), None))):
        return
    for rival in written_jobs(file.path, job):
        if rival.model and (found := differences(rival.model, job.model)):
            listed = some(list(map(str, found)), 4)
            message = f"{rival.path} saves here as {job.path} does, and has {listed}"
            hint = f"if that is the one that was launched, give --config {rival.path}"
            Risk.OTHER_MODEL.refuse(Problem(message, source.path, hint=hint), accepted)


def _as_launched(given: Job, source: Outline) -> Job:
    """The job that `resume` made of `given`, if its launch wrote the save and the two disagree."""
    file = next(iter(source.checkpoint.files), None) if source.checkpoint else None
    if not (path := file and job_of_launch(file.path)):
        return given
    own = Job.read(path)
    with suppress(ProblemError):
        evidence_of(source, given)
        if not (given.model and own.model and differences(given.model, own.model)):
            return given
    warn(f"taking {path} for --config, since that is what was launched")
    return own
