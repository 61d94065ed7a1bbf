"""Checking a job's YAML, by itself and against what it is said to have saved."""

from collections.abc import Iterator
from dataclasses import replace

from stratckpt.checkpoint.outline import Outline
from stratckpt.findings import Fault, Finding, Problem, ProblemError
from stratckpt.jobs.job import Job
from stratckpt.options import Reading
from stratckpt.storage.location import Location
from stratckpt.validation.registry import finding_for
from stratckpt.validation.rules.jobs import READING, Unread, launch_findings


def job_findings(path: Location, devices: int | None) -> Iterator[Finding]:
    """What would stop the job at `path` from launching."""
    try:
        job = Job.read(path)
    except ProblemError as error:
        yield from READING.findings(Unread(file=error.problem))
        return
    try:
        yield from list(launch_findings(job, devices))
    except ProblemError as error:
        yield from READING.findings(Unread(value=error.problem))


def authorship_findings(saved: Outline, job: Job) -> Iterator[Finding]:
    """The signs that `job` is not the one that saved these layouts."""
    # These are slow to import, and most calls have no --config.
    from stratckpt.launching.fit import fit
    from stratckpt.origin.facts import origin_of

    try:
        misfits = fit(saved, origin_of(saved, Reading(), job), job, resumes=False)
    except ProblemError as error:
        problems = [error.problem]
    else:
        hint = "--config takes the job that saved it"
        problems = [
            Problem(f"this job is for another model: {misfit.text}", job.path, hint=hint)
            for misfit in misfits
            if misfit.fault in (Fault.OTHER_SHAPES, Fault.MISSING_WEIGHTS, Fault.DROPPED_TENSORS)
        ]
    return (finding_for(replace(problem, fault=Fault.OTHER_JOB)) for problem in problems)
