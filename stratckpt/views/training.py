"""A save's optimizer state and counters, as another optimizer or the other trainer reads them."""

from dataclasses import replace

from stratckpt.checkpoint.counters import GLOBAL_STEP, SAMPLES, counter_tensor, whole_number
from stratckpt.checkpoint.model import Checkpoint, Step
from stratckpt.checkpoint.view import View
from stratckpt.errors import StratckptError
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job
from stratckpt.models import Trainer
from stratckpt.origin.optimizer import Optimizer
from stratckpt.origin.position import Position
from stratckpt.strategy.model import Strategy
from stratckpt.views.edits import with_names
from stratckpt.views.viewed import Viewed
from stratckpt.weights.dtypes import BY_NAME


def resumed_by(
    viewed: Viewed, trainer: Trainer, optimizer: Optimizer | None, job: Job | None
) -> Viewed:
    """With the names and counters that `trainer` and `optimizer` resume from.

    Loaders skip state whose name they do not expect. `optimizer` is None if nothing states it.
    """
    run, origin = viewed.checkpoint, viewed.origin
    if origin.optimizer and optimizer:
        run = _with_prefixes(run, origin.optimizer.renaming_for(optimizer))
    lagged = bool(origin.optimizer and origin.optimizer.lags)
    lags = optimizer.lags if optimizer and origin.optimizer else lagged
    if (step := origin.position.step) is not None and (trainer, lags) != (origin.trainer, lagged):
        if trainer == "pynative":
            run = _counted_for_pynative(run, step, origin.position.samples, lags=lags)
        else:
            run = _with_counters(run, {GLOBAL_STEP: step - lags})
            run = (
                run if origin.trainer == "graph" else _counted_for_graph(run, origin.position, job)
            )
    is_same = run is viewed.checkpoint and trainer == origin.trainer
    return viewed if is_same else viewed.showing(run, trainer=trainer)


def with_statistics(viewed: Viewed, target: Strategy) -> Viewed:
    """With the routers' counts and the like, at zero, where `target` lists them and none is saved.

    Each step starts them from zero.
    """
    run, model = viewed.checkpoint, viewed.origin.network
    zeros = {
        name: View(name, BY_NAME["Float32"], spec.shape)
        for _, name, spec in target.entries()
        if name not in run.tensors and name not in run.unseen and spec.shape is not None
        if model and (weight := model.weight(name)) and weight.is_counter
    }
    return replace(viewed, checkpoint=replace(run, tensors={**run.tensors, **zeros}))


def _with_prefixes(run: Checkpoint, prefixes: dict[str, str]) -> Checkpoint:
    def renamed(name: str) -> str:
        prefix, dot, rest = name.partition(".")
        return prefixes.get(prefix, prefix) + dot + rest

    return with_names(run, {name: renamed(name) for name in run.names}) if prefixes else run


def _with_counters(run: Checkpoint, values: dict[str, int]) -> Checkpoint:
    counters = {name: counter_tensor(name, value) for name, value in values.items()}
    extras = {name: n for name, n in run.extras.items() if name not in (SAMPLES, GLOBAL_STEP)}
    return replace(run, tensors={**run.tensors, **counters}, extras=extras)


def _counted_for_pynative(
    run: Checkpoint, step: int, samples: int | None, *, lags: bool
) -> Checkpoint:
    """common.json has the steps done, and a listed tensor has the optimizer's own count."""
    stored = counter_tensor(GLOBAL_STEP, step - lags)
    if not lags:
        stored = replace(stored, dtype=BY_NAME["Int64"], content=step.to_bytes(8, "little"))
    extras = {**run.extras, GLOBAL_STEP: step, **({} if samples is None else {SAMPLES: samples})}
    return replace(run, tensors={**run.tensors, GLOBAL_STEP: stored}, extras=extras)


def _counted_for_graph(run: Checkpoint, position: Position, job: Job | None) -> Checkpoint:
    """The graph trainer takes its place in the data from `step_num`."""
    step, size = position.step or 0, position.batch_size
    if size and position.samples != step * size:
        raise StratckptError(
            f"it has trained on {position.samples} samples in {step} steps, but the graph trainer "
            f"would resume at step × batch = {step * size}",
            where=run.path,
            hint="keep the pynative trainer, or start a fresh job with --no-optimizer",
        )
    epoch = whole_number(run, "epoch_num") or 1
    if not job or job.config.switch(keys.SINK_MODE, default=True):
        # In sink mode, the graph trainer counts each run of sunk steps as an epoch.
        epoch = step // (job.config.count(keys.SINK_SIZE) if job else 1)
    run = _with_counters(run, {"step_num": step, "epoch_num": epoch})
    return replace(run, step=Step(epoch, step))
