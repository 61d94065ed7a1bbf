"""Whole tensors, and the files that store their shards."""

from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import prod
from typing import Any, NamedTuple

from stratckpt.core.box import Box, Shape
from stratckpt.core.layout import Layout
from stratckpt.core.limits import MAX_DIMS
from stratckpt.core.names import is_accumulator, is_per_rank, owners_among
from stratckpt.findings import Problem
from stratckpt.storage.location import Location
from stratckpt.strategy.model import Strategy
from stratckpt.weights.dtypes import DType
from stratckpt.weights.index import WeightFile, WeightFormat

NOTES_KEY = "stratckpt.known"
"""Where a lone file keeps what a folder's record would. It is no part of the content."""


class Step(NamedTuple):
    epoch: int
    step: int

    def __str__(self) -> str:
        return f"{self.epoch}_{self.step}"


class Copy(NamedTuple):
    """One rank's stored copy of a shard."""

    rank: int
    file: WeightFile


@dataclass(frozen=True, eq=False)
class Placement:
    """A layout on particular ranks. Tensors that are stored alike share one."""

    layout: Layout
    ranks: Sequence[int]
    """The global rank of each local rank."""
    files: Sequence[WeightFile | None]
    """For each local rank, the file with its shard. None if lost, or saved by a replica."""

    @cached_property
    def copies(self) -> tuple[tuple[Copy, ...], ...]:
        """For each shard, its stored copies in rank order."""
        return tuple(
            tuple(Copy(self.ranks[r], file) for r in holders if (file := self.files[r]))
            for holders in self.layout.holders
        )

    @cached_property
    def files_by_shard(self) -> tuple[tuple[WeightFile, ...], ...]:
        return tuple(tuple(copy.file for copy in copies) for copies in self.copies)

    @cached_property
    def is_complete(self) -> bool:
        return all(self.copies)

    @cached_property
    def first_copies(self) -> "Placement":
        """This placement with only the first copy of each shard."""
        firsts = {copies[0].rank for copies in self.copies if copies}
        pairs = zip(self.ranks, self.files, strict=True)
        return replace(self, files=[file if rank in firsts else None for rank, file in pairs])

    def holders(self, shard: int) -> list[int]:
        return [self.ranks[rank] for rank in self.layout.holders[shard]]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: DType
    shape: Shape
    placements: tuple[Placement, ...] = ()
    """Several for a parameter that pipeline stages share."""
    has_layout: bool = True
    """False where nothing says how it is cut, so that it is taken to be whole on each rank."""
    shape_is_stated: bool = True
    """False where the shape is only a shard's times the cuts."""
    content: bytes | None = None
    """The value of a counter that no weight file stores."""
    first_copy_only: bool = False
    """Whether its replicas may differ, so that `placements` has only the lowest rank's."""

    @staticmethod
    def whole_in(file: WeightFile, name: str) -> "Tensor":
        dtype, shape, _ = file.index.tensors[name]
        return Tensor(name, dtype, shape, (_whole_in(file, len(shape)),), has_layout=False)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    @property
    def is_scalar(self) -> bool:
        """A counter or a hyperparameter: one element, and no layout."""
        return not self.has_layout and self.nbytes == self.dtype.size

    @property
    def stored(self) -> tuple["Tensor", ...]:
        """The stored tensors that this one is made from: itself, or a view's sources."""
        return (self,)

    @property
    def transposes(self) -> bool:
        return False

    @property
    def widest_element(self) -> int:
        """The largest element size in bytes, among all the types that reading it goes through."""
        return self.dtype.size

    @property
    def shared_read(self) -> Hashable:
        """A key that is equal for tensors whose bands are made from the same bytes, or None.

        One thread should write their first bands in turn, then their second, and so on.
        """
        return None

    @property
    def laid_like(self) -> "Tensor":
        """The stored tensor whose columns are its own, if there is one. Otherwise itself."""
        return self

    def bands(self, box: Box, nbytes: int) -> Iterator[Box]:
        """Consecutive runs that cover `box`, each of which is read in about `nbytes`."""
        return box.bands(nbytes // self.widest_element)

    def origins(self, box: Box) -> Iterator[tuple["Tensor", Box]]:
        """The boxes of stored tensors that are read for a box of this one."""
        yield self, box

    def from_first_copies(self) -> "Tensor":
        """This tensor, read only from each shard's first copy, for replicas that may differ."""
        complete = [placement for placement in self.placements if placement.is_complete]
        placements = tuple(placement.first_copies for placement in complete[:1] or self.placements)
        return replace(self, placements=placements, first_copy_only=True)

    def stored_pieces(
        self, box: Box, allowed: Container[WeightFile] | None = None
    ) -> Iterator[tuple[Box, Copy]]:
        """The shards that meet `box`, each with its first copy in an `allowed` file."""
        for placement in self.placements:
            grid = placement.layout.grid(self.shape)
            found = [
                (shard, _first_allowed(placement.copies[shard], allowed))
                for shard in grid.overlapping(box)
            ]
            if all(copy for _, copy in found):
                return ((grid.box(shard), copy) for shard, copy in found if copy)
        raise LookupError(f"no file holds {self.name}{box}")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """An opened save: its files, its tensors and its strategy.

    It never changes. A view or an edit makes another, with `dataclasses.replace`.
    """

    path: Location
    kind: str
    """What people call this form, such as "Checkpoint 2.0"."""
    files: Mapping[WeightFile, int]
    """Each with the rank that saved it."""
    tensors: Mapping[str, Tensor]
    devices: int = 1
    strategy: Strategy | None = None
    step: Step | None = None
    restart: int = 0
    prefix: str = "checkpoint"
    lost_ranks: Sequence[int] = ()
    unseen: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Tensors that are in no file at hand, each with the lost ranks that may hold it."""
    extras: Mapping[str, int] = field(default_factory=dict)
    """Figures of Checkpoint 2.0's common.json that no tensor holds.

    They include `global_step` where a loader takes a stored tensor of that name instead.
    """
    side_files: Sequence[Location] = ()
    """What else the save holds, such as a LoRA manifest."""
    row_cuts_are_ambiguous: bool = False
    """Whether a cut of dim 0 may as well be the optimizer's as the model's."""
    problems: Sequence[Problem] = ()
    """What is wrong with it, as far as the headers show."""
    recorded: Mapping[str, Any] = field(default_factory=dict)
    """What stratckpt knew of these tensors when it wrote them, by topic. See `record`."""
    also_read: tuple["Checkpoint", ...] = ()
    """The other checkpoints that a command draws on: an adapter, or the rest of an average."""

    @classmethod
    def of_file(cls, file: WeightFile) -> "Checkpoint":
        """The checkpoint in one file, with each tensor taken as whole."""
        tensors = {name: Tensor.whole_in(file, name) for name in file.index.tensors}
        return cls(file.path, "one file", {file: 0}, tensors)

    @property
    def inputs(self) -> tuple["Checkpoint", ...]:
        """Itself, and those that are read with it."""
        return self, *self.also_read

    @cached_property
    def all_files(self) -> dict[WeightFile, int]:
        """The files of all its `inputs`, each with the rank that saved it."""
        return {file: rank for one in self.inputs for file, rank in one.files.items()}

    @property
    def format(self) -> WeightFormat:
        return next((file.index.format for file in self.files), "safetensors")

    @cached_property
    def has_checksums(self) -> bool:
        return any(file.index.checksum is not None for file in self.files)

    @cached_property
    def strings(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for file in reversed(list(self.files)):
            found |= file.index.strings
        found.pop(NOTES_KEY, None)
        return dict(sorted(found.items()))

    @cached_property
    def names(self) -> frozenset[str]:
        """The names of all its tensors, and of those that its strategy lists."""
        listed = self.strategy.parameters if self.strategy else ()
        return frozenset([*self.tensors, *self.unseen, *listed])

    @cached_property
    def owners(self) -> dict[str, str]:
        """For each tensor of optimizer state, the parameter that it belongs to."""
        return owners_among(self.names)

    def parameter_of(self, name: str) -> str:
        """The parameter that a tensor is the optimizer state of, or else the tensor itself."""
        return self.owners.get(name, name)

    @cached_property
    def has_optimizer_state(self) -> bool:
        return any(not is_accumulator(name) for name in self.owners if name in self.tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def from_first_copies(self, *, all_tensors: bool) -> "Checkpoint":
        """This checkpoint with one fixed copy of each shard of per-rank state, or `all_tensors`."""
        tensors = {
            name: tensor.from_first_copies() if all_tensors or is_per_rank(name) else tensor
            for name, tensor in self.tensors.items()
        }
        return replace(self, tensors=tensors)


@lru_cache(maxsize=MAX_DIMS)
def _whole_in(file: WeightFile, ndim: int) -> Placement:
    return Placement(Layout.replicated(ndim), (0,), (file,))


def _first_allowed(copies: Iterable[Copy], allowed: Container[WeightFile] | None) -> Copy | None:
    return next((copy for copy in copies if allowed is None or copy.file in allowed), None)
