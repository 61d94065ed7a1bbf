"""What `resume` is asked for, and where it looks for saves."""

import hashlib
import os.path
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from stratckpt.core.limits import MAX_DEVICES
from stratckpt.errors import StratckptError
from stratckpt.forms.history import History
from stratckpt.forms.launches import launch_folders, launch_roots, read_launch
from stratckpt.forms.places import PLACE_MARK
from stratckpt.forms.saves import WEIGHTS_FOLDER
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job
from stratckpt.jobs.loading import is_saver
from stratckpt.jobs.yaml_values import JobError
from stratckpt.options import Reading
from stratckpt.storage.location import Location, locate
from stratckpt.workflows.resume.notes import Notes

SAVE_PATH = "checkpoint.save_path"


@dataclass(frozen=True, kw_only=True)
class Request:
    job: Job
    devices: int
    sources: Sequence[Location]
    """Further places to look for saves."""
    reading: Reading
    skip_batches: int | None
    new_batch: int | None

    def __post_init__(self) -> None:
        for flag, count, least, most in (
            ("--devices", self.devices, 1, MAX_DEVICES),
            ("--skip-batches", self.skip_batches, 0, 2**31 - 1),
            ("--new-batch", self.new_batch, 1, 2**31 - 1),
        ):
            if count is not None and not least <= count <= most:
                raise StratckptError(f"{flag} is {count}; expected {least} to {most}")
        if not self.job.trains:
            raise JobError(self.job.config.problem(keys.RUN_MODE, "this job does not train"))
        streaming = f"{self.job.key('data_loader')}.streaming"
        if self.skip_batches and self.job.config.get(streaming):
            message = "streaming data goes on from a state of its own, so it cannot skip batches"
            raise JobError(self.job.config.problem(streaming, message, "leave out --skip-batches"))
        for place in self.sources:
            if not place.store.is_remote and not place.exists():  # It may be an unmounted disk.
                hint = "check the path; for a copy that has nothing yet, make the folder"
                raise StratckptError("--from names no such folder", where=place, hint=hint)

    @cached_property
    def root(self) -> Location:
        """The job's output folder, which holds every launch. As for the trainer, a relative one
        is in the working folder.
        """
        job, config = self.job, self.job.config
        key = keys.OUTPUT_DIR if job.trainer == "graph" else SAVE_PATH
        name = config.get(key) or ("./output" if job.trainer == "graph" else None)
        if not isinstance(name, str) or (root := folder_named(name)).store.is_remote:
            raise config.bad_value(key, "the folder on a disk in which the job saves")
        beside = job.path.parent / name
        if not name.startswith(("/", "~")) and not root.exists() and launch_folders(beside):
            message = f"there is no {root.absolute()}, but {beside} has this job's launches"
            hint = f"run this in {job.path.parent}, or make the path absolute"
            raise JobError(config.problem(key, message, hint))
        if root.exists() and not root.is_dir():
            raise JobError(config.problem(key, f"{root} is not a folder"))
        return root.resolve()

    @property
    def is_rollback(self) -> bool:
        """Whether saves that turn up after the chosen one are to be given up."""
        return (self.reading.step, self.skip_batches, self.new_batch) != (None, None, None)

    @cached_property
    def job_digest(self) -> str:
        """A digest that changes with any value of the job, but not with its comments."""
        return digest(self.job.config.values, self.job.model_keys)

    @property
    def line_digest(self) -> str:
        """A digest that is equal for two commands that ask for the same launch."""
        reading, places = self.reading, [str(place.resolve()) for place in self.sources]
        options = str(reading.step), self.skip_batches, self.new_batch, sorted(reading.accept)
        return digest(self.job_digest, self.devices, places, options)

    def history(self, *more: Location) -> History:
        """The saves as they are now: in the root, in the sources, and wherever else the job, or
        its last launch, had them.
        """
        records = map(read_launch, reversed(launch_folders(self.root).values()))
        loaded = Notes.of(next(filter(None, records), None)).in_place or ""
        borrowed = loaded.rpartition(PLACE_MARK)[0]
        places = [
            *self.sources,
            *more,
            *self.neighbours,
            *self.own_folders,
            *map(locate, filter(None, [borrowed])),
        ]
        return History(self.root, replace(self.reading, step=None), places)

    @property
    def neighbours(self) -> list[Location]:
        """Where the run's launches lay while it had the other trainer, if that is not the root."""
        run = self.root.parent if self.root.name == WEIGHTS_FOLDER else self.root
        return [root for root in launch_roots(run) if root != self.root]

    @property
    def own_folders(self) -> list[Location]:
        """Where the job saves if it is launched by hand, if that is not the usual place."""
        config = self.job.config
        callbacks = config.get(keys.CALLBACKS)
        savers = filter(is_saver, callbacks if isinstance(callbacks, list) else ())
        names = [config.get(SAVE_PATH), *(saver.get("directory") for saver in savers)]
        folders = [folder_named(name).resolve() for name in names if name and isinstance(name, str)]
        return [folder for folder in folders if folder != self.root / WEIGHTS_FOLDER]


def folder_named(name: str) -> Location:
    """A folder as a job's YAML names it."""
    return locate(os.path.expanduser(name))  # noqa: PTH111


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
