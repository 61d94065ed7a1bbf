"""The result of inference: the layouts of an operator's tensors, and its collectives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stratckpt.core.box import Box, Shape
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import Mesh
from stratckpt.operators.call import Call
from stratckpt.operators.errors import Refused

if TYPE_CHECKING:
    from stratckpt.operators.conv.exchange import Halos


@dataclass(frozen=True)
class Operand:
    """An input or output of an operator: its full shape, and a layout that divides it."""

    name: str
    shape: Shape
    layout: Layout

    def __post_init__(self) -> None:
        check_divisible(self.name, self.shape, self.layout.cuts)

    def box(self, local_rank: int) -> Box:
        return self.layout.box(self.shape, local_rank)

    def slice_shape(self, local_rank: int = 0) -> Shape:
        if self.layout.row_blocks:
            return self.box(local_rank).shape
        return tuple(length // n for length, n in zip(self.shape, self.layout.cuts, strict=True))


@dataclass(frozen=True)
class Collective:
    op: str
    axes: tuple[int, ...]
    reduce: str | None = None


@dataclass(frozen=True)
class OperatorSharding:
    call: Call
    mesh: Mesh
    repeats: int
    """How many ranks do each piece of work."""
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    forward: tuple[Collective, ...]
    details: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Figures that only some operators have, under MindSpore's names."""
    notes: tuple[str, ...] = ()
    halos: "Halos | None" = None

    @property
    def input_slices(self) -> list[Shape]:
        return [tensor.slice_shape(self.call.cluster.local_rank) for tensor in self.inputs]

    @property
    def output_slices(self) -> list[Shape]:
        return [tensor.slice_shape(self.call.cluster.local_rank) for tensor in self.outputs]

    def group(self, collective: Collective) -> tuple[int, ...]:
        return self.call.cluster.group(self.mesh, collective.axes)

    def mirror_group(self, tensor: Operand) -> tuple[int, ...]:
        """The ranks that hold the same slice, and so sum its gradient."""
        return self.call.cluster.group(tensor.layout.mesh, tensor.layout.replica_axes)


def check_divisible(name: str, shape: Shape, cuts: Shape) -> None:
    for dim, (length, parts) in enumerate(zip(shape, cuts, strict=True)):
        if length % parts:
            raise Refused(
                "indivisible",
                f"dim {dim} of {name} has length {length}, which {parts} parts do not divide",
            )
