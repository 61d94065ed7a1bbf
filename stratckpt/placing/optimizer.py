"""Which parameters the graph trainer's optimizer shards. Models exempt some of any size."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from stratckpt.core.box import Shape
from stratckpt.core.layout import Layout
from stratckpt.core.patterns import fold
from stratckpt.errors import StratckptError
from stratckpt.jobs.parallelism import OptimizerShards, Parallelism
from stratckpt.placing.inventory import Inventory, Kind
from stratckpt.strategy.spec import ALL_REPLICAS, LayoutSpec, replica_step
from stratckpt.text import byte_size, counted, some

COMPILER_THRESHOLD_BYTES = 64 << 10


@dataclass
class OptimizerSharding:
    new: Parallelism
    inventory: Inventory
    _by_size: dict[Kind, bool] = field(default_factory=dict)
    _indivisible: list[str] = field(default_factory=list)
    _is_unchecked: bool = False

    def apply(self, kind: Kind, layout: Layout) -> LayoutSpec:
        """The entry for parameters that have this layout before the optimizer's cut."""
        pieces = _pieces(layout, self.new.opt_shard)
        if pieces > 1 and self._is_wanted(kind):
            self._is_unchecked |= kind.shape is None
            if _divides(layout, pieces, kind.shape):
                sharded = replace(layout, optimizer_shards=pieces)
                size = ALL_REPLICAS if self.new.opt_shard == "full" else pieces
                return replace(
                    LayoutSpec.of(layout), shard_step=replica_step(sharded), shard_size=size
                )
            self._indivisible += kind.names
        return LayoutSpec.of(layout)

    def notes(self) -> list[str]:
        notes = []
        if self._by_size:
            doubtful = sum(len(kind.names) for kind in self._by_size)
            sharded = sum(len(kind.names) for kind, is_large in self._by_size.items() if is_large)
            notes.append(
                f"nothing shows whether the optimizer shards {counted(doubtful, 'parameter')}, so "
                f"it shards the {sharded} above the threshold of {byte_size(self._threshold)}, as "
                "the compiler would. --opt-threshold KIB gives another, and --opt-exclude GLOB "
                "names parameters that the model exempts"
            )
        if self._indivisible:
            patterns = some(fold(self._indivisible))
            notes.append(f"not optimizer-sharded, as the pieces do not divide: {patterns}")
        if self._is_unchecked:
            notes.append("shapes are unknown, so optimizer shards are taken to divide evenly")
        return notes

    def _is_wanted(self, kind: Kind) -> bool:
        role, inventory = kind.role, self.inventory
        exemption = role.optimizer_shards if role else "allowed"
        if kind.is_excluded or (role and not role.is_trained):
            return False
        is_stated = self.new.opt_threshold_kib is not None and kind.nbytes is not None
        is_large = kind.nbytes is None or kind.nbytes > self._threshold
        is_exempt = exemption == "never" or (exemption == "not with Muon" and inventory.uses_muon)
        if is_stated and inventory.job and not is_large:
            return False
        if is_stated and role and (inventory.job or not inventory.is_legacy):
            return is_large and not is_exempt
        if (shown := _shown_choice(kind, inventory.optimizer_settings)) is not None:
            return shown
        if is_exempt:
            return False
        if kind.nbytes is None and self._threshold:
            raise StratckptError(
                f"{kind.names[0]}: nothing shows whether the optimizer shards it, and its size is "
                "unknown",
                hint="give the run, a JSON strategy or --config, or --like a strategy with "
                "optimizer sharding",
            )
        self._by_size[kind] = is_large
        return is_large

    @property
    def _threshold(self) -> int:
        """The compiler's default, unless a smaller sharded parameter shows that it was lowered."""
        if self.new.opt_threshold_kib is not None:
            return self.new.opt_threshold_kib << 10
        smallest = self.inventory.smallest_sharded
        return min(COMPILER_THRESHOLD_BYTES, smallest - 1) if smallest else COMPILER_THRESHOLD_BYTES


def _shown_choice(kind: Kind, settings: Sequence[OptimizerShards]) -> bool | None:
    for specs, setting in zip(kind.specs, settings, strict=True):
        for spec in specs:
            if spec.layout.optimizer_shards > 1:
                return True
            pieces = _pieces(spec.layout, setting)
            if pieces > 1 and _divides(spec.layout, pieces, spec.shape):
                return False  # It could have been sharded, and was not.
    return None


def _pieces(layout: Layout, setting: OptimizerShards) -> int:
    if setting == "off" or not layout.ndim:
        return 1
    pieces = layout.replicas if setting == "full" else min(setting, layout.replicas)
    return 1 if layout.replicas % pieces else pieces


def _divides(layout: Layout, pieces: int, shape: Shape | None) -> bool:
    if shape is None or len(shape) != layout.ndim:
        return True
    return not any(rows % pieces for rows in layout.row_blocks or [shape[0] // layout.mesh_cuts[0]])
