"""Finding the saves in a run's folder: those of launches made by hand, and those of `resume`'s."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from stratckpt.forms.form import Form
from stratckpt.forms.launches import START, Launch, SaveId, launch_folders, read_launch
from stratckpt.forms.registry import SINGLE, forms_in
from stratckpt.forms.stored import NoSavesError, Position, Series, StoredSave
from stratckpt.options import Reading
from stratckpt.storage.listing import each
from stratckpt.storage.location import Location

PLACE_MARK = "::"
"""In a save's name, what follows the path of a place other than the run's own folder."""


@dataclass(frozen=True, eq=False)
class Save:
    """One save in a history."""

    stored: StoredSave
    series: Series
    form: Form
    folder: "RunFolder"

    @property
    def path(self) -> Location:
        """The folder of its rank folders, its own folder, or its one file."""
        return self.stored.path

    @property
    def launch(self) -> int:
        """The number of its launch's folder. 0 for a launch made by hand."""
        return self.folder.launch

    @property
    def is_copy(self) -> bool:
        """Whether `resume` made it from another save, and training did not write it."""
        return self.folder.copy_of is not None

    @property
    def position(self) -> Position | None:
        """How far training had come. A copy stands where its original does."""
        original = self.folder.copy_of
        if original and original.global_step:
            return Position(original.global_step, original.samples, self.stored.named_step)
        return self.stored.position

    @property
    def global_step(self) -> int | None:
        return self.position.global_step if self.position else None

    @property
    def samples(self) -> int | None:
        return self.position.samples if self.position else None

    @property
    def strategy(self) -> Location | None:
        return self.stored.strategy

    @property
    def file_name(self) -> str | None:
        """The name of the lowest rank's file, where `path` holds other saves too."""
        return self.stored.files()[0].name if self.stored.label else None

    @cached_property
    def name_in_place(self) -> str:
        return str((self.path / self.stored.label).relative_to(self.folder.place.path))

    @property
    def name(self) -> str:
        """What `--step` takes to select it and no other."""
        return self.folder.place.mark + self.name_in_place

    def __str__(self) -> str:
        return f"global step {self.global_step}" if self.global_step else str(self.stored)


@dataclass(frozen=True)
class Chain:
    """The series of one form in one folder, the first launch first."""

    series: Sequence[Series]
    saves: Mapping[StoredSave, Save]


@dataclass(frozen=True, eq=False)
class RunFolder:
    """A folder that a trainer or a reshard wrote into. It is listed when first asked about."""

    path: Location
    place: "Place"
    launch: int = 0
    copy_of: SaveId | None = None
    absences: list[NoSavesError] = field(default_factory=list)
    """Why a form that it looks like has no saves."""

    @cached_property
    def chains(self) -> list[Chain]:
        chains = []
        for form in [SINGLE] if self.place.is_file else forms_in(self.path):
            try:
                found = form.series(self.path, self.place.reading)
            except NoSavesError as error:
                self.absences.append(error)
            else:
                saves = {x: Save(x, series, form, self) for series in found for x in series.saves}
                chains.append(Chain(found, saves))
        return chains

    @property
    def saves(self) -> list[Save]:
        """The saves of each form, with the last launch's newest first."""
        return [
            chain.saves[stored]
            for chain in reversed(self.chains)
            for series in reversed(chain.series)
            for stored in series.saves
        ]


class Place:
    """A run's folder, or a bucket that mirrors one, with the launch folders in it."""

    def __init__(self, path: Location, reading: Reading, *, is_root: bool) -> None:
        self.path, self.reading = path, reading
        self.is_file = path.exists() and not path.is_dir()
        self.mark = "" if is_root else f"{path.resolve()}{PLACE_MARK}"
        self.by_hand = RunFolder(path, self)
        folders = {} if self.is_file else launch_folders(path)
        records = zip(folders, each(read_launch, list(folders.values()), path), strict=True)
        self.launches: dict[int, Launch] = {n: record for n, record in records if record}
        self.launched = {n: RunFolder(folders[n], self, n) for n in self.launches}
        self.starts = {
            n: RunFolder(folders[n] / START, self, n, record.loaded)
            for n, record in self.launches.items()
        }
        """What `resume` resharded for each launch: a save, or a first launch's weights."""
        self.copies = {n: start for n, start in self.starts.items() if start.copy_of}

    @property
    def folders(self) -> list[RunFolder]:
        """The run folders: the last launch's first, and then the copies."""
        return [*reversed(self.launched.values()), self.by_hand, *reversed(self.copies.values())]

    def mirrors(self, other: "Place") -> bool:
        """Whether this holds launches of the same history as `other`, and none that differ."""
        common = self.launches.keys() & other.launches.keys()
        return bool(self.launches) and all(self.launches[n] == other.launches[n] for n in common)
