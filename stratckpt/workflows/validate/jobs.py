"""Checking a job's YAML."""

from collections.abc import Iterator

from stratckpt.findings import Finding, ProblemError
from stratckpt.jobs.job import Job
from stratckpt.storage.location import Location
from stratckpt.workflows.validate.rules.jobs import LAUNCH, READING, Launch, Unread


def job_findings(path: Location, devices: int | None) -> Iterator[Finding]:
    try:
        job = Job.read(path)
    except ProblemError as error:
        yield from READING.findings(Unread(file=error.problem))
        return
    try:
        launch = Launch.of(job, devices)
        yield from list(LAUNCH.findings(launch)) if job.trains else ()
    except ProblemError as error:
        yield from READING.findings(Unread(value=error.problem))
