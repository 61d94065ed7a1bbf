"""The same job under other degrees. In order:

1. state the degrees, and deal the recomputed layers to the new stages;
2. deal out the global batch;
3. keep what would otherwise follow the degrees: the learning rate, clipping and the routers' bias;
4. apply the launch rules' changes, and run every rule on the result.

Only values change, so a search can try thousands of degrees.
"""

from dataclasses import replace
from math import gcd
from typing import Any, NamedTuple

from stratckpt.findings import Problem
from stratckpt.jobs import keys, recompute
from stratckpt.jobs.batch import GlobalBatch, batch_settings, nearest_sizes, read_batch, read_ramp
from stratckpt.jobs.config import Config
from stratckpt.jobs.constraints import Counts
from stratckpt.jobs.degrees import (
    FOLDING_SCHEDULER,
    cuts_nothing,
    degree_settings,
    is_data_parallel,
    needed_keys,
    read_chunks,
)
from stratckpt.jobs.job import Job
from stratckpt.jobs.learning_rate import scale_keys
from stratckpt.jobs.parallelism import Parallelism, StagingError
from stratckpt.jobs.rules import with_rules_met
from stratckpt.jobs.yaml_values import JobError

_CLIPS = "runner_wrapper.use_clip_grad"


class Adapted(NamedTuple):
    job: Job
    obstacles: tuple[Problem, ...] = ()
    """Why the trainer would refuse it, or why it would train otherwise."""
    keeps_batch: bool = True
    """If not, that is the one obstacle."""

    def require(self) -> Job:
        if self.obstacles:
            raise JobError(*self.obstacles)
        return self.job


def adapt(
    job: Job,
    new: Parallelism,
    *,
    batch: int | None = None,
    counts: Counts | None = None,
    samples: int = 0,
) -> Adapted:
    """The job for `new`, with a global batch of `batch` or else its own.

    `counts` gives the sizes that the YAML omits. `samples` is where the data is to go on: the
    pynative trainer skips whole micro-batches, so they are made to divide it if they can.
    """
    counts = job.counts.filled(counts or Counts())
    old = written_degrees(job, new, counts.layers)
    batch = batch or stated_batch_size(job, new) or nearest_sizes(1, new)[0]
    if not (dealt := dealt_batch(job, old, new, batch, samples)):
        return Adapted(job, (_undealt(job, new, batch),), keeps_batch=False)
    config = job.config
    changes = needed_keys(config, [*degree_settings(new), *batch_settings(dealt, new)])
    if new.trainer == "graph":
        changes |= _mode_keys(job, dealt, new) | _pipeline_keys(config, old, new)
        changes |= _recompute_keys(config, old, new)
        changes |= _step_keys(config, read_batch(config, old), dealt, new)
    moved = job.with_keys(changes)
    moved = moved.with_keys(scale_keys(config, old, moved.config, new))
    moved, problems = with_rules_met(moved, new.devices, job.model, counts)
    return Adapted(moved, tuple(problems))


def written_degrees(job: Job, new: Parallelism, layers: int | None = None) -> Parallelism:
    """The degrees that the job's keys were written for. A pynative job's dp is taken as new's."""
    if job.trainer == "pynative":
        return replace(job.stated, dp=new.dp)
    old = job.degrees(job.stated.devices)
    try:
        return replace(old, chunks=read_chunks(job.config, old, layers)) if layers else old
    except StagingError:
        return old


def stated_batch_size(job: Job, new: Parallelism) -> int | None:
    """The job's global batch, or None if none of its keys gives one."""
    named = job.key("micro_size"), keys.GLOBAL_BATCH, keys.MICRO_BATCHES, keys.ACCUMULATION
    return job.batch_size(written_degrees(job, new)) if any(map(job.config.get, named)) else None


def dealt_batch(
    job: Job, old: Parallelism, new: Parallelism, size: int, samples: int = 0
) -> GlobalBatch | None:
    """A batch of exactly `size` under `new`: the job's own factors, wherever they still serve."""
    stated = read_batch(job.config, old)
    if new.trainer == "pynative":
        ramp = gcd(*(read_ramp(job.config) or ())[:2])
        if ramp % new.dp:
            return None
        return stated.dealt(size, new, gcd(ramp, 0 if samples % new.dp else samples))
    is_alike = (old.dp, old.pp, old.folds_back) == (new.dp, new.pp, new.folds_back)
    is_kept = is_alike and (new.devices > 1 or stated.size == stated.micro_size or old.devices == 1)
    return stated if is_kept and stated.size == size else stated.dealt(size, new)


def dealing_degrees(size: int, new: Parallelism) -> str:
    """Name the degrees that a batch of `size` cannot be dealt to."""
    is_too_small = new.trainer == "graph" and size % new.dp == 0
    return f"dp {new.dp} and pp {new.pp}" if is_too_small else f"dp {new.dp}"


def _undealt(job: Job, new: Parallelism, size: int) -> Problem:
    ramp = (read_ramp(job.config) or ()) if new.trainer == "pynative" else ()
    if odd := [step for step in ramp[:2] if step % new.dp]:
        message = f"dp {new.dp} cannot keep the ramp, which goes through a batch of {odd[0]}"
        return job.config.problem(keys.BATCH_RAMP, message, "change the ramp, or pick another dp")
    key = job.key("micro_size") if new.trainer == "graph" else keys.GLOBAL_BATCH
    hint = f"to change the batch, --new-batch {nearest_sizes(size, new)[0]}"
    message = f"{dealing_degrees(size, new)} cannot keep the global batch of {size}"
    return job.config.problem(key, message, hint)


def _mode_keys(job: Job, batch: GlobalBatch, new: Parallelism) -> keys.Keys:
    """Switch off what would undo the new degrees."""
    config = job.config
    changes: keys.Keys = {keys.USE_PARALLEL: True} if new.devices > 1 else {}
    is_plain = new.devices == new.dp and (new.ep, new.opt_shard, batch.micro_count) == (1, "off", 1)
    mode_suffices = job.is_legacy if is_data_parallel(config) else new.devices == 1
    if cuts_nothing(config) and not (is_plain and mode_suffices):
        changes[keys.PARALLEL_MODE] = 1
        # The parallel compiler's loss is already the mean over all replicas.
        changes |= needed_keys(config, [("parallel.gradients_mean", False, True)])
    return changes | needed_keys(config, [(keys.OLD_SHARD_SIZE, -1, True)])


def _pipeline_keys(config: Config, old: Parallelism, new: Parallelism) -> keys.Keys:
    """Drop what only the old stages could take."""
    changes = needed_keys(config, [("parallel.pipeline_stages", new.pp, True)])
    if new.pp == 1 and config.get(keys.INTERLEAVES):
        changes[keys.INTERLEAVES] = False
    scheduler = config.get(key := keys.KEYS["graph"]["scheduler"])
    lost_rounds = scheduler in ("seqvpp", "seqsmartvpp") and new.interleave == 1 < old.interleave
    if lost_rounds or (scheduler == FOLDING_SCHEDULER and not new.folds_back):
        changes[key] = "1f1b"
    return changes


def _recompute_keys(config: Config, old: Parallelism, new: Parallelism) -> keys.Keys:
    if (old.pp, old.interleave, old.folds_back) == (new.pp, new.interleave, new.folds_back) and (
        old.chunks == new.chunks or not (old.chunks and new.chunks)
    ):
        return {}
    return {key: recompute.redealt(x, old, new) for key, x in recompute.settings(config)}


def _step_keys(config: Config, old: GlobalBatch, new: GlobalBatch, to: Parallelism) -> keys.Keys:
    """Keep what depends on how many micro-batches a step has."""
    changes: keys.Keys = {}
    # Several micro-batches bring in another wrapper, which clips gradients by default.
    is_plain = config.get("runner_wrapper.type") == "MFTrainOneStepCell"
    if is_plain and config.get(_CLIPS) is None and (old.micro_count > 1) != (new.micro_count > 1):
        changes[_CLIPS] = old.micro_count > 1
    if isinstance(callbacks := config.get(keys.CALLBACKS), list) and old != new:
        changes[keys.CALLBACKS] = [_with_counts(one, new.micro_count, to.pp) for one in callbacks]
    return changes


def _with_counts(callback: Any, count: int, pp: int) -> Any:
    """Give the routers' balancing callback its micro-batch counts, which the trainer does not."""
    if not isinstance(callback, dict) or callback.get("type") != "TopkBiasBalanceCallback":
        return callback
    told = dict(callback)
    if "gradient_accumulation_steps" in told or (pp == 1 and count > 1):
        told["gradient_accumulation_steps"] = count if pp == 1 else 1
    if "micro_batch_num" in told or told.get("balance_via_topk_bias"):  # Legacy models read it.
        told["micro_batch_num"] = count if pp > 1 else 1
    return told
