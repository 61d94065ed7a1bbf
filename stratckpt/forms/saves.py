"""Which weight files belong to which save, as far as their names show."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from string import digits
from typing import NamedTuple

from stratckpt.checkpoint.model import Step
from stratckpt.findings import Fault, Problem
from stratckpt.storage.location import Location
from stratckpt.text import some

WEIGHTS_FOLDER = "checkpoint"
_STEP = re.compile(r"([0-9]{1,18})_([0-9]{1,18})")
_RANKED = re.compile(r"(.*?)_?rank_([0-9]{1,7})(?:_([0-9]{1,7}))?(?:-network)?", re.DOTALL)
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
        return cls.of_stem(path.stem)

    @classmethod
    def of_stem(cls, stem: str) -> "FileName":
        start, dash, end = stem.rpartition("-")
        step = _step_in(end) if dash else None
        return cls(*_launch_in(start if step else stem), step)

    @property
    def number(self) -> int | None:
        """Its rank, or the number that ends its prefix, as in MindSpore's `checkpoint_3`."""
        found = _LAST_NUMBER.search(self.prefix) if self.rank is None else None
        return int(found[0]) if found else self.rank


# A run of a thousand saves on many ranks has few distinct halves of names.
@lru_cache(maxsize=1 << 14)
def _step_in(text: str) -> Step | None:
    found = _STEP.fullmatch(text)
    return Step(int(found[1]), int(found[2])) if found else None


@lru_cache(maxsize=1 << 8)
def _launch_in(text: str) -> tuple[str, int | None, int]:
    found = _RANKED.fullmatch(text)
    return (found[1], int(found[2]), int(found[3] or 0)) if found else (text, None, 0)


@dataclass(frozen=True)
class FileGroup:
    """The files that ranks wrote at one moment of one launch."""

    step: Step | None
    restart: int
    names: Mapping[int, Sequence[str]]
    """By rank. A folder that was converted in place has each file twice."""
    folders: Mapping[int, Location]
    """By rank."""

    @property
    def candidates(self) -> dict[int, list[tuple[Location, FileName]]]:
        """Each rank's files, with the parts of their names."""
        paths = {rank: map(self.folders[rank].__truediv__, x) for rank, x in self.names.items()}
        return {rank: [(path, FileName.of(path)) for path in x] for rank, x in paths.items()}

    def __str__(self) -> str:
        text = f"step {self.step}" if self.step else "the files without a step"
        return f"{text} of restart {self.restart}" if self.restart else text

    @property
    def prefix(self) -> str:
        rank, (first, *_) = next(iter(self.names.items()))
        name = FileName.of_stem(first.rpartition(".")[0])
        bare = name.prefix if name.rank is not None else name.prefix.removesuffix(str(rank))
        return as_prefix(bare.rstrip("_-"))

    @property
    def paths(self) -> list[Location]:
        return [self.folders[rank] / name for rank, names in self.names.items() for name in names]

    @property
    def label(self) -> str:
        """Its files' name without the rank, as in `llama_1-2_500`."""
        launch = f"{self.prefix}_{self.restart}" if self.restart else self.prefix
        return f"{launch}-{self.step}" if self.step else launch

    def files(self) -> dict[int, Location]:
        """One file per rank. Raises where names show a mix of runs, or a file out of place."""
        candidates = self.candidates
        named = [(path, name) for found in candidates.values() for path, name in found]
        if len(runs := {name.prefix: path for path, name in named if name.rank is not None}) > 1:
            raise self.mixed(sorted(runs.values())).error()
        # A folder that was converted in place has each file twice; one format has to serve.
        suffixes = [path.suffix for path, _ in named]
        usual = max(sorted(set(suffixes), reverse=True), key=suffixes.count)
        files, names = {}, {}
        for rank, found in candidates.items():
            if len({path.stem for path, _ in found}) > 1:
                raise self.mixed([path for path, _ in found]).error()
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

    def mixed(self, paths: list[Location]) -> Problem:
        """The problem that these files, of different runs, all have this step."""
        return Problem(
            f"more than one run has {self}: {some([path.name for path in paths])}",
            paths[0].parent,
            hint="move the files of all but one run to another folder",
            fault=Fault.MIXED_STEPS,
        )


def as_prefix(text: str) -> str:
    """A prefix for an output's names. JSON files list those, so bytes that are not UTF-8 go."""
    return re.sub("[\ud800-\udfff]", "_", text) or "checkpoint"


def grouped(paths: Iterable[tuple[int, Location]]) -> list[FileGroup]:
    """Files with their ranks, grouped by the step and restart in their names, the highest first."""
    found: dict[tuple[Step | None, int], dict[int, list[str]]]
    found, folders = defaultdict(lambda: defaultdict(list)), {}
    for rank, path in paths:
        name, folders[rank] = FileName.of(path), path.parent
        found[name.step, name.restart][rank].append(path.name)
    groups = (FileGroup(*key, dict(names), folders) for key, names in found.items())
    return sorted(groups, key=lambda group: (group.step or (-1, -1), group.restart), reverse=True)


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
