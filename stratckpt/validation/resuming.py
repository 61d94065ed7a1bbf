"""`validate JOB --resumes RUN`: whether a job, launched as it is, goes on from a run's save."""

from collections.abc import Iterator

from stratckpt.checkpoint.outline import Outline
from stratckpt.findings import Fault, Finding, Problem
from stratckpt.jobs.job import Job
from stratckpt.launching.fit import fit, loading
from stratckpt.launching.sources import saved_job
from stratckpt.options import Reading
from stratckpt.origin.facts import origin_of
from stratckpt.storage.location import Location
from stratckpt.validation.registry import finding_for


def resume_findings(
    job: Job, run: Location, source: Outline, reading: Reading, devices: int | None
) -> Iterator[Finding]:
    """What would go wrong if `job` resumed from `run`.

    `source` is the save that `run` gives. Both it and the job have passed their own rules.
    """
    origin = origin_of(source, reading, saved_job(run, source, reading))
    problems = fit(source, origin, job, resumes=origin.resumes)
    if not (origin.job or origin.model):
        message = "nothing shows the model that it was trained as, so the job's cannot be compared"
        hint = "give --config, the YAML that saved it"
        problems.append(Problem(message, run, hint=hint, fault=Fault.UNKNOWN_FIT))
    if all(problem.fault not in (Fault.OTHER_SHAPES, Fault.OTHER_NAMES) for problem in problems):
        if job.trainer == "pynative" and devices is None:
            devices = max(origin.parallelism.devices, job.fewest_devices)
        layers = len(origin.parallelism.layer_stages)
        new = job.with_layers(job.degrees(devices), job.counts.layers or layers)
        problems += loading.misfits(source, origin, job, new)
    return map(finding_for, problems)
