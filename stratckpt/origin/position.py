"""How far training has come, which the two trainers count differently."""

from dataclasses import replace

from stratckpt.checkpoint.checks.resuming import lacked_adam_moment, partial_optimizer_state
from stratckpt.checkpoint.counters import (
    BATCH_SIZE,
    GLOBAL_STEP,
    SAMPLES,
    counter_tensor,
    whole_number,
)
from stratckpt.checkpoint.model import Checkpoint, Step
from stratckpt.errors import StratckptError, warn
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job
from stratckpt.models import Trainer
from stratckpt.weights.dtypes import BY_NAME


def global_step(run: Checkpoint) -> int | None:
    return run.extras.get(GLOBAL_STEP, whole_number(run, GLOBAL_STEP))


def can_resume(run: Checkpoint) -> bool:
    has_step = run.step not in (None, Step(0, 0)) or bool(whole_number(run, "step_num"))
    if not (has_step and run.has_optimizer_state):
        return False
    faults = [problem.message for problem in partial_optimizer_state(run)]
    faults += [f"it has no {moment}"] if (moment := lacked_adam_moment(run)) else []
    if faults:
        warn(f"no job can resume from the output: {faults[0]}")
    return not faults


def samples_seen(run: Checkpoint, trainer: Trainer, batch_size: int | None) -> int | None:
    if trainer == "pynative" and SAMPLES in run.extras:
        return run.extras[SAMPLES]
    steps = global_step(run) if trainer == "pynative" else whole_number(run, "step_num")
    return None if steps is None or batch_size is None else steps * batch_size


def counted_for(run: Checkpoint, saved: Trainer, wanted: Trainer, job: Job | None) -> Checkpoint:
    """With the counters that the `wanted` trainer resumes from."""
    if saved == wanted or (step := global_step(run)) is None:
        return run
    batch_size = whole_number(run, BATCH_SIZE)
    samples = samples_seen(run, saved, batch_size)
    extras = {name: n for name, n in run.extras.items() if name not in (SAMPLES, GLOBAL_STEP)}
    counters = {GLOBAL_STEP: counter_tensor(GLOBAL_STEP, step)}
    if wanted == "pynative":
        stored = replace(
            counters[GLOBAL_STEP], dtype=BY_NAME["Int64"], content=step.to_bytes(8, "little")
        )
        if job and any(map(job.config.get, keys.FUSED_OPTIMIZER)):
            stored = counter_tensor(GLOBAL_STEP, step - 1)  # The fused AdamW counts from -1.
        extras |= {GLOBAL_STEP: step} | ({} if samples is None else {SAMPLES: samples})
        return replace(run, tensors={**run.tensors, GLOBAL_STEP: stored}, extras=extras)
    if batch_size and samples != step * batch_size:
        raise StratckptError(
            f"it has trained on {samples} samples in {step} steps, but the graph trainer would "
            f"resume at step × batch = {step * batch_size}",
            where=run.path,
            hint="keep the pynative trainer, or start a fresh job with --no-optimizer",
        )
    epoch = whole_number(run, "epoch_num") or 1
    if not job or job.config.switch(keys.SINK_MODE, default=True):
        # In sink mode, the graph trainer counts each run of sunk steps as an epoch.
        epoch = step // (job.config.count(keys.SINK_SIZE) if job else 1)
    for name, value in (("step_num", step), ("epoch_num", epoch)):
        counters[name] = counter_tensor(name, value)
    return replace(run, tensors={**run.tensors, **counters}, extras=extras, step=Step(epoch, step))
