"""Operators of two tensors that work element by element."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from stratckpt.core.box import Shape
from stratckpt.core.layout import UNCUT
from stratckpt.operators.broadcast import broadcast_cuts, broadcast_shape, stretched
from stratckpt.operators.call import Call
from stratckpt.operators.family import Arrangement, OperatorFamily, axes_in_order


class Arithmetic(OperatorFamily):
    ops = (
        *("Add", "TensorAdd", "Sub", "Mul", "RealDiv", "Div", "FloorDiv", "Mod", "FloorMod", "Pow"),
        *("Maximum", "Minimum", "LogicalAnd", "LogicalOr"),
        *("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual"),
    )
    inputs = ("x", "other")
    constants = ("scalar",)

    def __init__(self, call: Call) -> None:
        if "scalar" in call.attrs:  # A constant is an input like any other, with no dims.
            attrs = {key: value for key, value in call.attrs.items() if key != "scalar"}
            call = replace(call, shapes=(*call.shapes, ()), attrs=attrs)
        super().__init__(call)
        self.result = broadcast_shape(*self.shapes)

    def output_shapes(self) -> Sequence[Shape]:
        return [self.result]

    def arrangement(self) -> Arrangement:
        matrix = broadcast_cuts(self.shapes, self.strategy)
        maps = [
            [
                axis if cuts[-1 - axis] == matrix[-1 - axis] else UNCUT
                for axis in axes_in_order(len(cuts))
            ]
            for cuts in self.strategy
        ]
        return Arrangement(matrix, maps, [axes_in_order(len(matrix))])

    @classmethod
    def variants(cls, call: Call) -> Iterator[Call]:
        (x, other), (a, b) = call.shapes, call.strategy
        yield replace(call, shapes=(stretched(x, a, b), stretched(other, b, a)))
