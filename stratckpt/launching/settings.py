"""How to launch the job that an output is for: its job.yaml, or else the keys to set."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stratckpt.errors import warn
from stratckpt.jobs import keys
from stratckpt.jobs.batch import GlobalBatch
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.jobs.yaml_values import block_lines
from stratckpt.options import JOB_FILE
from stratckpt.results import FormName

_DATA_COLUMNS = 4
"""Megatron data has that many, unless it makes an attention mask."""


@dataclass(frozen=True, kw_only=True)
class Handover:
    """What passes from the job that saved a run to the one that loads the output."""

    old: Parallelism
    new: Parallelism
    form: FormName
    resumes: bool
    has_experts: bool
    batch_size: int | None
    """The saved job's global batch."""
    samples: int | None
    """How many it had trained on."""

    def job_text(self, job: Job, load_path: str) -> str:
        """The job's own text, with every key that the new launch needs."""
        config, new = job.config, self.new

        def unless_implied(entries: Iterable[tuple[str, Any, bool]]) -> keys.Keys:
            return {k: v for k, v, is_default in entries if not is_default or config.get(k)}

        changes = unless_implied(keys.degree_keys(new, has_experts=self.has_experts))
        changes |= (
            unless_implied(keys.batch_keys(batch, new)) if (batch := self._batch(job)) else {}
        )
        changes |= keys.loading_keys(
            self.form, new.trainer, load_path, config, resumes=self.resumes
        )
        if new.trainer == "graph":
            changes |= keys.mode_keys(new, config) | keys.launch_keys(new, self.form)
        if job.model_folder:
            changes[keys.MODEL_FOLDER] = str(job.model_folder.resolve())
        if keys.CHECKPOINT in changes:
            warn(
                f"{JOB_FILE} has its checkpoint: block switched off, since with it MindFormers "
                "loads only Checkpoint 2.0. Check the settings for saving"
            )
        if self.resumes and new.dp != self.old.dp and config.get(f"{keys.DATA_LOADER}.streaming"):
            warn("streaming data keeps its position for each rank, which cannot follow a new dp")
        is_per_stage = any(isinstance(x, list) for x in config.section(keys.RECOMPUTE).values())
        if is_per_stage and new.pp != job.stated.pp:
            warn(f"{JOB_FILE} has lists in {keys.RECOMPUTE}; check them for {new.pp} stages")
        return config.edited(keys.model_keys(config, new.trainer) | changes)

    def key_lines(
        self, load_path: str, options: keys.Keys, *, with_degrees: bool, is_mcore: bool
    ) -> list[str]:
        """YAML for any job of this model, with remarks on what only its own file can show."""
        old, new = self.old, self.new
        values = keys.loading_keys(self.form, new.trainer, load_path, None, resumes=self.resumes)
        remarks = {keys.CHECKPOINT: "a checkpoint: block would override these keys"}
        values |= {f"{keys.KEYS[new.trainer]['model']}.{name}": x for name, x in options.items()}
        if with_degrees:
            values |= self._degree_values()
        if with_degrees and new.trainer == "graph":
            values |= keys.launch_keys(new, self.form)
            if is_mcore and (new.dp != old.dp or old.devices == 1 < new.devices):
                values[keys.DATASET_STRATEGY] = [[new.dp, 1]] * _DATA_COLUMNS
                remarks[keys.DATASET_STRATEGY] = "a row for each column"
        is_rebatched = with_degrees and (new.dp, new.pp) != (old.dp, old.pp)
        if is_rebatched and self.resumes and self.batch_size:
            batch = self._nearest(GlobalBatch(old.dp), self.batch_size)
            values |= {key: value for key, value, _ in keys.batch_keys(batch, new)}
            remarks[keys.KEYS[new.trainer]["micro_size"]] = f"for a global batch of {batch.size}"
        elif is_rebatched and new.trainer == "graph" and new.pp > 1:
            values[keys.MICRO_BATCHES] = new.pp
            remarks[keys.MICRO_BATCHES] = "or more, to keep the global batch"
        return _commented(values, remarks)

    def _degree_values(self) -> keys.Keys:
        """Without the defaults that the old job is known to have had too."""
        before = keys.degree_keys(self.old, has_experts=self.has_experts)
        shown = {key for key, _, is_default in before if not is_default} | {keys.SHARDS_OPTIMIZER}
        own = keys.KEYS[self.new.trainer]
        shown |= {own[name] for name in ("dp", "mp", "pp", "cp") if name in own}
        is_old_unknown = self.old.devices == 1 < self.new.devices
        return {
            key: value
            for key, value, is_default in keys.degree_keys(self.new, has_experts=self.has_experts)
            if not is_default or is_old_unknown or key in shown
        }

    def _batch(self, job: Job) -> GlobalBatch | None:
        """None where the job's keys can stay."""
        new = self.new
        written = job.degrees(new.devices) if job.trainer == "graph" else new
        stated = keys.read_batch(job.config, written)
        own_size = keys.read_batch_size(job.config, written)
        size = (self.resumes and self.batch_size) or own_size
        is_same_pipeline = (written.dp, written.pp) == (new.dp, new.pp)
        if is_same_pipeline and stated.size == own_size == size:
            return None
        batch = self._nearest(stated, size)
        if is_same_pipeline and batch.size == size != own_size:
            warn(f"{JOB_FILE} keeps the saved global batch of {size}; {job.path} has {own_size}")
        return batch

    def _nearest(self, stated: GlobalBatch, size: int) -> GlobalBatch:
        new = self.new
        batch = stated.nearest(size, new)
        if batch.size != size:
            # The graph trainer skips whole steps, and the pynative one micro-batches.
            unit = batch.size if new.trainer == "graph" else batch.dp * batch.micro_size
            position = ""
            if self.resumes and self.samples is not None:
                position = (
                    f". The data resumes at sample {self.samples // unit * unit}, after "
                    f"{self.samples} were trained on; the schedule's lengths are not rescaled"
                )
            stages = f" and pp {new.pp}" * (new.pp > 1 and new.trainer == "graph")
            warn(
                f"dp {new.dp}{stages} cannot keep the global batch of {size}, so it becomes "
                f"{batch.size}{position}"
            )
        return batch


def _commented(values: keys.Keys, remarks: dict[str, str]) -> list[str]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        section = nested
        for step in sections:
            section = section.setdefault(step, {})
        section[name] = value
    starts = {f"{key.rpartition('.')[2]}: ": f"  # {text}" for key, text in remarks.items()}
    return [
        line + next((text for start, text in starts.items() if line.strip().startswith(start)), "")
        for line in block_lines(nested)
    ]
