"""The folder of the launch that is being prepared."""

from dataclasses import dataclass

from stratckpt.errors import StratckptError
from stratckpt.forms.launches import (
    RECORD,
    START,
    Launch,
    last_launch,
    launch_folder,
    launch_folders,
)
from stratckpt.forms.saves import WEIGHTS_FOLDER
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job
from stratckpt.jobs.loading import is_saver
from stratckpt.options import JOB_FILE
from stratckpt.storage.location import Location
from stratckpt.workflows.resume.request import SAVE_PATH, Request


@dataclass(frozen=True)
class LaunchFolder:
    path: Location

    @classmethod
    def next(cls, request: Request) -> "LaunchFolder":
        """The one after the last that has a record, here or in a mirror that this may be copied to.

        It may hold what a killed command had written.
        """
        number = max(map(last_launch, (request.root, *request.sources, *request.neighbours))) + 1
        for later, folder in launch_folders(request.root).items():
            if later >= number and cls(folder).has_saved:
                raise StratckptError(
                    f"it holds saves, but no {RECORD} to say what they went on from",
                    where=folder,
                    hint="restore that file; or move the folder away, and name it with --from",
                )
        return cls(launch_folder(request.root, number))

    @property
    def job(self) -> Location:
        return self.path / JOB_FILE

    @property
    def start(self) -> Location:
        return self.path / START

    @property
    def has_saved(self) -> bool:
        """Whether a trainer has begun to save here. Another launch would then write over that."""
        saves = self.path / WEIGHTS_FOLDER
        return bool(saves.files()) or any(folder.files() for folder in saves.folders())

    def saving_here(self, job: Job) -> Job:
        """The job, with every key that says where it saves turned to this folder."""
        saves, config = str(self.path / WEIGHTS_FOLDER), job.config
        if job.trainer == "pynative":
            return job.with_keys({SAVE_PATH: saves})
        changes: keys.Keys = {keys.OUTPUT_DIR: str(self.path)}
        if config.get(SAVE_PATH):
            changes[SAVE_PATH] = saves
        if isinstance(callbacks := config.get(keys.CALLBACKS), list):
            changes[keys.CALLBACKS] = [
                {k: x for k, x in one.items() if k != "directory"} if is_saver(one) else one
                for one in callbacks
            ]
        return job.with_keys(changes)

    def discard_start(self) -> None:
        """Remove a copy that no launch was given: one that was killed, or that met a NaN."""
        _remove(self.start)

    def publish(self, job_text: str, record: Launch) -> None:
        """Write the job, and then the record, which makes the launch count."""
        self.job.write(job_text.encode())
        (self.path / RECORD).write(record.encoded())


def _remove(folder: Location) -> None:
    if folder.is_dir() and folder.resolve() == folder:  # A link may lead anywhere.
        for inner in folder.folders():
            _remove(inner)
        for path in (*folder.files(), folder):
            path.remove()
