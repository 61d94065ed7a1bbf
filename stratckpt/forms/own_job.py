"""Finding the YAML of the job that wrote a save."""

from collections.abc import Iterator
from contextlib import suppress

from stratckpt.errors import StratckptError
from stratckpt.forms.checkpoint2.files import iteration_number
from stratckpt.forms.launches import RECORD, launch_number
from stratckpt.forms.places import Save
from stratckpt.forms.ranks import NETWORK_FOLDER
from stratckpt.forms.saves import WEIGHTS_FOLDER
from stratckpt.jobs.job import Job
from stratckpt.options import JOB_FILE, YAML_SUFFIXES
from stratckpt.record.model import RECORD_FOLDER
from stratckpt.storage.listing import files_in
from stratckpt.storage.location import Location, locate, not_as_inputs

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
        above = _above(run)
        jobs = _jobs_in(run) or [job for job in _jobs_in(above) if _saves_in(job, run, above)]
        return jobs[0].path if len(jobs) == 1 else None
    return None


def job_of_launch(file: Location) -> Location | None:
    """The job of the launch of `resume` whose folder holds a weight file, if there is one."""
    folder = next(filter(launch_number, file.absolute().parents), None)
    return folder / JOB_FILE if folder and (folder / JOB_FILE).is_file() else None


def written_jobs(file: Location, beside: Job) -> Iterator[Job]:
    """The job.yaml of each output nearby that, if launched, saves where a weight file lies."""
    inner = (folder for folder in file.absolute().parents if folder.name in _INNER_FOLDERS)
    if file.store.is_remote or not (run := next((folder.parent for folder in inner), None)):
        return
    if any((folder / RECORD_FOLDER).is_dir() for folder in (run, beside.path.parent)):
        return  # The run, or the job that is named for it, is such an output itself.
    places = {_above(run).resolve(), beside.path.parent.resolve()}
    with suppress(OSError):
        for folder in sorted(folder for place in places for folder in place.folders()):
            with not_as_inputs():  # It may be this command's own output, from an earlier run.
                job = _read(folder / JOB_FILE) if (folder / RECORD_FOLDER).is_dir() else None
            if job and any(_saves_in(job, run, place) for place in places):
                yield job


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


def _saves_in(job: Job, run: Location, launched_from: Location) -> bool:
    """Whether a job's output folder is `run`."""
    stated = next(filter(None, map(job.config.get, _SAVING_KEYS)), _USUAL_OUTPUT)
    if not isinstance(stated, str) or "://" in stated:
        return False
    folder = locate(stated) if stated.startswith("/") else launched_from / stated
    return _run_of(folder).resolve() == run.resolve()
