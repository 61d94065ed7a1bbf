"""Which parameters the graph trainer's optimizer shards.

It shards those of at least a threshold's size, unless the model exempts them. A job states the
threshold. Without one, the source's choices bound it, and the new job is told which one was used.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from stratckpt.core.box import Shape
from stratckpt.core.layout import Layout
from stratckpt.core.patterns import fold
from stratckpt.errors import StratckptError
from stratckpt.jobs.parallelism import OptimizerShards, Parallelism
from stratckpt.origin.layers import INPUT_SIDE
from stratckpt.placing.inventory import Inventory, Kind
from stratckpt.placing.notes import Notes
from stratckpt.strategy.spec import ALL_REPLICAS, LayoutSpec, replica_step
from stratckpt.text import byte_size, some

COMPILER_THRESHOLD_KIB = 64


@dataclass
class OptimizerSharding:
    new: Parallelism
    inventory: Inventory
    goes_by_size: bool = False
    """Whether the threshold has decided for some parameter."""
    _maybe_exempt: list[str] = field(default_factory=list)
    _indivisible: list[str] = field(default_factory=list)
    _is_unchecked: bool = False

    def apply(self, kind: Kind, layout: Layout) -> LayoutSpec:
        """The entry for parameters that have this layout before the optimizer's cut."""
        spec = _spec(layout, kind.shape, 1, 0)
        pieces = _pieces(layout, self.new.opt_shard)
        if pieces == 1 or not self._is_wanted(kind):
            return spec
        self._is_unchecked |= kind.shape is None
        if not _divides(layout, pieces, kind.shape):
            self._indivisible += kind.names
            return spec
        if self._may_be_exempt(kind):
            self._maybe_exempt += kind.names
        size = ALL_REPLICAS if self.new.opt_shard == "full" else pieces
        return _spec(layout, kind.shape, pieces, size)

    @cached_property
    def threshold_kib(self) -> int:
        """The stated one; else the compiler's default, or the nearest that the source allows."""
        if self.new.opt_threshold_kib is not None:
            return self.new.opt_threshold_kib
        shown = [(k, self._shown(k), k.nbytes >> 10) for k in self.inventory.kinds if k.nbytes]
        skipped = [n for k, shards, n in shown if shards is False and k.role and self._allows(k)]
        least = max([COMPILER_THRESHOLD_KIB, *(kib + 1 for kib in skipped)])
        return min([least, *(kib for _, shards, kib in shown if shards)])

    def guesses(self) -> dict[str, str]:
        if not self._maybe_exempt:
            return {}
        doubtful = some(fold(self._maybe_exempt))
        return {
            f"nothing shows whether the model lets the optimizer shard {doubtful}": (
                "give --like STRATEGY, one of this model with optimizer sharding, or name what "
                "the model exempts with --opt-exclude GLOB"
            )
        }

    def remark(self, notes: Notes) -> None:
        if self.goes_by_size and self.new.opt_threshold_kib is None:
            notes.remark(
                f"the optimizer shards from a threshold of {byte_size(self.threshold_kib << 10)}; "
                "--opt-threshold KIB gives another, and --opt-exclude GLOB exempts parameters"
            )
        if self._indivisible:
            patterns = some(fold(self._indivisible))
            notes.remark(f"not optimizer-sharded, as the pieces do not divide: {patterns}")
        if self._is_unchecked:
            notes.remark("shapes are unknown, so optimizer shards are taken to divide evenly")

    def _is_wanted(self, kind: Kind) -> bool:
        role, inventory = kind.role, self.inventory
        if kind.is_excluded or (role and not role.is_trained):
            return False
        is_stated = self.new.opt_threshold_kib is not None and kind.nbytes is not None
        if is_stated and inventory.job and not self._is_large(kind):
            return False
        if is_stated and role and (inventory.job or not inventory.is_legacy):
            return self._is_large(kind) and self._allows(kind)
        if (shown := self._shown(kind)) is not None:
            return shown
        if not self._allows(kind):
            return False
        if kind.nbytes is None and self.threshold_kib:
            raise StratckptError(
                f"{kind.names[0]}: nothing shows whether the optimizer shards it, and its size is "
                "unknown",
                hint="give the run, a JSON strategy or --config, or --like a strategy with "
                "optimizer sharding",
            )
        self.goes_by_size = True
        return self._is_large(kind)

    def _is_large(self, kind: Kind) -> bool:
        return kind.nbytes is None or kind.nbytes >= self.threshold_kib << 10

    def _allows(self, kind: Kind) -> bool:
        """Whether the family's table lets the optimizer shard it."""
        model = self.inventory.model_as_trained
        return not (kind.role and model and model.holds(kind.role.unsharded_when))

    def _may_be_exempt(self, kind: Kind) -> bool:
        """Whether a kind is an embedding or a vector, which models exempt, and nothing settles it.

        A threshold or exemptions that the user gives by hand settle it.
        """
        inventory = self.inventory
        is_by_hand = self.new.opt_threshold_kib is not None and not inventory.job
        if kind.role or is_by_hand or inventory.opt_exclude or self._shown(kind) is not None:
            return False
        if inventory.model and not inventory.is_legacy:  # MCore exempts only its counters.
            return False
        return len(kind.shape or ()) == 1 or bool(INPUT_SIDE.search(kind.names[0]))

    def _shown(self, kind: Kind) -> bool | None:
        return _shown_choice(kind, self.inventory.optimizer_settings)


@lru_cache(maxsize=4096)
def _spec(layout: Layout, shape: Shape | None, pieces: int, size: int) -> LayoutSpec:
    """The entry as the compiler records it, with its shard size as the job states it."""
    step = replica_step(replace(layout, optimizer_shards=pieces)) if size else 0
    return replace(LayoutSpec.of(layout, shape), shard_step=step, shard_size=size)


def _shown_choice(kind: Kind, settings: Sequence[OptimizerShards]) -> bool | None:
    """Whether a strategy gives this kind optimizer shards. None if no strategy could have."""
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
