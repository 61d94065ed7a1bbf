"""Transpose: the tensor map is permuted with the dims."""

from collections.abc import Sequence

from stratckpt.core.box import Shape
from stratckpt.operators.call import Call
from stratckpt.operators.errors import CaseError
from stratckpt.operators.family import Arrangement, OperatorFamily, axes_in_order


class Transpose(OperatorFamily):
    ops = ("Transpose",)
    constants = ("perm",)

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        ndim = len(self.shapes[0])
        self.order = self.dims(self.attrs.get("perm", axes_in_order(ndim)), ndim)
        if len(self.order) != ndim:
            raise CaseError(f"perm {self.order} does not list all {ndim} dims")

    def output_shapes(self) -> Sequence[Shape]:
        return [tuple(self.shapes[0][dim] for dim in self.order)]

    def arrangement(self) -> Arrangement:
        axes = axes_in_order(len(self.order))
        return Arrangement(self.strategy[0], [axes], [[axes[dim] for dim in self.order]])
