"""Saves as a form finds them: by their names, with nothing read until it is asked for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stratckpt.checkpoint.counters import (
    BATCH_SIZE,
    COUNTERS,
    GLOBAL_STEP,
    SAMPLES,
    whole_number,
)
from stratckpt.checkpoint.model import Checkpoint, Step, Tensor
from stratckpt.findings import FormatError, Problem, ProblemError
from stratckpt.storage.location import Location
from stratckpt.weights.index import WeightFile


class NoSavesError(ProblemError):
    """A folder is of a form, but nothing has been saved in it."""


class Position(NamedTuple):
    """How far training had come at a save."""

    global_step: int | None = None
    samples: int | None = None
    step: Step | None = None
    """As the save's name or counters have it. It may count from the start of a launch."""
    steps_done: int | None = None
    """Steps since training began. The optimizer's count lags where it passed over an overflow."""

    @classmethod
    def of(cls, counters: Mapping[str, int | None], named: Step | None) -> "Position":
        """From a save's counters, and the step in its name.

        >>> Position.of({"global_step": 119, "step_num": 120, "global_batch_size": 8}, None)[:2]
        (120, 960)
        """
        global_step, samples = counters.get(GLOBAL_STEP), counters.get(SAMPLES)
        # Only the pynative trainer counts samples, and its step_num is the total that it plans.
        done = counters.get("step_num") if samples is None else global_step
        if global_step is None or done == global_step + 1:  # The fused AdamW counts from -1.
            global_step = done
        if samples is None and (batch := counters.get(BATCH_SIZE)) and global_step is not None:
            samples = (global_step or done or 0) * batch
        counted = None if done is None else Step(counters.get("epoch_num") or 0, done)
        return cls(global_step, samples, named or counted, done)

    @property
    def is_counted(self) -> bool:
        """Whether counters give it, and not only a name."""
        return bool(self.samples or self.global_step)

    def compare(self, other: "Position") -> int:
        """Above 0 if this is further on, by the best measure that both have. 0 if they are level.

        A change of batch rescales the global step, so samples come first.
        """
        if self.samples and other.samples:
            return self.samples - other.samples
        if self.global_step and other.global_step:
            return self.global_step - other.global_step
        if self.is_counted != other.is_counted and not (self.step and other.step):
            return self.is_counted - other.is_counted
        mine, theirs = self.step or Step(-1, -1), other.step or Step(-1, -1)
        return (mine > theirs) - (mine < theirs)


class StoredSave(ABC):
    """What one step wrote."""

    path: Location
    """The folder of its rank folders, its own folder, or its one file."""
    label = ""
    """What sets it apart from other saves at `path`."""
    named_step: Step | None = None
    restart = 0
    noun = "step"
    """What its form calls a save."""

    @abstractmethod
    def open(self) -> Checkpoint:
        """Read the headers. Raise only if there is nothing to look at; else list `problems`."""

    @abstractmethod
    def files(self) -> Sequence[Location]:
        """The files that are known to be its own, with any that mark it as whole first."""

    @abstractmethod
    def read_position(self) -> Position:
        """Read how far training had come, from as few bytes as will show it."""

    @cached_property
    def position(self) -> Position | None:
        """How far training had come. None where the save is too damaged to tell."""
        try:
            return self.read_position()
        except (FormatError, FileNotFoundError):
            return None

    @property
    def step(self) -> Step | None:
        return self.named_step or (self.position.step if self.position else None)

    @property
    def strategy(self) -> Location | None:
        """The strategy that its shards are read by, if it needs one and has one."""
        return None

    def sizes(self) -> Mapping[object, int]:
        """The size of each weight file, by a key that is the same in each save of a launch."""
        return {n: path.status().size for n, path in enumerate(self.files())}

    def unfinished_problem(self, checkpoint: Checkpoint, *, optimizer: bool) -> Problem | None:
        """A sign that it was never finished, other than the shards that `checkpoint` lacks."""
        return None

    def pointers(self, successor: "StoredSave | None") -> Mapping[Location, bytes | None]:
        """The files that name it as the latest save, each as it would name `successor` instead.

        None stands for no file.
        """
        return {}

    def __str__(self) -> str:
        if self.position and self.position.global_step:
            return f"global step {self.position.global_step}"
        text = f"step {self.step}" if self.step else "the files without a step"
        return f"{text} of restart {self.restart}" if self.restart else text


@dataclass(eq=False)
class WholeSave(StoredSave):
    """Whole tensors, in one file or in parts."""

    path: Location
    opener: Callable[[], Checkpoint]
    paths: Callable[[], Sequence[Location]]
    label: str = ""
    named_step: Step | None = None

    def open(self) -> Checkpoint:
        return self.opener()

    def files(self) -> Sequence[Location]:
        return self.paths()

    def read_position(self) -> Position:
        return _position_of(self.open(), self.named_step)


@dataclass(frozen=True, eq=False)
class Series:
    """The saves of one launch in one folder."""

    saves: Sequence[StoredSave]
    """The newest first, as far as names show."""
    doubt: Problem | None = None
    """Why none may be taken unless `--step` names it."""

    def finished(self) -> Iterator[StoredSave]:
        """The saves that the trainer has not given up or left unfinished, the newest first."""
        return iter(self.saves)


def first_position(saves: Iterable[StoredSave]) -> Position | None:
    """The position of the first of these saves that is not too damaged to tell."""
    return next((save.position for save in saves if save.position), None)


def position_in(file: WeightFile, named: Step | None) -> Position:
    """The position by the counters in one rank's file."""
    counters = {}
    with file.path.open(file.status) as source:
        for name in COUNTERS.keys() & file.index.tensors.keys():
            dtype, shape, ((offset, length), *_) = file.index.tensors[name]
            if length == dtype.size:
                content = source.read(file.index.data_start + offset, length)
                counters[name] = Tensor(name, dtype, shape, content=content)
    return _position_of(Checkpoint(file.path, "counters", {}, counters), named)


def _position_of(checkpoint: Checkpoint, named: Step | None) -> Position:
    return Position.of({name: whole_number(checkpoint, name) for name in COUNTERS}, named)
