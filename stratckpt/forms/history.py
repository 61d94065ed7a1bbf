"""Every save under a folder or bucket, in every form and launch, and the one that is meant.

1. `places` lists the saves by their names, and reads the records of `resume`'s launches.
2. `lineage` puts those on the current line in order, reading counters only to compare launches.
3. `History` opens them in turn, until one is whole.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

from stratckpt.checkpoint.checks.coverage import with_coverage
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault, FormatError, Problem, ProblemError, SchemaError
from stratckpt.forms.checking import inspected, require_usable
from stratckpt.forms.launches import Launch, SaveId, launch_roots
from stratckpt.forms.lineage import BY_POSITION, Fork, Lineage
from stratckpt.forms.own_job import own_job
from stratckpt.forms.places import PLACE_MARK, Place, Save
from stratckpt.forms.registry import require_form
from stratckpt.forms.selecting import StepChoice, choices, no_such_step, several_saves
from stratckpt.options import Reading
from stratckpt.record.unfinished import unfinished_problem
from stratckpt.storage.listing import each
from stratckpt.storage.location import Location, locate
from stratckpt.text import numbered

_TOO_MANY_KILLS = 3
_RESTORE = "restore the missing files, or go back on purpose with --step"


class History:
    """The saves of one run. Nothing is read before it is needed."""

    def __init__(self, root: Location, reading: Reading, also: Iterable[Location] = ()) -> None:
        """`also` names further places to look. Any of them may be empty, or not exist."""
        self.root, self.reading = root, reading
        others = {path.resolve(): path for path in also}
        others.pop(root.resolve(), None)
        self._places = [Place(root, reading, is_root=True)]
        self._places += [Place(path, reading, is_root=False) for path in others.values()]
        self.place = self._places[0]
        self._lineage = Lineage(self._places, self.is_whole)
        self._passed: list[Save] = []
        self._flaws: dict[Save, Problem | None] = {}
        self._opened: tuple[Save, Checkpoint] | None = None

    @classmethod
    def of(cls, run: Location, reading: Reading) -> "History":
        """The history of a RUN argument, with any other place that `--step` names."""
        place, mark, _ = str(reading.step).rpartition(PLACE_MARK)
        root, *also = launch_roots(run) or [run]
        return cls(root, reading, [*also, *([locate(place)] if mark else ())])

    # Launches.

    @property
    def launches(self) -> Mapping[int, Launch]:
        """The records of `resume`'s launches by number, with those that only a mirror has."""
        return self._lineage.launches

    @property
    def launch(self) -> Launch | None:
        """The record of the last launch."""
        return self.launches[max(self.launches)] if self.launches else None

    def launch_of(self, save: Save) -> Launch | None:
        """The record of the launch that wrote a save, or that a copy was made for."""
        return save.folder.place.launches.get(save.launch)

    # Saves.

    @cached_property
    def saves(self) -> list[Save]:
        """Every save, whole or not and abandoned or not, the furthest on first."""
        each(lambda save: save.position, self._found, self.root)
        placed: dict[Save, Save] = {}
        for _, group in groupby(self._found, key=lambda save: save.series):
            # One that is too damaged to tell stays beside its neighbour by name.
            series = list(group)
            neighbour = next((save for save in series if save.position), series[0])
            for save in series:
                placed[save] = neighbour = save if save.position else neighbour
        return sorted(placed, key=lambda save: BY_POSITION(placed[save]), reverse=True)

    def is_abandoned(self, save: Save) -> bool:
        """Whether training has gone on without it: after a rollback, or past the tracker."""
        return save not in self._line

    def candidates(self) -> Iterator[Save]:
        """The whole saves on the current line, the newest first. Raises at an undecided fork.

        With none, nothing has been saved yet, and a job may start afresh.
        """
        is_empty = True
        for save in self._whole_saves():
            self._require_only_kills(least=_TOO_MANY_KILLS)
            is_empty = False
            yield save
        if is_empty:
            self._require_only_kills(least=_TOO_MANY_KILLS if self.launches else 2)

    def _require_only_kills(self, least: int) -> None:
        """Refuse to go back past a launch of `least` saves or more, none of which is whole.

        A kill cuts short only the last. Several mean ranks out of sight, or a wrong strategy.
        """
        flaws = Counter(save.series for save in self._passed)
        for save in self._passed:
            is_all = least <= flaws[save.series] == len(save.series.saves)
            if is_all and (flaw := self.flaw(save)):
                message = f"none of its saves is whole: {save.stored} {flaw.message}"
                raise replace(flaw, message=message, hint=_RESTORE).error()

    def _whole_saves(self) -> Iterator[Save]:
        self._passed = []
        for save in self._lineage.doubtful():
            if save.series.doubt and self.is_whole(save):
                raise save.series.doubt.error()
        forks = list(self._lineage.forks())
        for save in self._lineage.saves():
            for fork in forks:
                if BY_POSITION(save) < BY_POSITION(fork.ahead):
                    raise _undecided(fork)
            if self.is_whole(save):
                yield save
            else:
                self._passed.append(save)

    @property
    def passed_over(self) -> list[Problem]:
        """Why each save that `candidates` or `chosen` has gone past is not whole."""
        flaws = ((save, self.flaw(save)) for save in self._passed)
        return [replace(x, message=f"{save.stored} {x.message}") for save, x in flaws if x]

    def newest(self) -> Save | None:
        """The first of the `candidates`."""
        return next(self.candidates(), None)

    def at(self, wanted: int | str) -> Save:
        """The save that `--step` names, whole or not. One on the current line comes first."""
        if choice := StepChoice.of(wanted):
            found = choice.among(self._found, self.root)
        else:
            found = [save for save in self._found if save.name == wanted]
        if not found:
            self.require_saves()
            [only, *others] = self._found
            if choice and not others and not only.stored.step and only.global_step is None:
                return only  # It has no step to contradict the one that is asked for.
            raise no_such_step(wanted, self.saves, self.root)
        is_decided = not any(self._lineage.forks()) and not any(self._lineage.doubtful())
        if found[1:] and is_decided:
            found = self._on_line(found) or found
        if found[1:]:
            found = [save for save in found if self.is_whole(save)] or found[:1]
        if rivals := [save for save in found[1:] if not self._are_alike(save, found[0])]:
            raise several_saves(wanted, [found[0], *rivals], self.root)
        return found[0]

    def chosen(self) -> Save:
        """The save that a command reads: that of `--step`, or else the newest that is whole.

        With none whole it is the newest, whose problems then say what is wrong.
        """
        if self.reading.step is not None:
            return self.at(self.reading.step)
        if not self.launches and len(self._found) == 1 and not self._found[0].series.doubt:
            return self._found[0]
        if save := next(self._whole_saves(), None):
            return save
        self.require_saves()
        self._passed = []
        if doubt := next((save.series.doubt for save in self._lineage.doubtful()), None):
            raise doubt.error()
        if save := next(self._lineage.saves(), None):
            return save
        message = "each of its saves is unfinished, or was abandoned by a rollback"
        hint = "`stratckpt show RUN --steps` lists them; pick one with --step"
        raise Problem(message, self.root, hint=hint, fault=Fault.UNFINISHED).error()

    def require_saves(self) -> None:
        """Refuse a run in which nothing is saved, saying what it holds instead."""
        if self._found:
            return
        for absence in self.place.by_hand.absences:
            raise absence
        if self.launches:
            hint = "wait until training has saved a step"
            raise StratckptError("its launches have saved nothing yet", where=self.root, hint=hint)
        self.root.status()
        require_form(self.root)

    # One save.

    def job_of(self, save: Save) -> Location | None:
        """The YAML of the job that wrote a save, if one can be found."""
        return own_job(save)

    def id_of(self, save: Save) -> SaveId:
        return SaveId(save.name, save.global_step, save.samples)

    def flaw(self, save: Save) -> Problem | None:
        """Why a save is cut short or unfinished. Its message follows the save's name."""
        if save not in self._flaws:
            self._flaws[save] = self._find_flaw(save)
        return self._flaws[save]

    def is_whole(self, save: Save) -> bool:
        """Whether all of it was written. It may still be unfit to read, as by a wrong strategy."""
        return self.flaw(save) is None

    def inspect(self, save: Save, *, sample: bool = False) -> Checkpoint:
        """Read a save's headers. Its `problems` has what is wrong with them."""
        return inspected(self._headers(save), self.reading, sample=sample)

    def open(self, save: Save) -> Checkpoint:
        """Read a save's headers, and raise for what is wrong with them."""
        checkpoint = self.inspect(save, sample=True)
        require_usable(checkpoint, self.reading, in_part=False)
        return checkpoint

    @cached_property
    def _found(self) -> list[Save]:
        return [save for place in self._places for folder in place.folders for save in folder.saves]

    @cached_property
    def _line(self) -> set[Save]:
        return set(self._lineage.saves())

    def _on_line(self, saves: Sequence[Save]) -> list[Save]:
        return [save for save in self._lineage.saves() if save in saves]

    def _are_alike(self, a: Save, b: Save) -> bool:
        """Whether two saves hold the same values: one is a copy or a mirror of the other."""
        names = [x.folder.copy_of.text if x.folder.copy_of else x.name for x in (a, b)]
        is_same = len({name.rpartition(PLACE_MARK)[2] for name in names}) == 1
        if a.folder is b.folder:  # A recorded launch that is started again repeats itself.
            is_same |= a.form is not b.form or a.launch > 0
        else:
            is_same |= not (self.is_abandoned(a) or self.is_abandoned(b))
        is_counted = a.position is not None and a.position.is_counted
        return is_same and is_counted and BY_POSITION(a) == BY_POSITION(b)

    def _headers(self, save: Save) -> Checkpoint:
        if not self._opened or self._opened[0] is not save:
            self._opened = save, save.stored.open()
        return self._opened[1]

    def _find_flaw(self, save: Save) -> Problem | None:
        try:
            checkpoint = with_coverage(self._headers(save), optimizer=self.reading.optimizer)
        except FileNotFoundError as error:  # The trainer has just removed it.
            return _flaw(f"has lost {error.filename}", save)
        except ProblemError as error:
            is_damage = isinstance(error, FormatError) and not isinstance(error, SchemaError)
            if is_damage and error.where in map(str, save.stored.files()):
                return _flaw(f"has a damaged {locate(error.where).name}: {error.message}", save)
            is_unfinished = error.problem.fault is Fault.UNFINISHED
            return _flaw(f"is unfinished: {error.message}", save) if is_unfinished else None
        faults = {problem.fault for problem in checkpoint.problems}
        if Fault.MISSING_SHARDS in faults and Fault.SHARD_MISMATCH not in faults:
            lost = checkpoint.lost_ranks
            return _flaw(f"lacks {numbered('rank', lost) if lost else 'shards'}", save)
        unfinished = save.stored.unfinished_problem(checkpoint, optimizer=self.reading.optimizer)
        if not unfinished and save.path.is_dir():
            unfinished = unfinished_problem(save.path)
        return unfinished and _flaw(f"is unfinished: {unfinished.message}", save)


def job_of(path: Location, reading: Reading) -> Location | None:
    """The YAML of the job that wrote the save which a command would read, if one can be found."""
    return own_job(History.of(path, reading).chosen())


def _flaw(message: str, save: Save) -> Problem:
    hint = "restore the missing files, or delete the incomplete step"
    return Problem(message, save.path, hint=hint, fault=Fault.INCOMPLETE_STEP)


def _undecided(fork: Fork) -> StratckptError:
    behind, ahead = fork
    return Problem(
        f"the last launch has reached {behind}, but an earlier one reached {ahead}, and nothing "
        "says whether that was a rollback or a false start",
        behind.path,
        hint=f"give {choices([behind, ahead])}",
        fault=Fault.MIXED_STEPS,
    ).error()
