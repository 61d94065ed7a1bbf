"""Opening ranks' files by their strategy, wherever those files lie.

Each launch overwrites the strategy files of its own ranks. So the files are the last launch's, but
for those of ranks that it did not have.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import starmap

from stratckpt.checkpoint.assembly import assemble
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core.layout import Layout
from stratckpt.core.names import is_optimizer_state
from stratckpt.findings import Fault, FormatError, Problem
from stratckpt.forms import meta
from stratckpt.forms.restarts import LaunchFiles, position_of
from stratckpt.forms.saves import FileGroup
from stratckpt.forms.stored import Position, Series, StoredSave
from stratckpt.options import Reading
from stratckpt.storage.location import Location
from stratckpt.strategy.loading import load_strategy
from stratckpt.strategy.model import Strategy
from stratckpt.text import counted
from stratckpt.weights.files import WeightIndexer
from stratckpt.weights.index import WeightFile

STRATEGY_FILE = re.compile(r"ckpt_strategy_rank_([0-9]{1,7})\.ckpt")


@dataclass(frozen=True)
class Shards:
    """The saves in one folder that are read by one strategy."""

    path: Location
    """The run, as the user named it."""
    folder: Location
    """Where its weights are."""
    launches: Sequence[LaunchFiles]
    """The first launch first."""
    strategy_path: Location | None
    reading: Reading
    is_one_job: bool = False
    """Whether every launch is known to have had the same YAML."""
    indexer: WeightIndexer = field(default_factory=WeightIndexer)

    @property
    def groups(self) -> list[FileGroup]:
        """Every save's files, the last launch's newest first."""
        return [group for launch in reversed(self.launches) for group in launch.groups]

    def series(self) -> list[Series]:
        return [
            Series([RankSave(self, group) for group in launch.groups], launch.doubt)
            for launch in self.launches
        ]

    def open(self, group: FileGroup) -> Checkpoint:
        strategy, files = self._strategy, self._indexed(group)
        if not self._is_own_strategy(group, files):
            raise Problem(
                f"{group} is an earlier launch's, and a later launch has overwritten its strategy",
                self.strategy_path,
                hint="if both had the same degrees, give their YAML with --config JOB; or else "
                "derive the earlier one's with `stratckpt reshard STRATEGY --to JOB -o FILE.ckpt`, "
                "and give --strategy FILE.ckpt",
                fault=Fault.NO_STRATEGY,
            ).error()
        checkpoint = assemble(self.path, strategy, files, whole=self.reading.whole)
        return replace(checkpoint, step=group.step, restart=group.restart, prefix=group.prefix)

    def _indexed(self, group: FileGroup) -> dict[int, WeightFile]:
        paths = group.files()
        return dict(zip(paths, self.indexer.all(list(paths.values())), strict=True))

    @cached_property
    def _strategy(self) -> Strategy | None:
        if self.strategy_path:
            strategy = load_strategy(self.strategy_path)
            return _without_leftovers(strategy, _devices(self.launches[-1].groups)).require_whole()
        if (devices := _devices(self.groups)) > 1 and not self.reading.whole:
            raise Problem(
                f"there are {counted(devices, 'rank folder')}, but no strategy for them",
                self.path,
                hint="give --strategy; or --whole, if every rank holds whole tensors",
                fault=Fault.NO_STRATEGY,
            ).error()
        return None

    def _is_own_strategy(self, group: FileGroup, files: Mapping[int, WeightFile]) -> bool:
        """Whether the strategy is known to be the one that a save was written with.

        An earlier launch's shards may have the shapes of the last launch's, in another order. That
        cannot be where a tensor is cut just once, as its replicas are compared.
        """
        reading, strategy, last = self.reading, self._strategy, self.launches[-1].groups
        is_given = reading.strategy or reading.whole
        if not strategy or is_given or self.is_one_job or any(group is own for own in last):
            return True
        alike = self._stages_like_last_launch(files, strategy)
        if not all(alike.values()):
            return False
        specs = {spec for _, _, spec in strategy.entries()}
        are_shapes_known = len(alike) == strategy.stage_count or all(s.shape for s in specs)
        return bool(reading.config) or (
            are_shapes_known and all(_is_cut_once(spec.layout) for spec in specs)
        )

    def _stages_like_last_launch(
        self, files: Mapping[int, WeightFile], strategy: Strategy
    ) -> dict[int, bool]:
        """For each stage that can be compared, whether its shapes are the last launch's."""
        alike: dict[int, bool] = {}
        for group in self.launches[-1].groups:
            for rank in sorted(group.names.keys() & files.keys()):
                if (stage := rank // strategy.stage_devices) not in alike:
                    with suppress(FormatError, FileNotFoundError):
                        later = self.indexer(group.folders[rank] / group.names[rank][0])
                        alike[stage] = _have_same_shapes(later, files[rank])
            if len(alike) >= strategy.stage_count:
                break
        return alike


class RankSave(StoredSave):
    """One file on each rank."""

    def __init__(self, shards: Shards, group: FileGroup) -> None:
        self._shards, self._group = shards, group
        self.path, self.label = shards.folder, group.label
        self.named_step, self.restart = group.step, group.restart

    def open(self) -> Checkpoint:
        return self._shards.open(self._group)

    def files(self) -> list[Location]:
        return self._group.paths

    def read_position(self) -> Position:
        return position_of(self._group, self._shards.indexer)

    @property
    def strategy(self) -> Location | None:
        return self._shards.strategy_path

    def pointers(self, successor: StoredSave | None) -> dict[Location, bytes | None]:
        following = successor._group.candidates if isinstance(successor, RankSave) else {}
        found: dict[Location, bytes | None] = {}
        for rank, [(path, name), *_] in self._group.candidates.items():
            if meta.last_file(path.parent) == name:
                named = ((p.name, n.step) for p, n in following.get(rank, ()) if n.step)
                found[path.parent / meta.META_FILE] = next(starmap(meta.encoded, named), None)
        return found


def _devices(groups: Sequence[FileGroup]) -> int:
    return 1 + max(max(group.names) for group in groups)


def _have_same_shapes(a: WeightFile, b: WeightFile) -> bool:
    ours, theirs = a.index.tensors, b.index.tensors
    return all(ours[name].shape == theirs[name].shape for name in ours.keys() & theirs.keys())


def _is_cut_once(layout: Layout) -> bool:
    plain = layout.without_optimizer_shards()
    cuts = [count for count in (*plain.cuts, layout.optimizer_shards) if count > 1]
    return len(cuts) <= 1


def _without_leftovers(strategy: Strategy, devices: int) -> Strategy:
    """Leave out the files of ranks that only an earlier launch had, on more than `devices`.

    They list no parameter of their own, unlike those of a stage whose weights are lost.
    """
    ranks = [STRATEGY_FILE.fullmatch(file.path.name) for file in strategy.files]
    kept = [f for f, n in zip(strategy.files, ranks, strict=True) if not n or int(n[1]) < devices]
    if len(kept) == len(strategy.files):
        return strategy
    last = Strategy.of(strategy.path, kept)
    others = strategy.parameters.keys() - last.parameters.keys()
    has_all = all(is_optimizer_state(name, strategy.parameters) for name in others)
    return last if last.devices == devices and has_all else strategy
