"""A save's optimizer state and counters, as another optimizer or the other trainer reads them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from stratckpt.checkpoint.counters import (
    BATCH_SIZE,
    COUNTERS,
    GLOBAL_STEP,
    SAMPLES,
    counter_tensor,
    whole_number,
)
from stratckpt.checkpoint.model import Checkpoint, Step
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job
from stratckpt.models import Trainer
from stratckpt.origin.optimizer import Optimizer
from stratckpt.risks import Risk
from stratckpt.strategy.model import Strategy
from stratckpt.views.building import constant
from stratckpt.views.edits import parameter_names, with_names
from stratckpt.views.viewed import Viewed
from stratckpt.weights.dtypes import BY_NAME

_LOSS_SCALE, _EPOCH, _BATCHES = "loss_scale", "epoch_num", "step_num"
_SCALER = "runner_wrapper.scale_sense"


class Trainee(NamedTuple):
    """What is to go on from a save."""

    trainer: Trainer
    optimizer: Optimizer | None
    """None where nothing states it."""


def resumed_by(viewed: Viewed, trainee: Trainee, skipped: int) -> tuple[Viewed, int]:
    """`viewed` with the names and counters that `trainee` resumes from. Loaders skip other names.

    `skipped` is how many samples the data is ahead of the steps. The pynative trainer counts
    samples, so they go into its counter. For the graph trainer they are returned, for its YAML.
    """
    run, origin, (trainer, optimizer) = viewed.checkpoint, viewed.origin, trainee
    lags = lagged = bool(origin.optimizer and origin.optimizer.lags)
    if origin.optimizer and optimizer:
        run, lags = _with_prefixes(run, origin.optimizer.renaming_for(optimizer)), optimizer.lags
    step, size, samples = origin.position.step, origin.position.batch_size, origin.position.samples
    is_recounted = (trainer, lags) != (origin.trainer, lagged)
    if step is not None and trainer == "pynative" and (is_recounted or skipped):
        taken = None if samples is None else samples + skipped
        run, skipped = _counted_for_pynative(run, step, taken, lags=lags), 0
    elif step is not None and is_recounted:
        run = _with_counters(run, {GLOBAL_STEP: step - lags})
        if origin.trainer == "pynative":  # Epochs are counted as a job that sinks each step does.
            run = replace(
                _with_counters(run, {_BATCHES: step, _EPOCH: step}), step=Step(step, step)
            )
            skipped += samples - step * size if size and samples is not None else 0
    is_same = run is viewed.checkpoint and trainer == origin.trainer
    return viewed if is_same else viewed.showing(run, trainer=trainer), skipped


def with_epochs(
    viewed: Viewed, template: Job | None, job: Job, accepted: Collection[Risk]
) -> Viewed:
    """`viewed` with `epoch_num` as `job`, which was made from `template`, counts it.

    In sink mode the graph trainer takes each run of sunk steps for an epoch, and otherwise each
    pass over the data. It trains for the epochs that are left.
    """
    run, origin = viewed.checkpoint, viewed.origin
    batches, epoch = whole_number(run, _BATCHES), whole_number(run, _EPOCH)
    if job.trainer != "graph" or not origin.resumes or batches is None or epoch is None:
        return viewed
    was = (
        1
        if origin.parallelism.trainer == "pynative"
        else _sunk_steps(origin.job or template or job)
    )
    sunk, epochs = _sunk_steps(job), job.config.count(keys.EPOCHS)
    if sunk and sunk != was:
        counted = batches // sunk
    elif sunk or not (was or epoch > epochs):
        return viewed
    elif epochs == 1:
        counted = 1
    else:
        message = "the save counts sunk steps as epochs, and only the data shows its real epoch"
        problem = job.config.problem(keys.SINK_MODE, message, "set it to True")
        Risk.LOST_DATA_POSITION.refuse(problem, accepted)
        return viewed
    if counted == epoch:
        return viewed
    tensors = {**run.tensors, _EPOCH: counter_tensor(_EPOCH, counted)}
    return replace(viewed, checkpoint=replace(run, tensors=tensors))


def with_step_for_batch(viewed: Viewed, size: int) -> Viewed:
    """`viewed` such that a resume from Checkpoint 2.0 counts its steps in batches of `size`.

    The trainers rescale the step in common.json. But the learning rate follows the optimizer's own
    count, and they load that as it is if a file lists it.
    """
    run, origin = viewed.checkpoint, viewed.origin
    step, saved = origin.position.step, origin.position.batch_size
    if not (origin.resumes and step and saved) or saved == size:
        return viewed
    if origin.trainer == "graph":  # Unlisted, it is taken from common.json.
        extras = {name: n for name, n in run.extras.items() if name != GLOBAL_STEP}
        return replace(viewed, checkpoint=replace(run, extras=extras))
    lags = bool(origin.optimizer and origin.optimizer.lags)
    run = _with_counters(run, {BATCH_SIZE: size})
    run = _counted_for_pynative(run, step * saved // size, origin.position.samples, lags=lags)
    return replace(viewed, checkpoint=run)


def with_needed_counters(viewed: Viewed, needed: Collection[str], job: Job | None) -> Viewed:
    """Add the `needed` counters that the save lacks, where a job or the save's types show them."""
    run, origin = viewed.checkpoint, viewed.origin
    lacked = set(needed) - run.tensors.keys()
    if not lacked or run.tensors.keys().isdisjoint(COUNTERS):
        return viewed
    shown = {
        BATCH_SIZE: origin.position.batch_size,
        _LOSS_SCALE: _loss_scale(run, origin.job or job),
    }
    found = {name: counter_tensor(name, x) for name, x in shown.items() if x and name in lacked}
    return replace(viewed, checkpoint=replace(run, tensors={**run.tensors, **found}))


def with_buffers_of(viewed: Viewed, target: Strategy) -> Viewed:
    """`viewed` with its untrained tensors as `target` has them.

    Counts and statistics that the source lacks get the value that they start each step with. The
    pynative trainer gives some buffers no layout.
    """
    run, model = viewed.checkpoint, viewed.origin.network
    if not model:
        return viewed
    tensors = dict(run.tensors)
    for _, name, spec in target.entries():
        is_absent = name not in tensors and name not in run.unseen
        if is_absent and spec.shape and (weight := model.weight(name)) and weight.is_counter:
            tensors[name] = constant(name, BY_NAME["Float32"], spec.shape, weight.initial)
    for name in tensors.keys() - target.parameters.keys() if target.names_axes else ():
        if (weight := model.weight(name)) and not weight.is_trained:
            tensors[name] = replace(tensors[name], has_layout=False)
    return replace(viewed, checkpoint=replace(run, tensors=tensors))


def _sunk_steps(job: Job) -> int:
    """How many steps the job runs in one go. 0 if it is not in sink mode."""
    is_on = job.config.switch(keys.SINK_MODE, default=True)
    return max(job.config.count(keys.SINK_SIZE, least=-1), 0) if is_on else 0


def _loss_scale(run: Checkpoint, job: Job | None) -> float | None:
    """The job's loss scale, or else 1. None for float16 weights, unless the job is pynative.

    Only float16 needs its loss scaled.
    """
    stated = job.config.get(_SCALER) if job else None
    stated = stated.get("loss_scale_value") if isinstance(stated, Mapping) else stated
    if isinstance(stated, int | float):
        return stated
    codes = {run.tensors[name].dtype.code for name in parameter_names(run) if name in run.tensors}
    return None if "F16" in codes and not (job and job.trainer == "pynative") else 1.0


def _with_prefixes(run: Checkpoint, prefixes: dict[str, str]) -> Checkpoint:
    def renamed(name: str) -> str:
        prefix, dot, rest = name.partition(".")
        return prefixes.get(prefix, prefix) + dot + rest

    return with_names(run, {name: renamed(name) for name in run.names}) if prefixes else run


def _with_counters(run: Checkpoint, values: dict[str, int]) -> Checkpoint:
    """`run` with these counters of the graph trainer, and without the pynative trainer's."""
    counters = {name: counter_tensor(name, value) for name, value in values.items()}
    extras = {name: n for name, n in run.extras.items() if name not in (SAMPLES, GLOBAL_STEP)}
    return replace(run, tensors={**run.tensors, **counters}, extras=extras)


def _counted_for_pynative(
    run: Checkpoint, step: int, samples: int | None, *, lags: bool
) -> Checkpoint:
    """`run` with the pynative trainer's counters.

    common.json has the steps done, and a listed tensor has the optimizer's own count.
    """
    stored = counter_tensor(GLOBAL_STEP, step - lags)
    if not lags:
        stored = replace(stored, dtype=BY_NAME["Int64"], content=step.to_bytes(8, "little"))
    extras = {**run.extras, GLOBAL_STEP: step, **({} if samples is None else {SAMPLES: samples})}
    return replace(run, tensors={**run.tensors, GLOBAL_STEP: stored}, extras=extras)
