"""Finding the YAML of the job that wrote a save."""

from contextlib import suppress

from stratckpt.errors import StratckptError
from stratckpt.forms.checkpoint2.files import iteration_number
from stratckpt.forms.launches import RECORD
from stratckpt.forms.places import Save
from stratckpt.forms.ranks import NETWORK_FOLDER
from stratckpt.forms.saves import WEIGHTS_FOLDER
from stratckpt.jobs.job import Job
from stratckpt.options import JOB_FILE, YAML_SUFFIXES
from stratckpt.storage.listing import files_in
from stratckpt.storage.location import Location, locate

_MOST_YAMLS = 32
"""A folder with more is a library of jobs, and says nothing of a run that lies in it."""
_SAVING_KEYS = "checkpoint.save_path", "output_dir"
_INNER_FOLDERS = WEIGHTS_FOLDER, NETWORK_FOLDER, "checkpoint_trainable"
_USUAL_OUTPUT = "output"


def own_job(save: Save) -> Location | None:
    """The job.yaml in a save's run, or else the one job in or beside the run that saves there.

    An earlier launch made by hand has none, since the file may have been edited for the next.
    """
    run = _run_of(save.folder.path)
    is_last = any(save.series is chain.series[-1] for chain in save.folder.chains)
    if not run.is_dir() or not (is_last or save.launch or (run / RECORD).is_file()):
        return None
    with suppress(StratckptError, OSError):  # The folder above may be closed to us.
        if _read(run / JOB_FILE):
            return run / JOB_FILE
        jobs = _jobs_in(run) or [job for job in _jobs_in(_above(run)) if _saves_in(job, run)]
        return jobs[0].path if len(jobs) == 1 else None
    return None


def _run_of(path: Location) -> Location:
    """The trainer's output folder, for a path that may name a part of it."""
    path = _above(path) if iteration_number(path.absolute()) is not None else path
    return _above(path) if path.absolute().name in _INNER_FOLDERS else path


def _above(path: Location) -> Location:
    return path.parent if path.name not in ("", "..") else path.resolve().parent


def _jobs_in(folder: Location) -> list[Job]:
    paths = files_in(folder, YAML_SUFFIXES)
    jobs = map(_read, paths if len(paths) <= _MOST_YAMLS else ())
    return [job for job in jobs if job and job.trains]


def _read(path: Location) -> Job | None:
    with suppress(StratckptError, OSError):
        return Job.read(path) if path.is_file() else None
    return None


def _saves_in(job: Job, run: Location) -> bool:
    """Whether a job's output folder is `run`, if it is launched from where its YAML lies."""
    stated = next(filter(None, map(job.config.get, _SAVING_KEYS)), _USUAL_OUTPUT)
    if not isinstance(stated, str) or "://" in stated:
        return False
    folder = locate(stated) if stated.startswith("/") else job.path.parent / stated
    return _run_of(folder).resolve() == run.resolve()
