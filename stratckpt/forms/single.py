"""One weight file, or a folder of them that has neither an index nor rank folders.

Such a folder may hold the parts of one model, one device's saves side by side, or ranks' shards
under numbered names.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from string import digits

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.findings import Fault, FormatError, Problem
from stratckpt.forms import parts
from stratckpt.forms.checkpoint2.files import saving_ranks
from stratckpt.forms.form import Form, Request
from stratckpt.forms.ranks import rank_folders, rank_of_folder, strategy_folder_for
from stratckpt.forms.restarts import by_launch
from stratckpt.forms.resuming import note_side_files
from stratckpt.forms.saves import FileGroup, FileName, grouped
from stratckpt.forms.shards import Shards
from stratckpt.forms.stored import Series, WholeSave
from stratckpt.options import Reading
from stratckpt.planning.plan import OutputFile, Plan, Task, contents_for
from stratckpt.storage.listing import files_in
from stratckpt.storage.location import Location, locate
from stratckpt.strategy.loading import STRATEGY_FOLDER, load_strategy
from stratckpt.text import some
from stratckpt.weights.files import SUFFIXES, WeightIndexer
from stratckpt.weights.kinds import kind_of_file


class Single(Form):
    trainers = ("graph",)

    def recognises(self, path: Location) -> bool:
        if not path.is_dir():
            return path.is_file() and kind_of_file(path).holds_weights
        if numbered := _numbered_files(path):
            return numbered[0][1].suffix == ".safetensors" or self.recognises(numbered[0][1])
        if (path / STRATEGY_FOLDER).is_dir():
            return False
        loose = files_in(path, SUFFIXES)
        if any(file.suffix == ".safetensors" for file in loose):
            return True
        is_unclaimed = bool(loose) and not any("strategy" in file.name for file in loose)
        return is_unclaimed and self.recognises(loose[0])

    def series(self, path: Location, reading: Reading) -> Sequence[Series]:
        if not path.is_dir():
            opener = partial(_open_file, path, reading)
            return [Series([WholeSave(path, opener, lambda: [path], "", FileName.of(path).step)])]
        if strategy := self.strategy_path(path, reading):
            names: dict[int, list[str]] = {}
            for rank, file in _numbered_files(path):
                names.setdefault(rank, []).append(file.name)
            launches = by_launch(dict.fromkeys(names, path), names, lambda: None)
            return Shards(path, path, launches, strategy, reading).series()
        return _side_by_side(path, reading)

    def strategy_path(self, path: Location, reading: Reading) -> Location | None:
        if reading.whole or not _numbered_files(path):
            return None
        if reading.strategy:
            return locate(reading.strategy)
        if (path / STRATEGY_FOLDER).is_dir():
            return path / STRATEGY_FOLDER
        beside = [file for file in files_in(path, (".ckpt", ".json")) if "strategy" in file.name]
        return beside[0] if len(beside) == 1 else None

    def is_run(self, folder: Location, reading: Reading) -> bool:
        if any(map(parts.is_numbered_part, files := parts.loose_files(folder))):
            return True
        if any(file.stem == parts.HYPER_PARAMETERS for file in files):
            return len(files) > 1
        try:
            return self.strategy_path(folder, reading) is not None and self.recognises(folder)
        except FormatError:
            return False  # The damaged file is then a finding by itself.

    def is_index(self, file: Location) -> bool:
        return parts.is_index(file) and parts.part_index(file.parent) == file

    def plan(
        self, request: Request, name: str = "-", metadata: Mapping[str, str] | None = None
    ) -> Plan:
        """Plan the one file, whose whole path is `name`."""
        note_side_files(request.source)
        file_format = SUFFIXES[f".{request.form}"]
        contents = contents_for(
            request.source, file_format, request.assignment.entries[0], metadata=metadata
        )
        if file_format == "ckpt" and metadata:  # It has no other place for notes.
            contents = replace(contents, strings={**contents.strings, **metadata})
        return Plan([Task(0, (OutputFile(name, contents),))])

    def with_suffix(self, file: Location, suffix: str) -> bytes | None:
        return parts.index_with_suffix(file, suffix) if parts.is_index(file) else None


def _weight_files(folder: Location) -> list[Location]:
    files = parts.loose_files(folder)
    return [file for file in files if file.suffix != ".ckpt" or "strategy" not in file.name]


def _side_by_side(folder: Location, reading: Reading) -> list[Series]:
    """The saves of one device, or the one save whose parts the files are."""
    groups = grouped((0, file) for file in _weight_files(folder))
    prefixes = {FileName.of(file).prefix for group in groups for file in group.paths}
    is_mixed = len(groups) > 1 and (len(prefixes) > 1 or not groups[-1].step)
    if is_mixed and not any(group.step for group in groups[1:]):
        files = parts.loose_files(folder)
        opener = partial(_open_parts, folder, files, None, reading)
        return [Series([WholeSave(folder, opener, lambda: files, "", groups[0].step)])]

    def save_of(group: FileGroup) -> WholeSave:
        opener = partial(_open_parts, folder, group.paths, group if groups[1:] else None, reading)
        return WholeSave(folder, opener, lambda: group.paths, group.label, group.step)

    if is_mixed:
        doubt = Problem(
            f"it holds the saves of several runs: {some(list(map(str, groups)), 4)}",
            folder,
            hint="name one file, or pick a save with --step",
            fault=Fault.MIXED_STEPS,
        )
        return [Series(list(map(save_of, groups)), doubt)]
    restarts = sorted({group.restart for group in groups})
    return [Series([save_of(g) for g in groups if g.restart == restart]) for restart in restarts]


def _numbered_files(folder: Location) -> list[tuple[int, Location]]:
    """The files with their numbers, if there are several and only those set their names apart."""
    files = _weight_files(folder)
    names = [FileName.of(file) for file in files]
    numbers = [name.number for name in names if name.number is not None]
    is_one_series = len({name.prefix.rstrip(digits) for name in names}) == 1
    if not is_one_series or len(numbers) < len(files) or len(set(numbers)) < 2:
        return []
    return sorted(zip(numbers, files, strict=True))


def _open_parts(
    folder: Location, files: Sequence[Location], group: FileGroup | None, reading: Reading
) -> Checkpoint:
    """Open one save's files. `group` names it, where the folder has others."""
    checkpoint = parts.open_unindexed(folder, files)
    if group:
        checkpoint = replace(checkpoint, step=group.step, prefix=group.prefix)
    return _checked(checkpoint, reading)


def _open_file(path: Location, reading: Reading) -> Checkpoint:
    checkpoint = parts.open_file(WeightIndexer()(path))
    if parts.is_numbered_part(path):
        checkpoint = replace(checkpoint, problems=list(parts.missing_parts(path, [path])))
    return _checked(checkpoint, reading)


def _checked(checkpoint: Checkpoint, reading: Reading) -> Checkpoint:
    """Add a problem if its files look like only some ranks' share of a run."""
    checkpoint = parts.as_unsharded(checkpoint, reading)
    if reading.whole or any(p.fault is Fault.MIXED_STEPS for p in checkpoint.problems):
        return checkpoint
    files = [file.path.absolute() for file in checkpoint.files]
    what = "these are one rank's files" if checkpoint.path.is_dir() else "this is one rank's file"
    for whose, instead in _signs_of_slices(files):
        problem = Problem(
            f"{what} of {whose}, and may hold only slices",
            checkpoint.path,
            hint=f"give {instead}; or --whole, if its tensors are",
            fault=Fault.NO_STRATEGY,
        )
        return replace(checkpoint, problems=[problem, *checkpoint.problems])
    return checkpoint


def _signs_of_slices(files: Sequence[Location]) -> Iterator[tuple[str, str]]:
    """Signs that files hold slices: the run that they seem to be from, and what to open."""
    folder = files[0].parent
    if (rank := rank_of_folder(folder)) is not None:
        siblings, run = rank_folders(folder.parent), f"the folder {folder.parent}"
        if len(siblings) > 1:
            yield f"a run of {len(siblings)}", run
        if rank:
            yield f"a run of at least {rank + 1}", run
        strategy = strategy_folder_for(folder.parent)
        if strategy and (devices := load_strategy(strategy).devices) > 1:
            yield f"a run of {devices}", run
    for file in files:
        if rank := FileName.of(file).rank:
            yield f"a run of at least {rank + 1}", "every rank's file, and --strategy"
        if (count := saving_ranks(file)) > 1:
            yield f"a Checkpoint 2.0 save of {count}", "the folder that has its metadata.json"
