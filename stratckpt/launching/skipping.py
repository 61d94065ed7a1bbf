"""Batches that the graph trainer passes over, and keeping them passed over at the next resume.

Its `data_skip_steps` is the batch at which a launch starts reading, in place of the step that it
loads. Saves do not store it. So a launch from step 100 with `data_skip_steps: 102` is two batches
ahead for good, and a resume from its step 150 needs 152. The pynative trainer has no such key: its
saves count samples.
"""

from collections.abc import Collection

from stratckpt.checkpoint.counters import BATCH_SIZE, whole_number
from stratckpt.errors import StratckptError
from stratckpt.forms.opening import inspect_run
from stratckpt.forms.saves import FileName
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job
from stratckpt.options import Reading
from stratckpt.origin.facts import Origin
from stratckpt.risks import Risk
from stratckpt.storage.location import locate

DATA_SKIP = "data_skip_steps"
_FROM_THE_START = "ignore_data_skip"
_FIRST_STEP = "data_skip_from_step"
"""Our own note of the step that the job loads, which outlasts that save. MindFormers ignores it."""


def samples_to_skip(origin: Origin, job: Job | None, accepted: Collection[Risk]) -> int:
    """How far ahead of its steps the data is to be, when `job` resumes from a save.

    That is as far as in the launch that saved it, unless `job` names a new place in the data.
    """
    saved, position = origin.job or job, origin.position
    wanted, before = _first_batch(job), _first_batch(saved)
    # A job that loads nothing says where the run once began, which its saves have gone past.
    if job and wanted not in (None, before) and (before is None or job.resumes):
        return (wanted or 0) * _batch_size(job) - (position.samples or 0)
    return skipped_samples(saved, position.batch_size, accepted)


def skipped_samples(job: Job | None, batch_size: int | None, accepted: Collection[Risk]) -> int:
    """How far the data of a job's launch ran ahead of its steps. It is negative if behind."""
    if job is None or (first_batch := _first_batch(job)) is None:
        return 0
    config = job.config
    if not batch_size or config.get(_FIRST_STEP) is not None:
        batch_size = _batch_size(job)  # A job that we wrote may load a save of another batch.
    if (first_step := _first_step(job, batch_size)) is None:
        problem = config.problem(
            DATA_SKIP if first_batch else _FROM_THE_START,
            "the job skipped data, but how much depends on the step that it loaded, which is lost",
            f"add `{_FIRST_STEP}: STEP` beside it, with that step",
        )
        Risk.LOST_DATA_POSITION.refuse(problem, accepted)
        return 0
    return (first_batch - first_step) * batch_size


def skip_keys(
    job: Job, trained: int, skipped: int, batch_size: int, accepted: Collection[Risk]
) -> keys.Keys:
    """The keys that start a graph job's data `skipped` samples after those that were `trained`."""
    config = job.config
    found = cleared_keys(job)
    if not skipped:
        return found
    position = max(trained + skipped, 0)
    sunk = (
        config.count(keys.SINK_SIZE, least=-1) if config.switch(keys.SINK_MODE, default=True) else 1
    )
    if position % (unit := batch_size * max(sunk, 1)):
        problem = config.problem(
            DATA_SKIP,
            f"the data is to go on at sample {position}, but the trainer starts only at a multiple "
            f"of {unit}",
            f"skip a multiple of {keys.SINK_SIZE}" if sunk > 1 else "keep the global batch",
        )
        Risk.LOST_DATA_POSITION.refuse(problem, accepted)
    first_batch = position // batch_size
    found[_FIRST_STEP] = trained // batch_size
    # The trainer takes a skip of 0 for none.
    return found | ({DATA_SKIP: first_batch} if first_batch else {_FROM_THE_START: True})


def cleared_keys(job: Job) -> keys.Keys:
    """The keys that make a job's data go on from the step that it loads."""
    stated = (key for key in (DATA_SKIP, _FROM_THE_START, _FIRST_STEP) if job.config.get(key))
    return dict.fromkeys(stated)


def _first_batch(job: Job | None) -> int | None:
    """The batch at which a job starts reading. None where that follows the step which it loads."""
    if job is None or job.trainer != "graph":
        return None
    return 0 if job.config.switch(_FROM_THE_START) else job.config.count(DATA_SKIP, 0, 0) or None


def _batch_size(job: Job) -> int:
    return job.batch_size(job.degrees(job.stated.devices))


def _first_step(job: Job, batch_size: int) -> int | None:
    """The step at which a job's launch began, if its YAML or the save that it loads shows that."""
    if not (job.resumes and job.load_path):
        return 0
    noted = job.config.get(_FIRST_STEP)
    noted = None if noted is None else job.config.count(_FIRST_STEP, least=0)
    folder, name = locate(job.load_path), job.config.get("resume_training")
    step = FileName.of(locate(name)).step if isinstance(name, str) else None
    output = locate(str(job.config.get(keys.OUTPUT_DIR) or "output"))
    own = output, output / "checkpoint", locate(str(job.config.get("checkpoint.save_path", output)))
    if not folder.exists() or (not step and folder.resolve() in {x.resolve() for x in own}):
        return noted  # The latest save there is no longer the one that it loaded.
    try:
        loaded = inspect_run(folder, Reading(step=step and str(step)))
    except StratckptError:
        return noted
    if (steps := whole_number(loaded, "step_num")) is None:
        return noted
    return steps * (whole_number(loaded, BATCH_SIZE) or batch_size) // batch_size
