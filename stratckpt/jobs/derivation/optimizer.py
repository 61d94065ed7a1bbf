"""Which parameters the optimizer shards. Models exempt some, whatever their size."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from stratckpt.checkpoint.outline import Outline
from stratckpt.core import names
from stratckpt.core.box import Shape
from stratckpt.core.layout import Layout
from stratckpt.core.patterns import fold
from stratckpt.errors import StratckptError
from stratckpt.jobs.derivation.setting import Sharding, sharding_of
from stratckpt.options import Degrees
from stratckpt.strategy.model import Strategy
from stratckpt.strategy.spec import ALL_REPLICAS, LayoutSpec, replica_step
from stratckpt.text import byte_size, counted, some

COMPILER_THRESHOLD_BYTES = 64 << 10


@dataclass
class OptimizerSharding:
    setting: Sharding
    degrees: Degrees
    source: Outline
    witnesses: Sequence[Strategy]
    """Strategies of this model that may show each parameter's choice."""
    _by_size: dict[str, bool] = field(default_factory=dict)
    _indivisible: list[str] = field(default_factory=list)
    _unchecked: list[str] = field(default_factory=list)

    def apply(self, name: str, layout: Layout, shape: Shape | None) -> LayoutSpec:
        """The entry for a parameter that has this layout before the optimizer's cut."""
        pieces = _pieces(layout, self.setting)
        if pieces > 1 and self._is_wanted(name, shape):
            if shape is None:
                self._unchecked.append(name)
            if _divides(layout, pieces, shape):
                sharded = replace(layout, optimizer_shards=pieces)
                size = ALL_REPLICAS if self.setting == "full" else pieces
                return replace(
                    LayoutSpec.of(layout), shard_step=replica_step(sharded), shard_size=size
                )
            self._indivisible.append(name)
        return LayoutSpec.of(layout)

    def notes(self) -> list[str]:
        notes = []
        if self._by_size:
            sharded, doubtful = sum(self._by_size.values()), len(self._by_size)
            notes.append(
                f"nothing shows whether the optimizer shards {counted(doubtful, 'parameter')}, so "
                f"it shards the {sharded} above the threshold of {byte_size(self._threshold)}, as "
                "the compiler would. A model may exempt some, as Llama does its embedding: name "
                "those with --opt-exclude GLOB"
            )
        if self._indivisible:
            patterns = some(fold(self._indivisible))
            notes.append(f"not optimizer-sharded, as the pieces do not divide: {patterns}")
        if self._unchecked:
            notes.append("shapes are unknown, so optimizer shards are taken to divide evenly")
        return notes

    def _is_wanted(self, name: str, shape: Shape | None) -> bool:
        if names.matches(name, self.degrees.opt_exclude):
            return False
        for strategy, setting in self._settings:
            for spec in strategy.parameters.get(name, {}).values():
                if spec.layout.optimizer_shards > 1:
                    return True
                pieces = _pieces(spec.layout, setting)
                if pieces > 1 and _divides(spec.layout, pieces, spec.shape):
                    return False  # It could have been, and was not.
        if shape is None and self._threshold:
            raise StratckptError(
                f"{name}: nothing shows whether the optimizer shards it, and its size is unknown",
                hint="give the run or a JSON strategy, or --like one with optimizer sharding",
            )
        self._by_size[name] = shape is None or self.source.nbytes(name, shape) > self._threshold
        return self._by_size[name]

    @cached_property
    def _settings(self) -> list[tuple[Strategy, Sharding]]:
        return [(strategy, sharding_of(strategy)) for strategy in self.witnesses]

    @cached_property
    def _threshold(self) -> int:
        """The compiler's default, unless a smaller sharded parameter shows that it was lowered."""
        if self.degrees.opt_threshold_kib is not None:
            return self.degrees.opt_threshold_kib << 10
        sharded = (
            self.source.nbytes(name, shape) - 1
            for strategy in self.witnesses
            for _, name, spec in strategy.entries()
            if spec.layout.optimizer_shards > 1 and (shape := self.source.shapes.get(name))
        )
        return min([COMPILER_THRESHOLD_BYTES, *sharded])


def _pieces(layout: Layout, setting: Sharding) -> int:
    if setting == "off" or not layout.ndim:
        return 1
    pieces = layout.replicas if setting == "full" else min(setting, layout.replicas)
    return 1 if layout.replicas % pieces else pieces


def _divides(layout: Layout, pieces: int, shape: Shape | None) -> bool:
    if shape is None or len(shape) != layout.ndim:
        return True
    return not any(rows % pieces for rows in layout.row_blocks or [shape[0] // layout.mesh_cuts[0]])
