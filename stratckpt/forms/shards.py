"""Opening ranks' files by their strategy, wherever those files lie."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from stratckpt.checkpoint.assembly import assemble
from stratckpt.checkpoint.checks.coverage import with_coverage
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import warn
from stratckpt.findings import Fault, Problem
from stratckpt.forms.form import Save
from stratckpt.forms.saves import FileGroup, of_step
from stratckpt.options import Reading
from stratckpt.storage.location import Location
from stratckpt.strategy.loading import load_strategy
from stratckpt.strategy.model import Strategy
from stratckpt.text import numbered
from stratckpt.weights.files import WeightIndexer


@dataclass(frozen=True)
class Shards:
    path: Location
    """The run, as the user named it."""
    folder: Location
    """Where its weights are."""
    groups: Sequence[FileGroup]
    """The latest first."""
    strategy_path: Location | None
    reading: Reading
    _indexer: WeightIndexer = field(default_factory=WeightIndexer)

    def saves(self) -> list[Save]:
        return [Save(group.step, group.restart, partial(self.open, group)) for group in self.groups]

    def chosen(self) -> Sequence[FileGroup]:
        return of_step(self.groups, self.reading.step, self.folder)

    def open_latest(self) -> Checkpoint:
        """The latest save that has every shard or, if none has, the latest."""
        first, *earlier = groups = self.chosen()
        latest = self.open(first)
        if not self._lacks_shards(latest):
            last_launch = max(groups, key=lambda group: group.restart)
            if last_launch.restart > first.restart:
                warn(
                    f"{self.path}: using {first}, the highest; the last launch reached only "
                    f"{last_launch}"
                )
            return latest
        for group in earlier:
            if group.step and not self._lacks_shards(whole := self.open(group)):
                lost = numbered("rank", latest.lost_ranks) if latest.lost_ranks else "shards"
                problem = Problem(
                    f"{first} lacks {lost}; using {group}",
                    self.folder,
                    hint="restore the missing files, or delete the incomplete step",
                    fault=Fault.INCOMPLETE_STEP,
                )
                return replace(whole, problems=[*whole.problems, problem])
        return latest

    def open(self, group: FileGroup) -> Checkpoint:
        strategy, paths = self._strategy, group.files()
        files = dict(zip(paths, self._indexer.all(list(paths.values())), strict=True))
        checkpoint = assemble(self.path, strategy, files, whole=self.reading.whole)
        return replace(checkpoint, step=group.step, restart=group.restart, prefix=group.prefix)

    @cached_property
    def _strategy(self) -> Strategy | None:
        return load_strategy(self.strategy_path).require_whole() if self.strategy_path else None

    def _lacks_shards(self, checkpoint: Checkpoint) -> bool:
        problems = with_coverage(checkpoint, optimizer=self.reading.optimizer).problems
        return any(problem.fault is Fault.MISSING_SHARDS for problem in problems)
