"""A first launch: from random weights, or from those that the job itself loads."""

from stratckpt.errors import StratckptError
from stratckpt.forms.history import History
from stratckpt.forms.saves import WEIGHTS_FOLDER
from stratckpt.jobs import keys
from stratckpt.jobs.adapting import written_degrees
from stratckpt.jobs.job import Job
from stratckpt.jobs.loading import CHECKPOINT2, OLD_LOAD_PATH, RESUMES
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.jobs.paths import absolute_path_keys
from stratckpt.jobs.yaml_values import JobError
from stratckpt.launching.fit.loading import has_layouts_of
from stratckpt.launching.skipping import skip_keys, skipped_samples
from stratckpt.launching.target import Writing
from stratckpt.options import Reading
from stratckpt.storage.location import Location
from stratckpt.workflows.resume.choices import Choices
from stratckpt.workflows.resume.fitting import as_it_saved, fitted
from stratckpt.workflows.resume.folder import LaunchFolder
from stratckpt.workflows.resume.request import Request, folder_named
from stratckpt.workflows.resume.starting import Start, Takeover
from stratckpt.workflows.viewing import as_saved
from stratckpt.writing.sequence import Execution

_STRATEGY = "src_strategy_path_or_dir"


def own_load_path(request: Request) -> Location | None:
    """What the user's job loads, unless that is only what it has saved itself.

    It must be there, since the pynative trainer would start from random weights.
    """
    job = request.job
    if not job.load_path:
        return None
    path = folder_named(job.load_path).resolve()
    own = request.root, *request.own_folders
    if job.resumes and any(path in (folder, folder / WEIGHTS_FOLDER) for folder in own):
        return None
    if not (path.is_file() or path.files() or path.folders()):
        key = keys.LOAD_PATH if job.config.get(keys.LOAD_PATH) else OLD_LOAD_PATH
        message = f"nothing is saved yet, and there is nothing in {path} to start from"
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
    if weights and (takeover := _recut(job, new, weights, choices, request)):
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


def _recut(
    job: Job, new: Parallelism, weights: Location, choices: Choices, request: Request
) -> Takeover | None:
    """The reshard of the weights that the job loads. None where it can load them as they are."""
    own = request.job
    cuts_on_load = own.loading == CHECKPOINT2 or own.config.switch(keys.RESHARDS_ON_LOAD)
    old = written_degrees(own, new, own.counts.layers)
    if cuts_on_load and old.mp == new.mp:  # A loader moves no fused rows, but only mp moves them.
        return None
    is_as_written = old.setting == new.setting and old.is_staged_like(new)
    strategy = own.config.get(_STRATEGY) or None
    reading = Reading(strategy=strategy, optimizer=False, accept=choices.accept)
    history = History(weights, reading)
    try:
        save = history.chosen()
        if not save.form.is_sharded and (cuts_on_load or is_as_written):
            return None
        source = history.open(save)
        viewed = as_saved(source, reading, as_it_saved(own, source))
        writing = Writing(to=job, devices=request.devices, force=True)
        takeover = Takeover.of(save, source, viewed, reading, writing)
    except StratckptError:
        if is_as_written:  # Nothing is known against the job as its author wrote it.
            return None
        raise
    is_cut_alike = has_layouts_of(source, takeover.prepared.assignment.strategy)
    return None if is_as_written and is_cut_alike else takeover
