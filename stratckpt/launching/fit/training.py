"""Whether a job goes on with a save's optimizer, data and schedule."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from stratckpt.checkpoint.checks.resuming import partial_optimizer_state
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.findings import Fault, Problem
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job
from stratckpt.jobs.yaml_values import spelled
from stratckpt.launching.fit.network import rounded_on_load
from stratckpt.origin.facts import Origin
from stratckpt.origin.optimizer import Optimizer
from stratckpt.text import some

_FRESH_START = "--no-optimizer starts a fresh job from the weights"
_DATA_ORDER = (
    "type",
    "sizes",
    "shuffle",
    "seed",
    "config.seed",
    "config.split",
    "config.seq_length",
)
"""The keys of a data loader that decide which sample a position means."""
_HYPERPARAMETERS = """optimizer lr_schedule lr_scheduler runner_wrapper.max_grad_norm
    training.max_norm""".split()
_NOT_HYPERPARAMETERS = ("total_steps", "use_fused", "enable_fused_opt", "swap")
"""A longer run is the same training, and so is the same arithmetic in other operators."""


def misfits(source: Outline, origin: Origin, job: Job) -> Iterator[Problem]:
    yield from _other_optimizer(origin, job)
    if origin.trainer == job.trainer:  # The other's masters come with the translation.
        yield from rounded_on_load(source, origin, job)
    if origin.job and origin.job.trainer == job.trainer:
        yield from _other_data(origin.job, job)


def incomplete_state(run: Checkpoint, origin: Origin) -> Iterator[Problem]:
    """What keeps any job from resuming a save that has optimizer state."""
    if not (origin.optimizer and origin.position.has_started):
        return
    yield from partial_optimizer_state(run)
    if moment := origin.optimizer.lacked_moment:
        message = f"no job can resume from it, since its optimizer state has no {moment}"
        yield Problem(message, run.path, hint=_FRESH_START, fault=Fault.PARTIAL_OPTIMIZER_STATE)


def other_hyperparameters(saved: Job, job: Job) -> Iterator[Problem]:
    """The optimizer's and the schedule's settings that differ between two jobs of one trainer."""
    if saved.trainer != job.trainer:
        return
    old, new = (_hyperparameters(one) for one in (saved, job))
    if changed := sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
        texts = [f"{key} {spelled(new.get(key))}, not {spelled(old.get(key))}" for key in changed]
        message = f"it trains otherwise than {saved.path}: it has {some(texts, 4)}"
        problem = job.config.problem(changed[0], message)
        yield replace(problem, item="", fault=Fault.OTHER_TRAINING)


def _other_optimizer(origin: Origin, job: Job) -> Iterator[Problem]:
    saved, wanted = origin.optimizer, Optimizer.of_job(job)
    kind = job.config.get(keys.OPTIMIZER_TYPE)
    old_kind = origin.job.config.get(keys.OPTIMIZER_TYPE) if origin.job else None

    def problem(fault: Fault, message: str, hint: str) -> Problem:
        return replace(job.config.problem(keys.OPTIMIZER_TYPE, message, hint), fault=fault)

    if not saved:
        return
    if wanted and saved.renamed_for(wanted) != wanted.state:
        message = f"{kind} keeps {wanted}, and the source has {saved}"
        yield problem(Fault.OTHER_OPTIMIZER, message, _FRESH_START)
    elif wanted and saved != wanted and origin.position.step is not None:
        cause = f"names its state {wanted}" if saved.state != wanted.state else "counts otherwise"
        yield problem(Fault.OTHER_NAMES, f"the job's {kind} {cause}", "reshard the save --to it")
    elif not wanted and kind and old_kind and kind != old_kind:
        yield problem(Fault.OTHER_OPTIMIZER, f"it is {kind}, and was {old_kind}", _FRESH_START)


def _other_data(saved: Job, job: Job) -> Iterator[Problem]:
    loader = job.key("data_loader")
    if not (saved.config.get(loader) and job.config.get(loader)):
        return
    for key in (f"{loader}.{name}" for name in _DATA_ORDER):
        if (old := saved.config.get(key)) != (new := job.config.get(key)):
            message = f"it is {spelled(new)}, so the saved place in the data means other samples"
            problem = job.config.problem(key, message, f"set it to {spelled(old)}, as it was")
            yield replace(problem, fault=Fault.LOST_DATA_POSITION)


def _hyperparameters(job: Job) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key in _HYPERPARAMETERS:
        value = job.config.get(key)
        own = value.items() if isinstance(value, Mapping) else ()
        found |= {f"{key}.{name}": x for name, x in own if name not in _NOT_HYPERPARAMETERS}
        found |= {} if isinstance(value, Mapping) else {key: value}
    found.pop(keys.OPTIMIZER_TYPE, None)
    return found
