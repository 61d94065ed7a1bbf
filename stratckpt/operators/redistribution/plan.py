"""A whole redistribution: its steps, the reshapes around them, and what the compiler charges."""

from dataclasses import dataclass, replace
from math import prod

from stratckpt.core.box import Shape
from stratckpt.core.layout import Layout
from stratckpt.operators.errors import CaseError
from stratckpt.operators.redistribution.steps import RedistributionStep, steps_between
from stratckpt.operators.redistribution.unify import Refinement, unify
from stratckpt.operators.sharding import Operand


@dataclass(frozen=True)
class Reshape:
    """A new shape for each rank's slice."""

    shape: Shape
    primitives = ("Reshape",)


@dataclass(frozen=True)
class Cost:
    """The compiler's estimate, in elements."""

    forward: float = 0
    backward: float = 0
    computation: float = 0
    memory: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def communication(self) -> float:
        return self.forward + self.backward

    def in_search(self, element_size: int) -> "Cost":
        """The cost in bytes, with the latency that the strategy search adds in each direction."""
        forward, backward = (
            max(elements * element_size, 2048) + 1024 if elements else 0
            for elements in (self.forward, self.backward)
        )
        return Cost(forward, backward, self.computation * element_size, self.memory * element_size)


@dataclass(frozen=True)
class Redistribution:
    source: Operand
    target: Operand
    unified: Refinement | None
    """None if the tensor has to be gathered whole on the way."""
    moves: tuple[RedistributionStep | Reshape, ...]

    @property
    def steps(self) -> list[RedistributionStep]:
        return [move for move in self.moves if isinstance(move, RedistributionStep)]

    @property
    def primitives(self) -> list[str]:
        return [op for move in self.moves for op in move.primitives]

    @property
    def cost(self) -> Cost:
        """The compiler's estimate for all the moves.

        Every step is charged on the source slice, although the slice changes on the way.
        """
        elements = prod(self.source.slice_shape())
        total = sum((_step_cost(step, elements) for step in self.steps), Cost())
        if len(self.steps) == len(self.moves):
            return total
        reshaped = elements if self.unified else prod(self.source.shape)
        return total + Cost(computation=2 * reshaped, memory=2 * reshaped)


def redistribute(source: Operand, target: Operand, *, alltoall: bool = False) -> Redistribution:
    _check_same_tensor(source, target)
    moves: list[RedistributionStep | Reshape]
    if unified := unify(source, target):
        moves = [*steps_between(unified.source, unified.target, alltoall=alltoall)]
        if moves:
            first = Operand("", unified.shape, unified.source).slice_shape()
            last = Operand("", unified.shape, unified.target).slice_shape()
            moves[:0] = _reshape(source.slice_shape(), first)
            moves += _reshape(last, target.slice_shape())
        else:
            moves += _reshape(source.slice_shape(), target.slice_shape())
    else:
        old, new = source.layout.squeezed(), target.layout.squeezed()
        moves = [
            *steps_between(old, _whole(old), alltoall=alltoall),
            *_reshape(source.shape, target.shape),
            *steps_between(_whole(new), new, alltoall=alltoall),
        ]
    return Redistribution(source, target, unified, tuple(moves))


def _check_same_tensor(source: Operand, target: Operand) -> None:
    if prod(source.shape) != prod(target.shape):
        raise CaseError(
            f"shapes {list(source.shape)} and {list(target.shape)} differ in their element counts"
        )
    old, new = source.layout.mesh.devices, target.layout.mesh.devices
    if old != new:
        raise CaseError(
            f"the layouts span {old} and {new} devices; redistribution keeps the same ranks",
            hint="give the smaller device matrix an axis that cuts nothing",
        )


def _reshape(old: Shape, new: Shape) -> list[Reshape]:
    return [] if old == new else [Reshape(new)]


def _whole(layout: Layout) -> Layout:
    return replace(layout, tensor_map=((),) * layout.ndim)


def _step_cost(step: RedistributionStep, elements: int) -> Cost:
    if step.concat_dim is None:
        return Cost(computation=elements, memory=elements)
    stacked = elements * (step.count + 1)
    work = 2 * (stacked if step.concat_dim else elements)
    if step.split_dim is not None:
        return Cost(2 * elements, 2 * elements, work, work)
    return Cost(elements * step.count / 2, elements / 2, work, work if step.concat_dim else stacked)
