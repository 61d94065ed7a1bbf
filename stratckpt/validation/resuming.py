"""`validate JOB --resumes RUN`: whether a job, launched as it is, goes on from a run's save."""

from collections.abc import Iterator

from stratckpt.checkpoint.outline import Outline
from stratckpt.findings import Fault, Finding, Problem
from stratckpt.forms.history import History
from stratckpt.forms.opening import inspect_run
from stratckpt.jobs.job import Job
from stratckpt.launching.fit import fit, loading
from stratckpt.launching.sources import saved_job
from stratckpt.options import Reading
from stratckpt.origin.facts import origin_of
from stratckpt.storage.location import Location, locate
from stratckpt.validation.registry import finding_for


def resume_findings(
    job: Job, run: Location, reading: Reading, devices: int | None
) -> Iterator[Finding]:
    """What would go wrong if `job` resumed from `run`. Both have passed their own rules."""
    run = _copy_loaded_by(job, run, reading) or run
    source = Outline.of(inspect_run(run, reading))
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


def _copy_loaded_by(job: Job, run: Location, reading: Reading) -> Location | None:
    """The folder in which `resume` has resharded the run's save, if that is what `job` loads."""
    history = History.of(run, reading)
    if not (job.load_path and history.launches):
        return None
    save, loaded = history.id_of(history.chosen()), locate(job.load_path).resolve()
    copies = (start.path for start in history.place.copies.values() if start.copy_of == save)
    return next((copy for copy in copies if copy.resolve() in loaded.parents), None)
