"""How to launch the job that an output is for: its job.yaml, or else the keys to set."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from stratckpt.errors import warn
from stratckpt.jobs import keys, loading
from stratckpt.jobs.adapting import adapt, stated_batch_size
from stratckpt.jobs.constraints import Counts
from stratckpt.jobs.degrees import cuts_nothing, degree_settings, is_parallel, needed_keys
from stratckpt.jobs.job import Job
from stratckpt.jobs.learning_rate import schedule_keys, schedule_sections
from stratckpt.jobs.loading import Loading
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.jobs.paths import absolute_path_keys
from stratckpt.launching.batching import BatchChoice
from stratckpt.launching.key_lines import KeyLines
from stratckpt.launching.skipping import cleared_keys, skip_keys
from stratckpt.options import JOB_FILE
from stratckpt.risks import Risk


@dataclass(frozen=True, kw_only=True)
class LaunchSettings:
    """What passes from the job that saved a run to the one that loads the output."""

    old: Parallelism
    new: Parallelism
    loading: Loading
    load_path: str
    resumes: bool
    counts: Counts = field(default_factory=Counts)
    """The sizes that the weights show, for a YAML that omits them."""
    batch_size: int | None = None
    """The saved global batch."""
    samples: int | None = None
    """How many the save was trained on."""
    skipped_samples: int = 0
    """How far its data ran ahead of those."""
    new_batch: int | None = None
    accepted: Collection[Risk] = ()
    model_keys: Mapping[str, Any] = field(default_factory=dict)
    """What the model's section must state."""
    output_dir: str | None = None
    more_keys: Mapping[str, Any] = field(default_factory=dict)
    """Dotted keys, which win over those for loading."""
    is_saved_job: bool = True
    """Whether the YAML is that of the old launch, and not one written for the new."""
    saved_job: Job | None = None

    def job(self, template: Job) -> Job:
        """The job to launch. Raises unless the trainer takes it, and it trains on as before."""
        template, choice = self._as_launched(template), self._batch_choice
        template = template.with_keys(self._sink_keys(template))
        loads = template.with_keys(self._model_keys | self._path_keys(template))
        loads = loads.with_keys(self._loading_keys(template) | dict(self.more_keys))
        size = choice.size_for(template, self.counts)
        samples = choice.samples or 0
        job = adapt(loads, self.new, batch=size, counts=self.counts, samples=samples).require()
        if self.new_batch:
            job = job.with_keys(self._schedule_keys(template, size))
        choice.require_position(job, self.skipped_samples)
        self._require_same_readers(job)
        job = job.with_keys(self._skip_keys(job, size))
        was_monitored = loading.has_health_monitor(template.config, template.trainer)
        if was_monitored and self.resumes and self.loading.is_checkpoint2:
            warn(f"{JOB_FILE} has the health monitor off, as it would load another save instead")
        return job

    def key_lines(self, *, with_degrees: bool, is_mcore: bool, knows_dp: bool = True) -> list[str]:
        """YAML for any job of this model, with remarks on what only its own file can show.

        Layouts do not tell dp from cp, so without `knows_dp` no batch is advised.
        """
        lines = KeyLines(self.old, self.new, self.counts)
        lines.add_loading(self.loading, self.load_path, resumes=self.resumes)
        if self.loading.cuts_on_load:
            remark = "not the old run's: the launch empties its strategy/"
            lines.add(keys.OUTPUT_DIR, self.output_dir or self._fresh_output("./output"), remark)
        for key, value in (self._model_keys | dict(self.more_keys)).items():
            lines.add(key, value)
        if with_degrees:
            lines.add_degrees(self.loading, is_mcore=is_mcore)
            lines.add_batch(self._batch_choice, knows_dp=knows_dp)
        return lines.spelled()

    @property
    def _batch_choice(self) -> BatchChoice:
        saved, samples = (self.batch_size, self.samples) if self.resumes else (None, None)
        if samples is not None and self.new.trainer == "pynative":  # Its saves count skips too.
            samples += self.skipped_samples
        return BatchChoice(self.new, saved, samples, self.new_batch, self.accepted)

    @property
    def _model_keys(self) -> keys.Keys:
        section = keys.KEYS[self.new.trainer]["model"]
        return {f"{section}.{name}": value for name, value in self.model_keys.items()}

    def _as_launched(self, template: Job) -> Job:
        """The job with the values that were in effect, where the trainer passes over its own.

        A launcher gives the degrees of a job that has them off. Only a parallel job accumulates.
        """
        if template.trainer != "graph":
            return template
        config, changes = template.config, {}
        degrees = self.old if self.is_saved_job else self.new
        if config.get(keys.USE_PARALLEL) is False or cuts_nothing(config):
            changes = needed_keys(config, degree_settings(degrees))
            changes |= {keys.USE_PARALLEL: True} if degrees.devices > 1 else {}
        job = template.with_keys(changes)
        if is_parallel(job.config, job.stated):
            return job
        return job.with_keys(needed_keys(config, [(keys.ACCUMULATION, 1, True)]))

    def _sink_keys(self, template: Job) -> keys.Keys:
        """Keep a job of several epochs in sink mode, once its saves count sunk steps as epochs."""
        config, saved = template.config, self.saved_job
        if not (self.resumes and saved and template.trainer == "graph"):
            return {}
        was_sunk = saved.trainer == "pynative" or saved.config.switch(keys.SINK_MODE, default=True)
        is_sunk = config.switch(keys.SINK_MODE, default=True)
        is_needed = was_sunk and not is_sunk and config.count(keys.EPOCHS) > 1
        return {keys.SINK_MODE: True, keys.SINK_SIZE: 1} if is_needed else {}

    def _path_keys(self, template: Job) -> keys.Keys:
        found = absolute_path_keys(template.config)
        if template.model_folder:
            found[keys.MODEL_FOLDER] = str(template.model_folder.resolve())
        return found

    def _loading_keys(self, template: Job) -> keys.Keys:
        config, new = template.config, self.new
        found = loading.loading_keys(
            self.loading, new.trainer, self.load_path, config, resumes=self.resumes
        )
        if new.trainer == "pynative":
            return found | ({"checkpoint.save_path": self.output_dir} if self.output_dir else {})
        if self.output_dir:
            found[keys.OUTPUT_DIR] = self.output_dir
        elif self.loading.cuts_on_load and new.devices > 1:
            found[keys.OUTPUT_DIR] = self._fresh_output(loading.output_folder(config))
        return found | loading.launch_keys(new, self.loading)

    def _skip_keys(self, job: Job, size: int) -> keys.Keys:
        if job.trainer != "graph" or not (self.resumes or self.is_saved_job):
            return {}
        if not self.resumes or self.samples is None:
            return cleared_keys(job)
        return skip_keys(job, self.samples, self.skipped_samples, size, self._batch_choice.risks)

    def _fresh_output(self, old: str) -> str:
        """An `output_dir` for a job that cuts on load, which first empties that one's strategy/."""
        return f"{old.rstrip('/')}_from_{PurePosixPath(self.load_path).name}"

    def _schedule_keys(self, template: Job, size: int) -> keys.Keys:
        """The schedule's lengths for a new batch, from the batch that they were written for."""
        config, saved = template.config, self._batch_choice.saved
        own = stated_batch_size(template, self.new) or saved
        if own in (None, size) or config.get(keys.BATCH_RAMP):  # A ramp's steps have no one batch.
            return {}
        old = self.saved_job
        is_inherited = size == saved if old is None else _schedule(old) == _schedule(template)
        written_for = (saved if is_inherited else None) or own or size
        return schedule_keys(config, template.trainer, written_for, size)

    def _require_same_readers(self, job: Job) -> None:
        key = f"{job.key('data_loader')}.streaming"
        if self.resumes and self.new.dp != self.old.dp and job.config.get(key):
            message = (
                "streaming data keeps its position for each rank, which cannot follow a new dp"
            )
            problem = job.config.problem(key, message, f"keep --dp {self.old.dp}")
            Risk.LOST_DATA_POSITION.refuse(problem, self.accepted)


def _schedule(job: Job) -> list[object]:
    return list(schedule_sections(job.config, job.trainer).values())
