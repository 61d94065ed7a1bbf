"""Which weight files belong to which save, as far as their names show."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from string import digits
from typing import NamedTuple

from stratckpt.checkpoint.counters import global_step_of
from stratckpt.checkpoint.model import Checkpoint, Step
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault, FormatError, Problem
from stratckpt.storage.location import Location
from stratckpt.text import some
from stratckpt.weights.files import WeightIndexer

WEIGHTS_FOLDER = "checkpoint"
_STEP_SUFFIX = re.compile(r"(.*)-([0-9]{1,18})_([0-9]{1,18})", re.DOTALL)
_RANKED = re.compile(r"(.*?)_?rank_([0-9]{1,7})(?:_([0-9]{1,7}))?(?:-network)?", re.DOTALL)
_STEP_CHOICE = re.compile(r"(?:([0-9]{1,18})_)?([0-9]{1,18})")
_LAST_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,7}$")


class FileName(NamedTuple):
    """The parts of `{prefix}_rank_{rank}_{restart}-{epoch}_{step}`, all but the first optional."""

    prefix: str
    rank: int | None
    restart: int
    step: Step | None

    @classmethod
    def of(cls, path: Location) -> "FileName":
        """
        >>> FileName.of(Location() / "llama_7b_rank_3_1-2_500.ckpt")
        FileName(prefix='llama_7b', rank=3, restart=1, step=Step(epoch=2, step=500))
        """
        stem, step = path.stem, None
        if stepped := _STEP_SUFFIX.fullmatch(stem):
            stem, step = stepped[1], Step(int(stepped[2]), int(stepped[3]))
        if ranked := _RANKED.fullmatch(stem):
            return cls(ranked[1], int(ranked[2]), int(ranked[3] or 0), step)
        return cls(stem, None, 0, step)

    @property
    def number(self) -> int | None:
        """Its rank, or the number that ends its prefix, as in MindSpore's `checkpoint_3`."""
        found = _LAST_NUMBER.search(self.prefix) if self.rank is None else None
        return int(found[0]) if found else self.rank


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

    def is_global_step_of(self, checkpoint: Checkpoint) -> bool:
        return self.epoch is None and self.step == global_step_of(checkpoint)


@dataclass(frozen=True)
class FileGroup:
    """The files that ranks wrote at one moment of one launch."""

    step: Step | None
    restart: int
    candidates: Mapping[int, list[tuple[Location, FileName]]]
    """By rank."""

    def __str__(self) -> str:
        text = f"step {self.step}" if self.step else "the files without a step"
        return f"{text} of restart {self.restart}" if self.restart else text

    @property
    def prefix(self) -> str:
        rank, [(_, name), *_] = next(iter(self.candidates.items()))
        bare = name.prefix if name.rank is not None else name.prefix.removesuffix(str(rank))
        return as_prefix(bare.rstrip("_-"))

    @property
    def paths(self) -> list[Location]:
        return [path for found in self.candidates.values() for path, _ in found]

    def files(self) -> dict[int, Location]:
        """One file per rank. Raises where names show a mix of runs, or a file out of place."""
        named = [(path, name) for found in self.candidates.values() for path, name in found]
        if len(runs := {name.prefix: path for path, name in named if name.rank is not None}) > 1:
            raise self._mixed(sorted(runs.values()))
        # A folder that was converted in place has each file twice; one format has to serve.
        suffixes = [path.suffix for path, _ in named]
        usual = max(sorted(set(suffixes), reverse=True), key=suffixes.count)
        files, names = {}, {}
        for rank, found in self.candidates.items():
            if len({path.stem for path, _ in found}) > 1:
                raise self._mixed([path for path, _ in found])
            files[rank], names[rank] = max(found, key=lambda item: item[0].suffix == usual)
        for rank, claimed in _claimed_ranks(names).items():
            if claimed != rank:
                raise Problem(
                    f"this is rank {claimed}'s file, in the folder of rank {rank}",
                    files[rank],
                    hint="move it to its own rank's folder",
                    fault=Fault.MIXED_STEPS,
                ).error()
        return files

    def _mixed(self, paths: list[Location]) -> StratckptError:
        return Problem(
            f"more than one run has {self}: {some([path.name for path in paths])}",
            paths[0].parent,
            hint="move the files of all but one run to another folder",
            fault=Fault.MIXED_STEPS,
        ).error()


def as_prefix(text: str) -> str:
    """For an output's names. Bytes that are not UTF-8 become "_", as JSON files list the names."""
    return re.sub("[\ud800-\udfff]", "_", text) or "checkpoint"


def grouped(paths: Iterable[tuple[int, Location]]) -> list[FileGroup]:
    """From files with their ranks. The latest comes first."""
    found: dict[tuple[Step | None, int], dict[int, list[tuple[Location, FileName]]]]
    found = defaultdict(lambda: defaultdict(list))
    for rank, path in paths:
        name = FileName.of(path)
        found[name.step, name.restart][rank].append((path, name))
    groups = (FileGroup(step, restart, dict(ranks)) for (step, restart), ranks in found.items())
    return sorted(groups, key=lambda group: (group.step or (-1, -1), group.restart), reverse=True)


def of_step(
    groups: Sequence[FileGroup], wanted: int | str | None, where: Location
) -> Sequence[FileGroup]:
    """Those with this step in their names or, failing that, as their stored global step."""
    if wanted is None:
        return groups
    choice = StepChoice.of(wanted)
    chosen = [group for group in groups if choice.matches(group.step)]
    chosen = chosen or [group for group in groups if _stores(group, choice)]
    steps = list(dict.fromkeys(str(group.step) for group in chosen or groups if group.step))
    if not chosen:
        raise StratckptError(
            f"there is no step {wanted}; the file names have {some(steps, 8) or 'no steps'}",
            where=where,
            hint="--step takes the STEP or the EPOCH_STEP at the end of a file's name, or the "
            "global step that a file stores",
        )
    if len(steps) > 1:
        raise StratckptError(
            f"several epochs have a step {wanted}: {some(steps, 8)}",
            where=where,
            hint=f"give the epoch too, as in --step {steps[0]}",
        )
    return chosen


def _stores(group: FileGroup, choice: StepChoice) -> bool:
    try:
        return choice.is_global_step_of(Checkpoint.of_file(WeightIndexer()(group.paths[0])))
    except FormatError:
        return False  # A damaged save must not hide the others.


def _claimed_ranks(names: Mapping[int, FileName]) -> dict[int, int]:
    """The ranks that file names state. A prefix's last number counts only if it is a rank's."""
    numbers = {rank: name.number for rank, name in names.items() if name.number is not None}
    stated = {rank: name.rank for rank, name in names.items() if name.rank is not None}
    stems = {name.prefix.rstrip(digits) for name in names.values()}
    if stated or len(numbers) < len(names) or len(stems) > 1:
        return stated
    count = max(numbers.values()) + 1
    is_regular = (
        len({name.prefix.removesuffix(str(rank)) for rank, name in names.items()}) == 1
        or len(set(numbers.values())) == 1
        or len({number - rank for rank, number in numbers.items()}) == 1
        or all(number == rank % count for rank, number in numbers.items())  # Within its node.
    )
    return {} if is_regular else {rank: n for rank, n in numbers.items() if n in names}
