"""The first steps of most commands: open what the user named."""

import os

from stratckpt.checkpoint.outline import Outline
from stratckpt.errors import warn
from stratckpt.findings import Fault, ProblemError
from stratckpt.forms.history import job_of
from stratckpt.forms.opening import inspect_run
from stratckpt.forms.registry import has_weights
from stratckpt.jobs.job import Job, read_job
from stratckpt.options import Reading
from stratckpt.origin.evidence import evidence_of
from stratckpt.storage.location import Location
from stratckpt.strategy.loading import load_strategy
from stratckpt.strategy.model import Strategy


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
    if reading.config or not source.checkpoint or not (found := job_of(path, reading)):
        return read_job(reading.config)
    try:
        job = Job.read(found)
        evidence_of(source, job)
    except ProblemError as error:
        warn(f"passing over {found}: {error.message}")
        return None
    return job
