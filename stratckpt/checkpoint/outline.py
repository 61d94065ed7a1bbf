"""A job as `show`, `diff` and derived targets see it: a strategy, with the sizes that are known."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core.box import Shape
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import LayoutError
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
            if tensor is None:
                return spec
            try:
                return replace(spec.fitted(tensor.shape), tensor_shape=tensor.shape)
            except LayoutError:
                return spec

        if checkpoint.strategy:
            strategy = checkpoint.strategy.with_specs(with_shape)
        else:
            whole = {
                name: LayoutSpec.of(Layout.replicated(len(t.shape), checkpoint.devices), t.shape)
                for name, t in tensors.items()
                if not t.is_scalar
            }
            strategy = Strategy(checkpoint.path, {0: Stage(0, whole, path=checkpoint.path)})
        return cls(strategy, checkpoint, {name: t.dtype.size for name, t in tensors.items()})

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {n: spec.shape for _, n, spec in self.strategy.entries() if spec.shape is not None}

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
