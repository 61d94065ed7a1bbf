"""Opening a RUN argument: choosing one of its saves, and reading that save's headers."""

from contextlib import suppress
from dataclasses import replace

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault
from stratckpt.forms.checking import require_usable
from stratckpt.forms.form import Form
from stratckpt.forms.history import History
from stratckpt.forms.registry import form_of
from stratckpt.options import Reading
from stratckpt.record.unfinished import unfinished_problem
from stratckpt.storage.location import Location
from stratckpt.weights.files import SUFFIXES


def open_run(path: Location, reading: Reading, *, in_part: bool = False) -> Checkpoint:
    """Open the save that `reading` chooses, and raise for what is wrong with its headers.

    `in_part` lets a machine see only some ranks' files. The caller checks that they are enough.
    """
    checkpoint = inspect_run(path, reading, in_part=in_part, sample=True)
    if in_part:
        _require_step(checkpoint, reading)
    require_usable(checkpoint, reading, in_part=in_part)
    return checkpoint


def inspect_run(
    path: Location, reading: Reading, *, in_part: bool = False, sample: bool = False
) -> Checkpoint:
    """Open the save that `reading` chooses, with what is wrong with it in its `problems`.

    It reads only headers, unless `sample` asks to compare each file with the folder's record.
    """
    if path.is_dir() and not in_part and (unfinished := unfinished_problem(path)):
        raise unfinished.error()
    history = History.of(path, reading)
    save = history.chosen()
    checkpoint = history.inspect(save, sample=sample)
    notes = [replace(p, message=f"{p.message}; using {save}") for p in history.passed_over]
    return replace(checkpoint, problems=[*checkpoint.problems, *notes])


def home_of_save(path: Location, reading: Reading) -> tuple[Location, Form | None]:
    """The folder of the launch that wrote the chosen save, and its form; or else the run's."""
    with suppress(StratckptError):
        save = History.of(path, reading).chosen()
        return save.folder.path, save.form
    return path, form_of(path)


def weight_paths(path: Location, reading: Reading) -> list[Location]:
    """The weight files to check one by one, where a run's cannot be opened together."""
    history = History.of(path, reading)
    return [file for file in history.chosen().stored.files() if file.suffix in SUFFIXES]


def _require_step(checkpoint: Checkpoint, reading: Reading) -> None:
    fell_back = any(problem.fault is Fault.INCOMPLETE_STEP for problem in checkpoint.problems)
    if reading.step is None and checkpoint.step and (checkpoint.lost_ranks or fell_back):
        raise StratckptError(
            "this machine sees only some ranks' files, so others might pick another step",
            where=checkpoint.path,
            hint=f"give every machine the same one, such as --step {checkpoint.step}",
        )
