"""A first launch: from random weights, or from those that the job itself loads."""

from stratckpt.errors import StratckptError
from stratckpt.forms.history import History
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job
from stratckpt.jobs.loading import OLD_LOAD_PATH, RESUMES
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.jobs.paths import absolute_path_keys
from stratckpt.jobs.yaml_values import JobError
from stratckpt.launching.skipping import skip_keys, skipped_samples
from stratckpt.launching.target import Writing
from stratckpt.options import Reading
from stratckpt.storage.location import Location
from stratckpt.workflows.resume.choices import Choices
from stratckpt.workflows.resume.fitting import fitted
from stratckpt.workflows.resume.folder import LaunchFolder
from stratckpt.workflows.resume.request import Request, folder_named
from stratckpt.workflows.resume.starting import Start, Takeover
from stratckpt.workflows.viewing import as_saved
from stratckpt.writing.sequence import Execution

_STRATEGY = "src_strategy_path_or_dir"


def own_load_path(request: Request) -> Location | None:
    """What the user's job loads, unless that is only what it has saved itself. It must be there:
    the pynative trainer would start from random weights.
    """
    job = request.job
    if not job.load_path:
        return None
    path = folder_named(job.load_path).resolve()
    if job.resumes and path in (request.root, request.root / "checkpoint"):
        return None
    if not path.exists():
        key = keys.LOAD_PATH if job.config.get(keys.LOAD_PATH) else OLD_LOAD_PATH
        message = f"nothing is saved yet, and there is no {path} to start from"
        raise JobError(job.config.problem(key, message, "correct it, or take it out"))
    return path


def first_launch(
    choices: Choices, request: Request, folder: LaunchFolder, execution: Execution
) -> Start:
    """The job's own start, on these devices. Weights cut for other degrees are resharded."""
    weights = own_load_path(request)
    job, new = fitted(
        request.job.with_keys(_loading_keys(request.job, weights)),
        request.devices,
        None,
        batch_size=choices.new_batch,
        is_new_batch=True,
        accepted=choices.accepted,
    )
    job = folder.saving_here(_with_skips(job, new, choices, request))
    if weights and (takeover := _takeover(job, new, weights, choices, request)):
        return takeover.copied(folder.start, execution)
    paths = absolute_path_keys(job.config)
    if job.model_folder:
        paths[keys.MODEL_FOLDER] = str(job.model_folder.resolve())
    return Start(job.with_keys(paths), new, job.batch_size(new))


def _loading_keys(job: Job, weights: Location | None) -> keys.Keys:
    """The keys that name those weights from any folder, or that load nothing."""
    stated = [key for key in (keys.LOAD_PATH, OLD_LOAD_PATH) if job.config.get(key)]
    found: keys.Keys = dict.fromkeys(stated, str(weights or ""))
    if job.resumes and not weights:
        found |= {RESUMES: False} if job.config.get(RESUMES) else {}
        found |= {keys.SKIPS_OPTIMIZER: True} if job.config.get(keys.CHECKPOINT) else {}
    return found


def _with_skips(job: Job, new: Parallelism, choices: Choices, request: Request) -> Job:
    """The job with its own skip and that of --skip-batches, counted in its new batches."""
    if job.trainer == "pynative":
        if choices.skip_batches:
            message = "nothing is saved yet, and the pynative trainer skips data only on a resume"
            raise StratckptError(message, where=request.root, hint="leave out --skip-batches")
        return job
    size = job.batch_size(new)
    own = skipped_samples(request.job.with_keys(_loading_keys(request.job, None)), None, ())
    if not (samples := own + choices.skip_batches * size):
        return job
    return job.with_keys(skip_keys(job, 0, samples, size, choices.accepted))


def _takeover(
    job: Job, new: Parallelism, weights: Location, choices: Choices, request: Request
) -> Takeover | None:
    """None where the job loads the weights as well on its new degrees as on its own."""
    own = request.job
    cuts_on_load = bool(own.loading and own.loading.is_checkpoint2)
    cuts_on_load |= own.config.switch(keys.RESHARDS_ON_LOAD)
    old = own.degrees(request.devices if own.trainer == "pynative" else None)
    is_restaged = new.pp > 1 and own.config.get(own.key("chunks")) != job.config.get(
        job.key("chunks")
    )
    if old.setting == new.setting and not is_restaged:
        return None
    strategy = own.config.get(_STRATEGY) or None
    reading = Reading(strategy=strategy, optimizer=False, accept=choices.accept)
    history = History(weights, reading)
    save = history.chosen()
    if cuts_on_load and not save.form.is_sharded:
        return None
    source = history.open(save)
    # Rank folders that a job loads without resharding them are cut for its own degrees.
    viewed = as_saved(source, reading, own if save.form.is_sharded and not cuts_on_load else None)
    writing = Writing(to=job, devices=request.devices, force=True)
    return Takeover.of(save, source, viewed, reading, writing)
