"""Judging the settings for a number of devices.

`placing.search` lists the degrees. A setting fits if it divides the model, stays within a device's
memory and passes the trainer's launch rules.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from stratckpt.checkpoint.counters import BATCH_SIZE, whole_number
from stratckpt.core.devices import CLUSTER_SIZES, is_cluster_size
from stratckpt.core.limits import MAX_DEVICES
from stratckpt.errors import StratckptError
from stratckpt.jobs.adapting import adapt, dealt_batch, stated_batch_size, written_degrees
from stratckpt.jobs.batch import GlobalBatch, nearest_sizes
from stratckpt.jobs.constraints import Counts, obstacles, with_fitting_shards
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.jobs.yaml_values import JobError
from stratckpt.launching.described import Described, deriver_for, deriver_of, note_device_count
from stratckpt.launching.memory import memory_limit, too_much, training_of
from stratckpt.options import Degrees
from stratckpt.placing.derive import Deriver
from stratckpt.placing.memory import Sizer, Training
from stratckpt.placing.search import Space
from stratckpt.results.degrees import Candidate, Memory, Sizing

_ANY = Degrees()


@dataclass(frozen=True)
class Trial:
    """One setting, as it was judged."""

    parallelism: Parallelism
    batch: int | None = None
    memory: Memory | None = None
    obstacle: str | None = None


@dataclass(frozen=True, kw_only=True)
class Search:
    """The terms on which settings are judged."""

    space: Space
    job: Job | None
    deriver: Deriver | None
    """None for a job whose model's shapes are unknown."""
    counts: Counts
    training: Training
    batch: int | None
    limit: int | None
    may_guess: bool = True
    """Whether a setting may rest on layouts that nothing settles."""

    @classmethod
    def of(
        cls,
        devices: int,
        job: Job | None,
        source: Described | None,
        *,
        batch: int | None = None,
        fixed: Degrees = _ANY,
        limit: int | None = None,
    ) -> "Search":
        """The batch and the memory limit default to the job's, and the batch then to the save's."""
        if not 1 <= devices <= MAX_DEVICES:
            raise StratckptError(f"devices is {devices}; expected 1 to {MAX_DEVICES}")
        if job and not job.trains:
            raise StratckptError("this job does not train, so it has other layouts", where=job.path)
        deriver = deriver_of(job, fixed) if job else None
        if source and not deriver:
            deriver = deriver_for(source.outline, source.evidence, fixed, job)
        inventory = deriver.inventory if deriver else None
        counts = inventory.counts if inventory else job.counts if job else Counts()
        if job:
            own, training = _own_setting(job, devices, counts.layers), training_of(job)
            batch, limit = batch or stated_batch_size(job, own), limit or memory_limit(job)
        else:
            assert source and inventory
            own = source.evidence.parallelism
            training = Training(optimizer="Muon" if inventory.uses_muon else "AdamW")
        if not batch and source and (run := source.outline.checkpoint):
            batch = whole_number(run, BATCH_SIZE)
        is_known = bool(inventory and inventory.model)  # Another model may have no cp or rounds.
        tokens = job.model_keys.get("seq_length") if job else None
        tokens = tokens if isinstance(tokens, int) else None
        space = Space(own, fixed, counts.layers or 0, counts.experts, is_known, tokens)
        return cls(
            space=space,
            job=job,
            deriver=deriver,
            counts=counts,
            training=training,
            batch=batch,
            limit=limit,
        )

    def sizing(self, devices: int) -> Sizing:
        """Every setting: nearest first given a job, and otherwise leanest first."""
        trials = list(
            map(self.judge, sorted(self.space.settings(devices), key=self.space.distance))
        )
        if not self.job:
            trials.sort(key=lambda trial: trial.memory.total if trial.memory else 0)
        trials.sort(key=lambda trial: trial.obstacle is not None)
        if trials and not trials[0].obstacle:
            note_device_count(trials[0].parallelism)
        return Sizing(
            devices=devices,
            candidates=tuple(map(self._candidate, trials)),
            global_batch=self.batch,
            device_memory=self.limit,
            optimizer=self.training.optimizer,
            counts_optimizer_state=self.training.counts_state,
        )

    def judge(self, new: Parallelism) -> Trial:
        """Try these degrees, with the optimizer shards and the batch nearest to the job's."""
        first = self._judge(self._with_fitting_shards(new))
        if first.obstacle and first.memory:
            for shards in self.space.other_shards(first.parallelism):
                other = self._judge(self._with_fitting_shards(replace(new, opt_shard=shards)))
                if not other.obstacle:
                    return other
        return first

    def _judge(self, new: Parallelism) -> Trial:
        """Try one setting. A trial that has both its memory and an obstacle failed on memory."""
        batch = self._nearest_batch(new)
        size = batch.size if batch else self.batch
        if broken := next(obstacles(new, self.counts), None):
            return Trial(new, size, obstacle=broken.message)
        if not self.can_launch_on(new.devices):
            return Trial(new, size, obstacle=f"MindSpore runs on {CLUSTER_SIZES} devices")
        memory = None
        if self._sizer:
            try:
                memory = self._sizer.memory(new, accumulates=bool(batch and batch.micro_count > 1))
            except StratckptError as error:
                return Trial(new, size, obstacle=error.message)
            for guess in () if self.may_guess else self._sizer.guesses(new):
                return Trial(new, size, obstacle=guess)
        if memory and self.limit and memory.total > self.limit:
            return Trial(new, size, memory, too_much(memory, self.limit))
        if self.job:
            for problem in adapt(self.job, new, batch=size, counts=self.counts).obstacles:
                return Trial(new, size, obstacle=problem.text)
        return Trial(new, size, memory)

    def can_launch_on(self, devices: int) -> bool:
        """Whether the job can run on this many devices.

        Only MindFormers' graph trainer is held to MindSpore's cluster sizes.
        """
        is_mindformers = self.job or (self.deriver and self.deriver.inventory.model)
        return (
            is_cluster_size(devices) or self.space.own.trainer == "pynative" or not is_mindformers
        )

    def _with_fitting_shards(self, new: Parallelism) -> Parallelism:
        if self.space.fixed.opt_shard:
            return new
        return with_fitting_shards(new, self.counts, uses_muon=self.training.optimizer == "Muon")

    def _nearest_batch(self, new: Parallelism) -> GlobalBatch | None:
        if not self.batch:
            return None
        return self.dealt(self.batch, new) or self.dealt(nearest_sizes(self.batch, new)[0], new)

    def dealt(self, size: int, new: Parallelism) -> GlobalBatch | None:
        """A batch of exactly this size, if the degrees allow one."""
        key = size, new.dp, new.pp, new.folds_back, new.devices == 1
        if key not in self._batches:
            own = self.space.own
            self._batches[key] = (
                dealt_batch(self.job, own, new, size)
                if self.job
                else GlobalBatch(own.dp).dealt(size, new)
            )
        return self._batches[key]

    def _candidate(self, trial: Trial) -> Candidate:
        memory, batch = trial.memory, trial.batch
        keeps_batch = batch == self.batch if batch else None
        total = memory.total if memory else None
        return Candidate(
            trial.parallelism.setting, total, trial.obstacle, memory, batch, keeps_batch
        )

    @cached_property
    def fewest_devices(self) -> int:
        """How many devices it takes to hold one copy of the model's static memory."""
        if not self.limit or not self._sizer:
            return 1
        alone = Parallelism(trainer=self.space.own.trainer)
        try:
            whole = self._sizer.memory(alone, accumulates=False)
        except StratckptError:
            return 1
        return max(whole.total // self.limit, 1) if whole else 1

    @cached_property
    def _batches(self) -> dict[object, GlobalBatch | None]:
        return {}

    @cached_property
    def _sizer(self) -> Sizer | None:
        return Sizer(self.deriver, self.training) if self.deriver else None


def _own_setting(job: Job, devices: int, layers: int | None) -> Parallelism:
    """The job's degrees. A pynative job's dp, which it does not state, follows `devices`."""
    if job.trainer == "graph":
        return written_degrees(job, Parallelism(dp=devices), layers)
    own = job.degrees(devices)
    try:
        return job.with_layers(own, layers)
    except JobError:  # Its ranges do not add up, so the layers are dealt anew.
        return own
