"""How a launch starts from a checkpoint: where it lies if it fits, and else from a copy."""

from dataclasses import dataclass, replace

from stratckpt.checkpoint.checks.finite import first_non_finite
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.forms.places import Save
from stratckpt.jobs.job import Job
from stratckpt.jobs.loading import RESUMES
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.launching.target import Writing
from stratckpt.options import Reading
from stratckpt.risks import Risk
from stratckpt.storage.location import Location
from stratckpt.views.viewed import Viewed
from stratckpt.workflows.preparing import Prepared, prepare
from stratckpt.workflows.reshard import write_prepared
from stratckpt.writing.sequence import Execution


@dataclass(frozen=True)
class Start:
    """A launch that is ready to be recorded."""

    job: Job
    parallelism: Parallelism
    batch_size: int
    in_place: Save | None = None
    """The save that it loads, if that was not copied."""
    is_copied: bool = False


@dataclass(frozen=True)
class Takeover:
    """A checkpoint, and the job that is to take it up."""

    save: Save
    prepared: Prepared
    reading: Reading
    writing: Writing

    @classmethod
    def of(
        cls, save: Save, source: Checkpoint, viewed: Viewed, reading: Reading, writing: Writing
    ) -> "Takeover":
        """Prepare a save for its new job. Raises for whatever `reshard` would refuse."""
        # The copy goes into the run's folder, which must not count as inside its source.
        source = replace(source, path=save.path)
        return cls(save, prepare(source, viewed, reading, writing), reading, writing)

    def in_place(self, execution: Execution) -> Start | None:
        """The launch that loads the save where it lies. None if it needs a copy."""
        save = self.save
        if save.path.store.is_remote or save.form is not self.prepared.target.form:
            return None
        # Told only to resume, the trainer would pick among the saves in the folder by itself.
        is_named = save.file_name and self.prepared.viewed.origin.resumes
        job = self._job(save.path, {RESUMES: save.file_name} if is_named else {})
        source = self.prepared.source
        if not self.prepared.loads_as_is(job):
            return None
        if save.form.why_not_loaded(save.path, source, save.file_name):
            return None
        self._require_finite(execution)
        return replace(self._start(job), in_place=save)

    def copied(self, folder: Location, execution: Execution) -> Start:
        """Reshard into `folder`, which looks for NaNs on the way."""
        if execution.dry_run:
            self._require_finite(execution)
        write_prepared(self.prepared, folder, self.reading, self.writing, execution)
        job = self._job(self.prepared.target.form.load_path(folder), {})
        return replace(self._start(job), is_copied=True)

    def _job(self, load_path: Location, more_keys: dict[str, object]) -> Job:
        launch = self.prepared.launch
        job = launch.job(str(load_path.resolve()), more_keys) if launch else None
        assert job, "a job that fits the tensors was given"
        return job

    def _start(self, job: Job) -> Start:
        parallelism = self.prepared.placed.parallelism
        return Start(job, parallelism, job.batch_size(parallelism))

    def _require_finite(self, execution: Execution) -> None:
        source = self.prepared.source
        if problem := first_non_finite(source, execution.workers, execution.progress):
            Risk.NOT_FINITE.refuse(problem, self.reading.accepted)
