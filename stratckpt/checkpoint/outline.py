"""A job as `show`, `diff` and derived targets see it: a strategy, with the sizes that are known."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import prod

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core.box import Shape
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import LayoutError
from stratckpt.core.names import parameter_of
from stratckpt.strategy.model import Stage, Strategy
from stratckpt.strategy.spec import LayoutSpec, saved_layout

ASSUMED_ELEMENT_BYTES = 4
"""A strategy has no types, so without weights tensors count as float32."""


@dataclass(frozen=True)
class Outline:
    strategy: Strategy
    checkpoint: Checkpoint | None = None
    element_bytes: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Outline":
        tensors = checkpoint.tensors

        def with_shape(name: str, spec: LayoutSpec) -> LayoutSpec:
            tensor = tensors.get(name) or tensors.get(checkpoint.parameter_of(name))
            return _shaped(spec, tensor.shape) if tensor else spec

        if checkpoint.strategy:
            strategy = checkpoint.strategy.with_specs(with_shape)
        else:
            whole = {
                name: _whole(t.shape, checkpoint.devices)
                for name, t in tensors.items()
                if not t.is_scalar
            }
            strategy = Strategy(checkpoint.path, {0: Stage(0, whole, path=checkpoint.path)})
        return cls(strategy, checkpoint, {name: t.dtype.size for name, t in tensors.items()})

    @property
    def has_layouts(self) -> bool:
        """Whether the layouts are real. For whole tensors, `strategy` is made up."""
        return self.checkpoint is None or self.checkpoint.strategy is not None

    @cached_property
    def owners(self) -> dict[str, str]:
        """For each listed tensor of optimizer state, its parameter."""
        listed = self.strategy.parameters
        return {name: owner for name in listed if (owner := parameter_of(name, listed))}

    @cached_property
    def parameters(self) -> list[str]:
        """The model's own, without optimizer state."""
        return [name for name in self.strategy.parameters if name not in self.owners]

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {n: spec.shape for _, n, spec in self.strategy.entries() if spec.shape is not None}

    def model_cuts(self, name: str) -> tuple[int, ...]:
        """How the model cuts a parameter, whatever the optimizer or the save did."""
        tensor = self.checkpoint.tensors.get(name) if self.checkpoint else None
        for spec in self.strategy.parameters.get(name, {}).values():
            if not tensor or spec.ndim == len(tensor.shape):
                return spec.layout.mesh_cuts
        return tensor.placements[0].layout.mesh_cuts if tensor and tensor.placements else ()

    def nbytes(self, name: str, shape: Shape) -> int:
        return prod(shape) * self.element_bytes.get(name, ASSUMED_ELEMENT_BYTES)

    def stores(self, name: str) -> bool:
        """Whether a listed tensor takes room: saves may omit accumulators and optimizer state."""
        return self.checkpoint is None or name in self.checkpoint.tensors

    def rank_bytes(self, stage: Stage) -> int | None:
        """What the fullest rank of a stage holds, if every shape is known."""
        total = 0
        for name, spec in stage.parameters.items():
            if not self.stores(name):
                continue
            if spec.shape is None:
                return None
            layout, size = saved_layout(name, spec), self.nbytes(name, spec.shape)
            if rows := layout.row_blocks:
                size = size * max(rows) * len(rows) // sum(rows)
            total += size // layout.shards
        return total


@lru_cache(maxsize=1024)
def _shaped(spec: LayoutSpec, shape: Shape) -> LayoutSpec:
    try:
        return replace(spec.fitted(shape), tensor_shape=shape)
    except LayoutError:
        return spec


@lru_cache(maxsize=1024)
def _whole(shape: Shape, devices: int) -> LayoutSpec:
    return LayoutSpec.of(Layout.replicated(len(shape), devices), shape)
