"""Whether a job, launched as it is written, loads a save where it lies and goes on from it."""

from collections.abc import Iterator
from dataclasses import replace

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.findings import Fault, Problem
from stratckpt.forms.registry import form_of_checkpoint
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job
from stratckpt.jobs.learning_rate import rate_scale
from stratckpt.jobs.loading import OLD_LOAD_PATH, RESUMES
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.launching.deriving import derive
from stratckpt.launching.fit.training import other_hyperparameters
from stratckpt.origin.facts import Origin
from stratckpt.storage.location import locate
from stratckpt.strategy.model import Strategy

_TOTAL_STEPS = {
    "graph": ("lr_schedule.total_steps", "runner_config.stop_step"),
    "pynative": ("training.steps",),
}
_RESHARD = "`stratckpt reshard RUN --to JOB` writes a copy that it loads, and its job.yaml"


def misfits(source: Outline, origin: Origin, job: Job, new: Parallelism) -> Iterator[Problem]:
    """The ways in which `job` would not load the save, or not train on as before.

    `new` is the job's parallelism. Ask `fit` first: this takes the model to be the source's.
    """
    run = source.checkpoint
    assert run
    yield from _not_loaded(run, origin, job)
    yield from _other_layouts(source, origin, job, new)
    yield from _other_steps(origin, job, new)
    if origin.job:
        yield from other_hyperparameters(origin.job, job)


def reshards_by_itself(run: Checkpoint, job: Job) -> bool:
    """Whether the trainer cuts the save anew as it loads it, whatever its layouts."""
    loading = form_of_checkpoint(run).loading
    return bool(loading and loading.is_checkpoint2) or job.config.get(keys.RESHARDS_ON_LOAD) is True


def has_layouts_of(run: Checkpoint, target: Strategy) -> bool:
    """Whether each of the target's ranks already has its shards."""
    saved = run.strategy.parameters if run.strategy else {}
    return run.devices == target.devices and all(
        (own := saved.get(name, {}).get(stage.number))
        and own.fitted(run.tensors[name].shape).layout.places_like(spec.layout)
        for stage, name, spec in target.entries()
        if name in run.tensors and name in saved
    )


def _not_loaded(run: Checkpoint, origin: Origin, job: Job) -> Iterator[Problem]:
    form, config = form_of_checkpoint(run), job.config
    has_block = job.trainer == "pynative" or bool(config.get(keys.CHECKPOINT))
    path_key, switch = (
        (keys.LOAD_PATH, keys.SKIPS_OPTIMIZER) if has_block else (OLD_LOAD_PATH, RESUMES)
    )
    own, wanted = form.loading, job.loading
    if not job.load_path:
        yield _at(job, path_key, Fault.NOT_LOADED, "it loads nothing, so it starts at random")
    elif not own or (wanted and replace(own, cuts_on_load=False) != wanted):
        message = f"it does not load {form.title} as {run.format}"
        yield _at(job, path_key, Fault.NOT_LOADED, message, _RESHARD)
    else:
        name = config.get(RESUMES)
        file_name = name if isinstance(name, str) else None
        if reason := form.why_not_loaded(locate(job.load_path), run, file_name):
            yield _at(job, path_key, Fault.NOT_LOADED, reason)
    if not origin.resumes:
        message = "it has no optimizer state, or no step, so a job can only start afresh from it"
        yield Problem(message, run.path, fault=Fault.NOT_LOADED)
    elif not job.resumes:
        message = "it loads the weights alone, and starts from step 0"
        yield _at(job, switch, Fault.NOT_LOADED, message, f"set it to {not has_block}")


def _other_layouts(
    source: Outline, origin: Origin, job: Job, new: Parallelism
) -> Iterator[Problem]:
    run = source.checkpoint
    if not run or reshards_by_itself(run, job) or run.devices == new.devices == 1:
        return
    is_alike = source.has_layouts and run.devices == new.devices
    if not (
        is_alike and has_layouts_of(run, derive(source, origin.degrees, job, new.devices).strategy)
    ):
        message = f"it has {new.setting}, and the save {origin.parallelism.setting}"
        yield _at(job, job.key("degrees"), Fault.OTHER_LAYOUTS, message, _RESHARD)


def _other_steps(origin: Origin, job: Job, new: Parallelism) -> Iterator[Problem]:
    """The length, the batch and the rate of the steps that are still to come."""
    config, position, size = job.config, origin.position, job.batch_size(new)
    for key in _TOTAL_STEPS[job.trainer]:
        total = config.get(key)
        if type(total) is int and 0 < total < (position.step or 0):
            message = f"it is {total}, and the save has trained {position.step} steps already"
            yield _at(job, key, Fault.NOTHING_LEFT, message)
    if position.batch_size not in (None, size) and not config.get(keys.BATCH_RAMP):
        key = keys.GLOBAL_BATCH if job.trainer == "pynative" else job.key("micro_size")
        message = f"its global batch is {size}, and the save's {position.batch_size}"
        yield _at(job, key, Fault.OTHER_TRAINING, message)
    saved = origin.job
    if saved and saved.trainer == job.trainer == "graph":
        before, after = rate_scale(saved.config, origin.parallelism), rate_scale(config, new)
        if before != after:
            message = f"it multiplies the learning rate by {after}, and the saved job by {before}"
            yield _at(job, "lr_scale", Fault.OTHER_TRAINING, message)


def _at(job: Job, key: str, fault: Fault, message: str, hint: str = "") -> Problem:
    return replace(job.config.problem(key, message, hint), fault=fault)
