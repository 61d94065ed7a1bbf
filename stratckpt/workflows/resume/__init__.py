"""`resume`: prepare a job's next launch, in a folder of its own under the job's output folder.

1. If the last launch is what this command would prepare, and has saved nothing, give it again.
2. Otherwise take the lock, so that one node works while the others wait for its result.
3. Try the saves on the current line, the newest first, until one is finite. `going_on` fits the
   job to the devices and reshards if it must. With nothing saved, `first` does the same.
4. Write job.yaml, and then the record that makes the launch count.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

from stratckpt.errors import StratckptError, warn
from stratckpt.findings import Problem
from stratckpt.forms.history import History
from stratckpt.forms.launches import LOCK, Launch, launch_folder
from stratckpt.forms.places import Save
from stratckpt.forms.saves import FileName
from stratckpt.jobs.loading import RESUMES
from stratckpt.launching.skipping import DATA_SKIP
from stratckpt.options import Reading
from stratckpt.results.degrees import Setting
from stratckpt.results.resumed import Resumed
from stratckpt.risks import Risk, RiskError
from stratckpt.storage.listing import each
from stratckpt.storage.location import locate
from stratckpt.storage.locks import exclusive
from stratckpt.workflows.resume.choices import Choices, require_data_skip_unedited, stated_batch
from stratckpt.workflows.resume.first import first_launch, own_load_path
from stratckpt.workflows.resume.folder import LaunchFolder
from stratckpt.workflows.resume.going_on import going_on
from stratckpt.workflows.resume.notes import Notes
from stratckpt.workflows.resume.request import Request, digest
from stratckpt.workflows.resume.starting import Start
from stratckpt.writing.sequence import Execution


def resume(request: Request, execution: Execution) -> Resumed:
    seen = _history(request)
    if not _is_prepared(request, seen):
        if execution.dry_run:
            return _prepare(request, seen, execution, lambda: None)
        with exclusive(request.root / LOCK) as require_lock:
            before, seen = seen.launch, _history(request)
            # Those who waited take the same launch, whatever has turned up meanwhile.
            is_answered = (
                seen.launch != before and Notes.of(seen.launch).line == request.line_digest
            )
            if not is_answered and not _is_prepared(request, seen):
                return _prepare(request, seen, execution, require_lock)
    number = max(seen.launches)
    folder = LaunchFolder(launch_folder(request.root, number))
    return _result(folder, seen.launches[number], execution, was_prepared=True)


def _history(request: Request) -> History:
    """The saves.

    For as long as there are none, those of the run that the job resumes from count.
    """
    history = request.history()
    if not (request.job.resumes and request.job.load_path):
        return history
    has_saves = history.newest() if request.reading.step is None else history.saves
    path = None if has_saves else own_load_path(request)
    return request.history(path) if path else history


def _saves_to_try(request: Request, history: History) -> Iterator[Save]:
    """The save that --step names; or else the whole ones on the line, the newest first."""
    if (step := request.reading.step) is not None:
        if not (history.launches or history.saves):
            message = f"there is no step {step}, since nothing is saved"
            raise StratckptError(message, where=request.root, hint="leave out --step")
        yield history.at(step)
        return
    name = request.job.config.get(RESUMES)
    named = FileName.of(locate(name)) if isinstance(name, str) else None
    for save in history.candidates():
        # A job that names a file of another run resumes from that one, and not from the newest.
        is_foreign = named and save.folder.place.mark and not save.launch
        if not (is_foreign and named and named.step and named.step != save.stored.named_step):
            yield save


def _is_prepared(request: Request, history: History) -> bool:
    """Whether the last launch is the one that is asked for, and can still be started."""
    if not (last := history.launch):
        return False
    notes = Notes.of(last)
    folder = LaunchFolder(launch_folder(request.root, max(history.launches)))
    if (notes.job, last.devices) != (request.job_digest, request.devices):
        return False
    if not folder.job.is_file() or folder.has_saved or request.is_rollback > last.is_rollback:
        return False
    save = next(_saves_to_try(request, history), None)
    if not Choices.at(save, request, history).are_those_of(last):
        return False
    try:
        return notes.files == _files_digest(folder, notes, history)
    except (StratckptError, FileNotFoundError):  # What it was to load is gone.
        return False


def _prepare(
    request: Request, history: History, execution: Execution, require_lock: Callable[[], None]
) -> Resumed:
    folder = LaunchFolder.next(request)
    choices, start, unsound = _find_start(request, history, folder, execution)
    for problem in history.passed_over:
        warn(f"passed over: {problem.message}")
    for save, problem in unsound.items():
        warn(f"passed over: {save} is not finite, in {problem.text}")
    loaded, (job_batch, job_dp) = start.in_place, stated_batch(request)
    notes = Notes(
        job=request.job_digest,
        line=request.line_digest,
        skip_batches=choices.skip_batches,
        new_batch=choices.new_batch,
        accept=list(choices.accept),
        job_batch=job_batch,
        job_dp=job_dp,
        job_data_skip=request.job.config.get(DATA_SKIP),
        setting=asdict(start.parallelism.setting),
        batch_size=start.batch_size,
        resharded=start.is_copied,
        in_place=loaded.name if loaded else None,
    )
    if not execution.dry_run:
        notes = replace(notes, files=_files_digest(folder, notes, history))
    record = Launch(
        loaded=choices.loaded,
        devices=request.devices,
        is_rollback=request.is_rollback or bool(unsound),
        not_finite=tuple(save.name for save in unsound),
        skips=choices.skips(start.batch_size),
        notes=notes.as_json(),
    )
    if not execution.dry_run:
        require_lock()
        if not start.is_copied:
            folder.discard_start()
        folder.publish(start.job.text, record)
    return _result(folder, record, execution, was_prepared=False)


def _find_start(
    request: Request, history: History, folder: LaunchFolder, execution: Execution
) -> tuple[Choices, Start, dict[Save, Problem]]:
    """The start from the newest sound save, with the later saves that were not finite."""
    unsound: dict[Save, Problem] = {}
    for save in _saves_to_try(request, history):
        choices = Choices.at(save, request, history)
        choices.require_skips_kept(request, history.launch)
        require_data_skip_unedited(request, history.launch)
        try:
            return choices, going_on(save, choices, request, history, folder, execution), unsound
        except RiskError as error:
            if error.risk is not Risk.NOT_FINITE or request.reading.step is not None:
                raise
            unsound[save] = error.problem
    _require_nothing_lost(request, history, unsound)
    choices = Choices.at(None, request, history)
    return choices, first_launch(choices, request, folder, execution), unsound


def _require_nothing_lost(request: Request, history: History, unsound: dict[Save, Problem]) -> None:
    """Refuse to start from the beginning a run that has been further."""
    anew = "to start anew, give the job another folder to save in"
    if unsound:
        oldest, problem = [*unsound.items()][-1]
        message = f"no save is finite. The oldest, {oldest}, has {problem.text}"
        hint = f"name a place with earlier saves by --from; or, {anew}"
        raise StratckptError(message, where=request.root, hint=hint)
    # A kill cuts short only one save of a launch. More mean that ranks are out of sight.
    broken = Counter(save.series for save in history.saves if not history.is_abandoned(save))
    if max(broken.values(), default=0) > 1:
        message = f"none of its saves is whole: {history.passed_over[-1].message}"
        raise StratckptError(message, where=request.root, hint=f"restore the files; or, {anew}")
    if history.launch and (loaded := history.launch.loaded):
        message = (
            f"its last launch went on from global step {loaded.global_step}, but no save is left"
        )
        hint = f"restore {loaded.text}, or name a copy of the run by --from; or, {anew}"
        raise StratckptError(message, where=request.root, hint=hint)


def _files_digest(folder: LaunchFolder, notes: Notes, history: History) -> str:
    """A digest that changes when a file that the launch loads is written or removed."""
    if notes.in_place:
        files = history.at(notes.in_place).stored.files()
    elif notes.resharded:
        files = History(folder.start, Reading()).chosen().stored.files()
    else:
        return ""
    return digest(each(lambda file: (file.name, file.status()), sorted(files), folder.path))


def _result(
    folder: LaunchFolder, record: Launch, execution: Execution, *, was_prepared: bool
) -> Resumed:
    notes, loaded = Notes.of(record), record.loaded
    return Resumed(
        job=Path(folder.job.path),
        global_step=loaded.global_step if loaded else None,
        resharded=notes.resharded,
        setting=Setting(**notes.setting),
        devices=record.devices,
        global_batch_size=notes.batch_size,
        save=loaded.text if loaded else None,
        skipped_batches=sum(skip.batches for skip in record.skips),
        not_finite=record.not_finite,
        was_prepared=was_prepared,
        dry_run=execution.dry_run,
    )
