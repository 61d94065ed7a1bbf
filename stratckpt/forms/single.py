"""One weight file, or a folder of them that has neither an index nor rank folders.

Such a folder may hold the parts of one model, one device's saves side by side, or ranks' shards
under numbered names.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from string import digits

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault, FormatError, Problem
from stratckpt.forms import parts
from stratckpt.forms.checkpoint2.files import saving_ranks
from stratckpt.forms.form import Form, Request, Save, note_only_tensors
from stratckpt.forms.ranks import rank_folders, rank_of_folder, strategy_folder_for
from stratckpt.forms.saves import FileGroup, FileName, StepChoice, grouped, of_step
from stratckpt.forms.shards import Shards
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

    def open(self, path: Location, reading: Reading) -> Checkpoint:
        if not path.is_dir():
            return _open_file(path, reading)
        if shards := self._shards(path, reading):
            return shards.open_latest()
        groups = _groups(path)
        if reading.step is not None and any(group.step for group in groups):
            return _open_group(path, of_step(groups, reading.step, path)[0], reading)
        names = [FileName.of(file) for group in groups for file in group.paths]
        if len(groups) > 1 and (len({name.prefix for name in names}) > 1 or not groups[-1].step):
            if any(group.step for group in groups[1:]):
                raise Problem(
                    f"it holds the saves of several runs: {some(list(map(str, groups)), 4)}",
                    path,
                    hint="name one file, or pick a save with --step",
                    fault=Fault.MIXED_STEPS,
                ).error()
            return _checked(parts.open_unindexed(path, parts.loose_files(path)), reading)
        return _open_group(path, groups[0], reading)

    def saves(self, path: Location, reading: Reading) -> list[Save]:
        if not path.is_dir():
            return [Save(FileName.of(path).step, 0, partial(self.open, path, reading))]
        if shards := self._shards(path, reading):
            return shards.saves()
        return [
            Save(group.step, group.restart, partial(_open_group, path, group, reading))
            for group in _groups(path)
        ]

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

    def weight_paths(self, path: Location, reading: Reading) -> Sequence[Location]:
        return _weight_files(path)

    def plan(
        self, request: Request, name: str = "-", metadata: Mapping[str, str] | None = None
    ) -> Plan:
        """`name` is the file's whole path."""
        note_only_tensors(request.source)
        file_format = SUFFIXES[f".{request.form}"]
        contents = contents_for(
            request.source, file_format, request.assignment.entries[0], metadata=metadata
        )
        return Plan([Task(0, (OutputFile(name, contents),))])

    def with_suffix(self, file: Location, suffix: str) -> bytes | None:
        return parts.index_with_suffix(file, suffix) if parts.is_index(file) else None

    def _shards(self, folder: Location, reading: Reading) -> Shards | None:
        if not (strategy := self.strategy_path(folder, reading)):
            return None
        return Shards(folder, folder, grouped(_numbered_files(folder)), strategy, reading)


def _weight_files(folder: Location) -> list[Location]:
    files = parts.loose_files(folder)
    return [file for file in files if file.suffix != ".ckpt" or "strategy" not in file.name]


def _groups(folder: Location) -> list[FileGroup]:
    return grouped((0, file) for file in _weight_files(folder))


def _numbered_files(folder: Location) -> list[tuple[int, Location]]:
    """With their numbers, if there are several and those are all that sets their names apart."""
    files = _weight_files(folder)
    names = [FileName.of(file) for file in files]
    numbers = [name.number for name in names if name.number is not None]
    is_one_series = len({name.prefix.rstrip(digits) for name in names}) == 1
    if not is_one_series or len(numbers) < len(files) or len(set(numbers)) < 2:
        return []
    return sorted(zip(numbers, files, strict=True))


def _open_group(folder: Location, group: FileGroup, reading: Reading) -> Checkpoint:
    checkpoint = parts.open_unindexed(folder, group.paths)
    if len(_groups(folder)) > 1:
        checkpoint = replace(checkpoint, step=group.step, prefix=group.prefix)
    return _checked(checkpoint, reading)


def _open_file(path: Location, reading: Reading) -> Checkpoint:
    checkpoint = parts.open_file(WeightIndexer()(path))
    if parts.is_numbered_part(path):
        checkpoint = replace(checkpoint, problems=list(parts.missing_parts(path, [path])))
    if reading.step is not None and checkpoint.step:
        choice = StepChoice.of(reading.step)
        if not choice.matches(checkpoint.step) and not choice.is_global_step_of(checkpoint):
            raise StratckptError(f"this is step {checkpoint.step}, not {reading.step}", where=path)
    return _checked(checkpoint, reading)


def _checked(checkpoint: Checkpoint, reading: Reading) -> Checkpoint:
    """With a problem if its files look like only some ranks' share of a run."""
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
    """Each is the run that the files seem to be from, and what to open in their place."""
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
