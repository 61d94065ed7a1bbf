"""The saves in a Checkpoint 2.0 folder, and which of them its tracker vouches for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, cmp_to_key

from stratckpt.checkpoint.counters import GLOBAL_STEP, SAMPLES
from stratckpt.checkpoint.model import Checkpoint, Step
from stratckpt.findings import Fault, Problem
from stratckpt.forms.checkpoint2 import files
from stratckpt.forms.checkpoint2.common import read_common, step_of
from stratckpt.forms.checkpoint2.files import COMMON, LATEST, METADATA
from stratckpt.forms.checkpoint2.reading import open_iteration
from stratckpt.forms.launches import RECORD
from stratckpt.forms.stored import Position, Series, StoredSave
from stratckpt.storage.location import Location
from stratckpt.text import some


class Iteration(StoredSave):
    """One iteration's folder. `before` is the one with the next lower number."""

    noun = "iteration"

    def __init__(self, folder: Location, before: Location | None = None) -> None:
        self.path, self._before = folder, before
        self.number = files.iteration_number(folder)
        self.is_past_tracker = False

    def open(self) -> Checkpoint:
        return open_iteration(self.path)

    def files(self) -> list[Location]:
        found = self.path.files()
        marks = [self.path / name for name in (COMMON, METADATA) if self.path / name in found]
        others = (path for path in found if path.name == files.ADAPTER_MANIFEST)
        return [*marks, *_weight_files(self.path), *others]

    def sizes(self) -> Mapping[object, int]:
        # common.json grows with its numbers, so only its presence counts.
        return {path.name: path.status().size * (path.name != COMMON) for path in self.files()}

    def read_position(self) -> Position:
        common = read_common(self.path)
        step = step_of(common, is_pynative=SAMPLES in common)
        if GLOBAL_STEP not in common and self.number:
            common[GLOBAL_STEP] = self.number
        position = Position.of(common, step or self._numbered_step)
        return position._replace(steps_done=self.number or position.steps_done)

    @property
    def step(self) -> Step | None:
        return super().step or self._numbered_step

    def unfinished_problem(self, checkpoint: Checkpoint, *, optimizer: bool) -> Problem | None:
        lacked = None
        if not (self.path / COMMON).exists():  # It is written after the weights.
            lacked = COMMON
        elif self.is_past_tracker and checkpoint.lost_ranks:
            lacked = "some ranks' files"
        elif optimizer and not (self.path / METADATA).exists() and not _has_state(self.path):
            # One device has no metadata.json to list its optimizer file.
            is_expected = _has_state(self._before) if self._before else self.is_past_tracker
            lacked = "its optimizer file" if is_expected else None
        if not lacked:
            return None
        hint = "wait until training has finished saving, or pick another --step"
        return Problem(f"it lacks {lacked}", self.path, hint=hint, fault=Fault.UNFINISHED)

    def pointers(self, successor: StoredSave | None) -> dict[Location, bytes | None]:
        tracker = self.path.parent / LATEST
        if not tracker.is_file() or files.tracked_number(tracker) != self.number:
            return {}
        return {
            tracker: b"%d" % (successor.number or 0) if isinstance(successor, Iteration) else None
        }

    @property
    def _numbered_step(self) -> Step | None:
        return None if self.number is None else Step(0, self.number)


@dataclass(frozen=True, eq=False)
class _Tracked(Series):
    """A folder of iterations. All launches share it, and the tracker names the last one written.

    Any that is further on is unfinished, or was left behind by a rollback.
    """

    last: StoredSave | None = None

    def finished(self) -> Iterator[StoredSave]:
        if self.last:
            yield self.last
            yield from self._earlier

    @cached_property
    def _earlier(self) -> list[StoredSave]:
        """The saves before the last, by position: a change of batch rescales their numbers."""
        by_position = cmp_to_key(Position.compare)
        in_order = sorted(self.saves, key=lambda save: by_position(_estimate(save)), reverse=True)
        return in_order[in_order.index(self.last) + 1 :] if self.last else []


def series_in(path: Location) -> Series:
    """The iterations at or in `path`."""
    if files.is_iteration(path):
        return Series([Iteration(path)])
    folders = list(files.iterations_in(path).values())
    saves = [Iteration(*pair) for pair in zip(folders, [*folders[1:], None], strict=True)]
    last, doubt = _last_finished(saves, folders[0].parent / LATEST)
    for save in saves[: saves.index(last) if last else None]:
        save.is_past_tracker = True
    return _Tracked(saves, doubt, last)


def _last_finished(
    saves: list[Iteration], tracker: Location
) -> tuple[Iteration | None, Problem | None]:
    """The iteration that the tracker names, or else why none can be taken."""
    text, number = files.read_tracker(tracker), files.tracked_number(tracker)
    if named := next((save for save in saves if save.number == number), None):
        return named, None
    if (tracker.absolute().parent.parent / RECORD).is_file():
        # One job wrote all of these in turn, so each was finished before the next was begun.
        ceiling = (saves[0].number or 0) if number is None else number
        return next((save for save in saves if (save.number or 0) < ceiling), None), None
    listing, hint = some([str(save.number) for save in saves], 8), "pick one with --step"
    if text:
        message = f"there is no iteration {text[:20]}; found {listing}"
        return None, Problem(message, tracker, hint=hint, fault=Fault.UNREADABLE)
    state = "empty" if tracker.exists() else "missing"
    message = f"{LATEST} is {state}, so no save is known to have finished; found {listing}"
    return None, Problem(message, tracker.parent, hint=hint, fault=Fault.UNFINISHED)


def _estimate(save: StoredSave) -> Position:
    """A save's position or, where its counters are damaged, the step in its folder's name."""
    return save.position or Position(global_step=save.step.step if save.step else None)


def _weight_files(folder: Location) -> list[Location]:
    return sorted(path for path in folder.files() if files.WEIGHT_FILE.fullmatch(path.name))


def _has_state(folder: Location) -> bool:
    named = (files.WEIGHT_FILE.fullmatch(path.name) for path in folder.files())
    return any(found and found[2] == "opt" for found in named)
