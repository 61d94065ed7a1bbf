"""A launch that goes on from a save."""

from collections.abc import Iterator
from contextlib import suppress

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.errors import StratckptError
from stratckpt.forms.history import History
from stratckpt.forms.own_job import own_job
from stratckpt.forms.places import Save
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job, read_job
from stratckpt.launching.described import Described
from stratckpt.launching.skipping import cleared_keys, samples_to_skip
from stratckpt.launching.target import Writing
from stratckpt.options import Reading
from stratckpt.workflows.resume.choices import Choices, is_same, skipped
from stratckpt.workflows.resume.fitting import as_it_saved, fitted
from stratckpt.workflows.resume.folder import LaunchFolder
from stratckpt.workflows.resume.request import Request
from stratckpt.workflows.resume.starting import Start, Takeover
from stratckpt.workflows.viewing import as_saved
from stratckpt.writing.sequence import Execution


def going_on(
    save: Save,
    choices: Choices,
    request: Request,
    history: History,
    folder: LaunchFolder,
    execution: Execution,
) -> Start:
    """Load the save, or a copy that an earlier launch has of it, if either fits; or else copy it.

    Raises `RiskError` if it holds a NaN.
    """
    takeover = _takeover(save, choices, request, history, folder)
    if start := takeover.in_place(execution):
        return start
    for copy in _copies_for(request.devices, choices, history):
        with suppress(StratckptError):  # A copy that has come to harm is only a lost shortcut.
            start = _takeover(copy, choices, request, history, folder).in_place(execution)
        if start:
            return start
    return takeover.copied(folder.start, execution)


def _copies_for(devices: int, choices: Choices, history: History) -> Iterator[Save]:
    """The copies of the chosen save that earlier launches on as many devices were given."""
    for number, launch in history.launches.items():
        if launch.devices == devices and is_same(launch.loaded, choices.loaded):
            copies = (save for save in history.saves if save.is_copy and save.launch == number)
            yield from filter(history.is_whole, copies)


def _takeover(
    save: Save, choices: Choices, request: Request, history: History, folder: LaunchFolder
) -> Takeover:
    reading = Reading(accept=choices.accept)
    source = history.open(save)
    viewed = as_saved(source, reading, _saved_job(save, source, request))
    origin = viewed.origin
    if not origin.resumes:
        raise StratckptError(
            f"{save} has no optimizer state or no step, so training cannot go on from it",
            where=save.path,
            hint="roll back with --step; or, to start anew from its weights, make the job load "
            "them without resuming, and save in another folder",
        )
    # During a ramp, a save has only the batch that was reached.
    saved = None if request.job.config.get(keys.BATCH_RAMP) else origin.position.batch_size
    job, new = fitted(
        request.job.with_keys(cleared_keys(request.job)),
        request.devices,
        Described(Outline.of(source), origin.degrees),
        batch_size=choices.batch_size(request, saved, history.launch),
        is_new_batch=choices.new_batch is not None,
        accepted=reading.accepted,
    )
    batch_size, own = job.batch_size(new), history.launch_of(save)
    skip = skipped(choices.skips(batch_size)) - skipped(own.skips if own else ())
    if not own:  # The user's job may say where the data of another's save is to go on.
        skip += samples_to_skip(origin, request.job, reading.accepted)
        skip -= samples_to_skip(origin, None, reading.accepted)
    writing = Writing(
        to=folder.saving_here(job),
        devices=request.devices,
        new_batch=choices.new_batch and batch_size,
        skip_samples=skip,
        force=True,
    )
    return Takeover.of(save, source, viewed, reading, writing)


def _saved_job(save: Save, source: Checkpoint, request: Request) -> Job | None:
    """The job that wrote a save: its launch's own, or else the user's as it must have been."""
    path = own_job(save)
    if save.launch and path:
        return Job.read(path)
    if given := read_job(request.reading.config):
        return given
    return as_it_saved(Job.read(path) if path else request.job, source)
