"""Operators of one tensor, whose result has the input's layout."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from stratckpt.operators.call import Call
from stratckpt.operators.errors import CaseError, Refused
from stratckpt.operators.family import Arrangement, Names, OperatorFamily, axes_in_order
from stratckpt.operators.names import Naming
from stratckpt.operators.sharding import OperatorSharding


class Unary(OperatorFamily):
    ops: ClassVar[Names] = (
        *("ReLU", "ReLU6", "GeLU", "Gelu", "FastGeLU", "FastGelu", "SiLU", "Elu", "SeLU", "Mish"),
        *("Sigmoid", "HSigmoid", "Softplus", "Softsign", "Tanh", "Erf", "Erfc"),
        *("Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "LogicalNot", "OnesLike", "ZerosLike"),
        *("Square", "Sqrt", "Rsqrt", "Reciprocal", "Exp", "Expm1", "Log", "Log1p"),
        *("Sin", "Cos", "Tan", "Asin", "ACos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
    )
    attributes = None

    def arrangement(self) -> Arrangement:
        [cuts] = self.strategy
        return Arrangement(
            cuts, [axes_in_order(len(cuts))], [axes_in_order(len(cuts))] * len(self.outputs)
        )


class Dropout(Unary):
    ops = ("Dropout",)
    outputs = ("y", "mask")

    def local_name(self, naming: Naming, sharding: OperatorSharding) -> str:
        """The name of the node that a rank runs.

        Ranks that repeat work must draw the same mask, so they get a new node with seeds.
        """
        return naming.redistribution(0) if sharding.repeats > 1 else naming.instance


class Cast(Unary):
    ops = ("Cast",)
    constants = ("dtype",)

    def shard(self) -> OperatorSharding:
        note = (
            "Cast has this layout only when strategies are searched. In semi-automatic mode it "
            "ignores its strategy, and tensors pass through as they are."
        )
        return replace(super().shard(), notes=(note,))


class Softmax(OperatorFamily):
    ops = ("Softmax", "LogSoftmax")
    attributes = ("axis",)

    def arrangement(self) -> Arrangement:
        [cuts] = self.strategy
        self.require_ndim(0, bool(cuts), "at least 1")
        if not (normalised := self.dims(self.attrs.get("axis", -1), len(cuts))):
            raise CaseError("axis is empty; expected at least one")
        for dim in normalised:
            if cuts[dim] > 1:
                raise Refused(
                    "softmax-axis",
                    f"{self.call.op} normalises dim {dim}, which is cut into {cuts[dim]} parts",
                )
        return Arrangement(cuts, [axes_in_order(len(cuts))], [axes_in_order(len(cuts))])

    @classmethod
    def variants(cls, call: Call) -> Iterator[Call]:
        yield call
        for dim in range(len(call.shapes[0])):
            yield replace(call, attrs={"axis": dim})
