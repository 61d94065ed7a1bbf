"""Matching a strategy with the headers of its ranks' files."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from stratckpt.checkpoint.model import Checkpoint, Placement, Tensor
from stratckpt.checkpoint.trainable import without_frozen
from stratckpt.core import names
from stratckpt.core.box import Shape
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import LayoutError
from stratckpt.findings import Fault, Problem, ProblemError
from stratckpt.storage.location import Location
from stratckpt.strategy.model import LayoutLookup, Strategy
from stratckpt.strategy.spec import LayoutSpec, saved_layout
from stratckpt.text import counted, numbered
from stratckpt.weights.dtypes import DType
from stratckpt.weights.index import StoredTensor, WeightFile
from stratckpt.weights.safetensors import REDUNDANCY_KEY

WRONG_STRATEGY = "check that the strategy is the one that this run was saved with"


@dataclass(frozen=True, eq=False)
class _Alike:
    """The files of consecutive ranks, such as a stage's, that list exactly the same tensors."""

    tensors: Mapping[str, StoredTensor]
    files: dict[int, WeightFile]
    """By local rank."""


class _Ranks:
    """One stage's files, grouped so that a tensor is checked once per header, not per rank."""

    def __init__(self, ranks: range, files: Mapping[int, WeightFile]) -> None:
        self.ranks = ranks
        groups: dict[int, _Alike] = {}
        for rank in ranks:
            if file := files.get(rank):
                table = file.index.tensors
                groups.setdefault(id(table), _Alike(table, {})).files[rank - ranks.start] = file
        self.groups = tuple(groups.values())
        self.lost = frozenset(rank - ranks.start for rank in ranks if rank not in files)
        self._placements: dict[tuple[Layout, tuple[_Alike, ...]], Placement] = {}

    def holding(self, name: str) -> tuple[_Alike, ...]:
        return tuple(group for group in self.groups if name in group.tensors)

    def place(self, layout: Layout, groups: tuple[_Alike, ...]) -> Placement:
        if (layout, groups) not in self._placements:
            files: list[WeightFile | None] = [None] * len(self.ranks)
            for group in groups:
                for rank, file in group.files.items():
                    files[rank] = file
            self._placements[layout, groups] = Placement(layout, self.ranks, files)
        return self._placements[layout, groups]


class _Found(NamedTuple):
    """A tensor as one stage stores it."""

    dtype: DType
    shape: Shape
    placement: Placement
    file: WeightFile


def assemble(
    path: Location,
    strategy: Strategy | None,
    files: Mapping[int, WeightFile],
    *,
    whole: bool = False,
) -> Checkpoint:
    """Files that do not fit the strategy are listed in the result's `problems`, not raised."""
    strategy = strategy and without_frozen(strategy, files.values())
    devices = strategy.devices if strategy else max(files) + 1
    empty = Checkpoint(
        path,
        "rank files",
        {file: rank for rank, file in files.items()},
        {},
        devices,
        strategy,
        lost_ranks=[rank for rank in range(devices) if rank not in files],
    )
    if strategy and max(files) >= devices:
        return replace(empty, problems=[extra_ranks(path, strategy, list(files))])
    return _Assembly(empty, strategy or Strategy(path, {}), files, whole).run()


def extra_ranks(path: Location, strategy: Strategy, ranks: Sequence[int]) -> Problem:
    beyond = numbered("rank", (rank for rank in ranks if rank >= strategy.devices))
    return Problem(
        f"there are weights of {beyond}, but {strategy.path} covers "
        f"{counted(strategy.devices, 'device')} in {counted(len(strategy.stages), 'stage')}",
        path,
        actual=max(ranks) + 1,
        expected=strategy.devices,
        hint=f"a later stage's strategy file may be missing; else {WRONG_STRATEGY}",
        fault=Fault.EXTRA_RANKS,
    )


class _Assembly:
    def __init__(
        self,
        checkpoint: Checkpoint,
        strategy: Strategy,
        files: Mapping[int, WeightFile],
        whole: bool,
    ) -> None:
        self.checkpoint = checkpoint
        self.listed = strategy.parameters
        self.whole = whole
        self.tensors: dict[str, Tensor] = {}
        self.stages = {n: _Ranks(strategy.ranks(n), files) for n in strategy.stages}
        self.everyone = _Ranks(range(checkpoint.devices), files)
        self.stored = {name for group in self.everyone.groups for name in group.tensors}
        self.stages_storing: dict[str, list[int]] = defaultdict(list)
        for number, stage in self.stages.items():
            for name in {name for group in stage.groups for name in group.tensors}:
                self.stages_storing[name].append(number)
        self.known = self.stored | self.listed.keys()
        self.lookup = LayoutLookup(strategy, self.known)
        self.owners = names.owners_among(self.known)

    def run(self) -> Checkpoint:
        problems: list[Problem] = []
        unseen: dict[str, Sequence[int]] = {}
        # Parameters go first: their shapes settle those of their optimizer state.
        for name in sorted(self.stored, key=lambda n: (n in self.owners, n)):
            try:
                self.tensors[name] = self._tensor(name)
            except ProblemError as error:
                problems.append(error.problem)
        for name, specs in self._expected():
            if holders := self._lost_holders(specs):
                unseen[name] = holders
            elif not names.is_optimizer_state(name, self.known):
                problems.append(
                    Problem(
                        "the strategy lists it, but no weight file has it",
                        self.checkpoint.path,
                        name,
                        hint=f"{WRONG_STRATEGY}; --allow-missing goes on without it",
                        fault=Fault.MISSING_PARAMETER,
                    )
                )
        return replace(self.checkpoint, tensors=self.tensors, unseen=unseen, problems=problems)

    def _tensor(self, name: str) -> Tensor:
        if not (specs := self.lookup.specs(name)):
            groups = self.everyone.holding(name)
            ndim = len(groups[0].tensors[name].shape)
            layout = Layout.replicated(ndim, self.checkpoint.devices)
            found = self._fit(name, self.everyone, groups, layout, None)
            return Tensor(name, found.dtype, found.shape, (found.placement,), has_layout=False)

        first, *tied = (
            # A stage may save a shared parameter that only another stage lists.
            self._in_stage(name, self.stages[number], specs.get(number, next(iter(specs.values()))))
            for number in sorted(self.stages_storing[name], key=lambda n: n not in specs)
        )
        for other in tied:
            self._require_same(name, other, first, f"{first.file.path} has")
        parameter = self.tensors.get(self.owners.get(name, name))
        # Adafactor lists a placeholder of another ndim where it keeps factors instead.
        is_placeholder = (
            parameter and name in self.listed and len(parameter.shape) > len(first.shape)
        )
        if parameter and parameter.shape != first.shape and not is_placeholder:
            raise _mismatch(
                f"its shards add up to {list(first.shape)}; {parameter.name} is "
                f"{list(parameter.shape)}",
                first.file,
                name,
                (list(first.shape), list(parameter.shape)),
            )
        placements = tuple(found.placement for found in (first, *tied))
        stated = any(spec.shape is not None for spec in specs.values())
        return Tensor(name, first.dtype, first.shape, placements, shape_is_stated=stated)

    def _in_stage(self, name: str, stage: _Ranks, spec: LayoutSpec) -> _Found:
        groups = stage.holding(name)
        rank, file = next(iter(groups[0].files.items()))
        shard = groups[0].tensors[name].shape
        try:
            spec = spec.regrouped(len(shard), lambda way: self._layout_for(way, shard, rank))
        except LayoutError as error:
            raise _mismatch(
                error.message, file, name, (len(shard), spec.ndim), error.hint
            ) from None
        shape = spec.shape
        if names.is_accumulator(name) and shape is None:
            parameter = self.tensors.get(self.owners.get(name, name))
            shape = parameter.shape if parameter and len(parameter.shape) == len(shard) else None
        if shape is not None:
            layout = self._layout_for(replace(spec, tensor_shape=shape), shard, rank) or spec.layout
        elif self.whole:
            layout = Layout.replicated(len(shard), len(stage.ranks))
        else:
            layout = saved_layout(name, spec)
        return self._fit(name, stage, groups, layout, shape)

    @staticmethod
    def _layout_for(spec: LayoutSpec, shard: Shape, rank: int) -> Layout | None:
        """How a tensor of known shape was saved: as listed, without optimizer shards, or whole."""
        layout = spec.layout
        whole = Layout.replicated(layout.ndim, layout.mesh.devices)
        for candidate in (layout, layout.without_optimizer_shards(), whole):
            try:
                if candidate.box(spec.shape or (), rank).shape == shard:
                    return candidate
            except LayoutError:
                continue
        return None

    def _fit(
        self,
        name: str,
        stage: _Ranks,
        groups: tuple[_Alike, ...],
        layout: Layout,
        shape: Shape | None,
    ) -> _Found:
        """Check that every file's shard is the one that `layout` gives its rank."""
        usual = groups[0].tensors[name]
        if len(groups) > 1:  # Blame the odd file, not the first.
            votes: Counter[tuple[DType, Shape]] = Counter()
            for group in groups:
                if len(group.tensors[name].shape) == layout.ndim:
                    votes[group.tensors[name][:2]] += len(group.files)
            usual = StoredTensor(*votes.most_common(1)[0][0], ())
        shape = layout.full_shape(usual.shape) if shape is None else shape
        for group in groups:
            dtype, shard, _ = group.tensors[name]
            for rank, file in group.files.items():
                fault = Fault.MANUAL_MISMATCH if layout.row_blocks else Fault.SHARD_MISMATCH
                try:
                    expected = layout.box(shape, rank).shape
                except LayoutError as error:
                    raise _mismatch(error.message, file, name, fault=fault) from None
                if (dtype, shard) != (usual.dtype, expected):
                    pair = f"{dtype.name} {list(shard)}", f"{usual.dtype.name} {list(expected)}"
                    message = f"rank {stage.ranks[rank]} holds {pair[0]}; expected {pair[1]}"
                    raise _mismatch(message, file, name, pair, fault=fault)
                if not layout.row_blocks:
                    break  # All shards have one shape.
        file = next(iter(groups[0].files.values()))
        return _Found(usual.dtype, shape, stage.place(layout, groups), file)

    @staticmethod
    def _require_same(name: str, found: _Found, other: _Found, source: str) -> None:
        if found[:2] != other[:2]:
            mine, theirs = (f"{item.dtype.name} {list(item.shape)}" for item in (found, other))
            message = f"its shards add up to {mine}; {source} {theirs}"
            raise _mismatch(message, found.file, name, (mine, theirs))

    def _expected(self) -> Iterator[tuple[str, Mapping[int, LayoutSpec]]]:
        """Tensors that no file has, though the strategy or other parameters' state suggest them."""
        expected = dict(self.listed)
        if self.checkpoint.lost_ranks:
            prefixes = {n.partition(".")[0] for n in self.stored if n in self.owners}
            parameters = [name for name in self.listed if name not in self.owners]
            state = {f"{p}.{name}": self.listed[name] for p in prefixes for name in parameters}
            expected = state | expected
            # Weights saved without their optimizer lack all of its state, lost ranks or not.
            for name in self.listed:
                if name in self.owners and name.partition(".")[0] not in prefixes:
                    del expected[name]
        return (
            (name, specs) for name, specs in sorted(expected.items()) if name not in self.stored
        )

    def _lost_holders(self, specs: Mapping[int, LayoutSpec]) -> list[int]:
        """The lost ranks that may hold a tensor which no file at hand has."""
        holders = []
        for number, spec in specs.items():
            stage = self.stages[number]
            if stage.groups and (not stage.lost or number not in self._deduplicated):
                continue
            # Even with redundancy removed, one of a shard's holders has saved it.
            if all(stage.lost.intersection(ranks) for ranks in spec.layout.holders):
                holders += [stage.ranks[rank] for rank in sorted(stage.lost)]
        return holders

    @cached_property
    def _deduplicated(self) -> set[int]:
        """The stages whose files may leave shards to their replicas. A .ckpt does not say."""
        stages = set()
        for number, stage in self.stages.items():
            wanted = {name for name, specs in self.listed.items() if number in specs}
            wanted = {name for name in wanted if name in self.stored or name not in self.owners}
            for group in stage.groups:
                flag = next(iter(group.files.values())).index.metadata.get(REDUNDANCY_KEY)
                if flag == "True" or (flag is None and not wanted <= group.tensors.keys()):
                    stages.add(number)
        return stages


def _mismatch(
    message: str,
    file: WeightFile,
    name: str,
    pair: tuple[object, object] = (None, None),
    hint: str = "",
    fault: Fault = Fault.SHARD_MISMATCH,
) -> ProblemError:
    return Problem(message, file.path, name, *pair, hint or WRONG_STRATEGY, fault).error()
