"""Training folders: which files of rank_N/ belong to which save."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from stratckpt.checkpoint.model import Step
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault, Problem
from stratckpt.storage.listing import each, files_in
from stratckpt.storage.location import (
    Location,
    locate,  # noqa: F401
)
from stratckpt.text import some
from stratckpt.weights.files import SUFFIXES

WEIGHTS_FOLDER = "checkpoint"
NETWORK_FOLDER = "checkpoint_network"
META_FILE = "meta.json"
_RANK_FOLDER = re.compile(r"rank_([0-9]{1,7})")
_STEP_SUFFIX = re.compile(r"(.*)-([0-9]{1,18})_([0-9]{1,18})", re.DOTALL)
_RANKED = re.compile(r"(.*?)_?rank_([0-9]{1,7})(?:_([0-9]{1,7}))?(?:-network)?", re.DOTALL)
_STEP_CHOICE = re.compile(r"(?:([0-9]{1,18})_)?([0-9]{1,18})")


class FileName(NamedTuple):
    """The parts of `{prefix}_rank_{rank}_{restart}-{epoch}_{step}`, all but the first optional."""

    prefix: str
    rank: int | None
    restart: int
    step: Step | None

    @classmethod
    def of(cls, path: Location) -> "FileName":
        """
        >>> FileName.of(locate("llama_7b_rank_3_1-2_500.ckpt"))
        FileName(prefix='llama_7b', rank=3, restart=1, step=Step(epoch=2, step=500))
        """
        stem, step = path.stem, None
        if stepped := _STEP_SUFFIX.fullmatch(stem):
            stem, step = stepped[1], Step(int(stepped[2]), int(stepped[3]))
        if ranked := _RANKED.fullmatch(stem):
            return cls(ranked[1], int(ranked[2]), int(ranked[3] or 0), step)
        return cls(stem, None, 0, step)


class StepChoice(NamedTuple):
    """What `--step` asks for."""

    epoch: int | None
    step: int

    @classmethod
    def of(cls, wanted: int | str) -> "StepChoice":
        if not (found := _STEP_CHOICE.fullmatch(str(wanted))):
            raise StratckptError(f"the step {wanted!r} is neither a number nor EPOCH_STEP")
        return cls(int(found[1]) if found[1] else None, int(found[2]))

    def matches(self, step: Step | None) -> bool:
        return step is not None and step.step == self.step and self.epoch in (None, step.epoch)


@dataclass(frozen=True)
class Save:
    """The files that ranks wrote at one moment of one launch."""

    step: Step | None
    restart: int
    candidates: Mapping[int, list[tuple[Location, FileName]]]

    def __str__(self) -> str:
        text = f"step {self.step}" if self.step else "the files without a step"
        return f"{text} of restart {self.restart}" if self.restart else text

    @property
    def prefix(self) -> str:
        rank, [(_, name), *_] = next(iter(self.candidates.items()))
        bare = name.prefix if name.rank is not None else name.prefix.removesuffix(str(rank))
        return bare.rstrip("_-") or "checkpoint"

    def files(self) -> dict[int, Location]:
        """One file per rank. Raises where names show a mix of runs."""
        named = [(path, name) for found in self.candidates.values() for path, name in found]
        if len(runs := {name.prefix: path for path, name in named if name.rank is not None}) > 1:
            raise self._mixed(sorted(runs.values()))
        # A folder that was converted in place has each file twice; one format has to serve.
        suffixes = [path.suffix for path, _ in named]
        usual = max(sorted(set(suffixes), reverse=True), key=suffixes.count)
        files = {}
        for rank, found in self.candidates.items():
            if len({path.stem for path, _ in found}) > 1:
                raise self._mixed([path for path, _ in found])
            files[rank], name = max(found, key=lambda item: item[0].suffix == usual)
            if name.rank not in (None, rank):
                raise Problem(
                    f"this is rank {name.rank}'s file, in the folder of rank {rank}",
                    files[rank],
                    hint="move it to its own rank's folder",
                    fault=Fault.MIXED_STEPS,
                ).error()
        return files

    def _mixed(self, paths: list[Location]) -> StratckptError:
        return Problem(
            f"more than one run has {self}: {some([path.name for path in paths])}",
            paths[0].parent,
            hint="move the files of all but one run out of the rank folders",
            fault=Fault.MIXED_STEPS,
        ).error()


def rank_folders(folder: Location) -> dict[int, Location]:
    matches = ((_RANK_FOLDER.fullmatch(path.name), path) for path in folder.folders())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def weights_folder(path: Location) -> Location | None:
    """The folder at or in `path` that has the rank_N folders."""
    options = (path / WEIGHTS_FOLDER, path, path / NETWORK_FOLDER)
    return next((folder for folder in options if rank_folders(folder)), None)


def saves_in(folder: Location, wanted: int | str | None = None) -> list[Save]:
    """The latest first. `wanted` is a step, or EPOCH_STEP where epochs repeat step numbers."""
    grouped: dict[tuple[Step | None, int], dict[int, list[tuple[Location, FileName]]]]
    grouped = defaultdict(lambda: defaultdict(list))
    for rank, path in _weight_paths(folder):
        name = FileName.of(path)
        grouped[name.step, name.restart][rank].append((path, name))
    saves = [Save(step, restart, dict(found)) for (step, restart), found in grouped.items()]
    saves.sort(key=lambda save: (save.step or (-1, -1), save.restart), reverse=True)
    if not saves:
        message = "no .ckpt or .safetensors files in its rank folders"
        hint = "check that the job saved a checkpoint here"
        raise Problem(message, folder, hint=hint, fault=Fault.MISSING_SHARDS).error()
    if wanted is None:
        return saves
    chosen = [save for save in saves if is_step(save.step, wanted)]
    steps = list(dict.fromkeys(str(save.step) for save in chosen or saves if save.step))
    if not chosen:
        raise StratckptError(
            f"there is no step {wanted}; the file names have {some(steps, 8) or 'no steps'}",
            where=folder,
            hint="--step takes the STEP or the EPOCH_STEP at the end of a file's name",
        )
    if len(steps) > 1:
        raise StratckptError(
            f"several epochs have a step {wanted}: {some(steps, 8)}",
            where=folder,
            hint=f"give the epoch too, as in --step {steps[0]}",
        )
    return chosen


def is_step(step: Step | None, wanted: int | str) -> bool:
    return StepChoice.of(wanted).matches(step)


def _weight_paths(folder: Location) -> Iterator[tuple[int, Location]]:
    folders = rank_folders(folder)
    listings = each(lambda path: files_in(path, SUFFIXES), list(folders.values()), folder)
    for rank, paths in zip(folders, listings, strict=True):
        yield from ((rank, path) for path in paths)
