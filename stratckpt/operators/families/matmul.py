"""Matrix products, on the mesh [batch…, m, k, n]."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import ClassVar, TypeVar

from stratckpt.core.box import Shape
from stratckpt.core.layout import UNCUT
from stratckpt.operators.broadcast import broadcast_cuts, broadcast_shape, stretched
from stratckpt.operators.call import Call, spelled
from stratckpt.operators.errors import CaseError, Refused
from stratckpt.operators.family import Arrangement, Names, OperatorFamily, axes_in_order
from stratckpt.operators.graph import GraphBuilder, Value
from stratckpt.operators.sharding import Collective, OperatorSharding

_M, _K, _N = 2, 1, 0
_T = TypeVar("_T")


class MatMul(OperatorFamily):
    ops = ("MatMul", "BatchMatMul")
    inputs = ("x", "weight")
    attributes: ClassVar[Names] = ("transpose_a", "transpose_b")
    takes_out_strategy = True

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        for index, shape in enumerate(self.shapes):
            self.require_ndim(index, len(shape) >= 2, "at least 2")
            self.require_ndim(index, len(shape) == 2 or call.op != "MatMul", "2")
            self.require_ndim(index, len(shape) == 3 or call.op != "BatchMatMulExt", "3")
        self.transposes = [self.attrs.get(key, False) for key in MatMul.attributes]
        a, b = map(_swapped, self.shapes, self.transposes)
        if a[-1] != b[-2]:
            raise CaseError(
                f"x contracts a dim of length {a[-1]}, but weight one of length {b[-2]}",
                hint="check transpose_a and transpose_b",
            )
        self.result = (*broadcast_shape(a[:-2], b[:-2]), a[-2], b[-1])

    def output_shapes(self) -> Sequence[Shape]:
        return [self.result]

    def arrangement(self) -> Arrangement:
        if self._gathers_inputs():
            self._scatters(self.strategy[0], contracted=1)
            gathers = [Collective("AllGather", (axis,)) for axis in (0, 1)]
            return Arrangement(
                self.strategy[0], [axes_in_order(2)] * 2, [axes_in_order(2)], gathers
            )
        a, b = map(_swapped, self.strategy, self.transposes)
        (m, k), (other_k, n) = a[-2:], b[-2:]
        if k != other_k:
            raise Refused(
                "contraction-cuts",
                f"x cuts the contracted dim into {k} parts, but weight into {other_k}",
            )
        batch = broadcast_cuts([shape[:-2] for shape in self.shapes], [a[:-2], b[:-2]])
        matrix = (*batch, m, k, n)
        inputs = [self._tensor_map(0, _M, _K), self._tensor_map(1, _K, _N)]
        if self._scatters((*batch, m, n), contracted=k):
            scatter = Collective("ReduceScatter", (_K,), "sum")
            return Arrangement(
                matrix, inputs, [axes_in_order(2)], [scatter], output_matrix=(m * k, n)
            )
        output = [axis for axis in axes_in_order(len(matrix)) if axis != _K]
        return Arrangement(matrix, inputs, [output], [Collective("AllReduce", (_K,), "sum")])

    @classmethod
    def variants(cls, call: Call) -> Iterator[Call]:
        (x, weight), (a, b) = call.shapes, call.strategy
        shapes = (
            stretched(x[:-2], a[:-2], b[:-2]) + x[-2:],
            stretched(weight[:-2], b[:-2], a[:-2]) + weight[-2:],
        )
        # The first variant is the most usual: Dense layers transpose their weight.
        for flags in ((False, True), (False, False), (True, False), (True, True)):
            attrs = dict(zip(cls.attributes, flags, strict=False))
            yield replace(call, shapes=shapes, attrs=attrs)

    def build(
        self, graph: GraphBuilder, sharding: OperatorSharding, inputs: Sequence[Value]
    ) -> Sequence[Value]:
        if not self._gathers_inputs():
            return super().build(graph, sharding, inputs)
        whole = list(inputs)
        for step in sharding.forward:
            [index], group = step.axes, sharding.group(step)
            whole[index] = graph.collective(step.op, whole[index], group, graph.next_name(step.op))
            if index == 0:  # AllGather joins on dim 0, but x must be joined on dim 1.
                pieces = graph.split(whole[0], len(group), graph.next_name("Split"))
                graph.skip(len(group))
                whole[0] = graph.concat([pieces], 1)
        return [graph.add("MatMul", whole, sharding.output_slices)]

    def _gathers_inputs(self) -> bool:
        """Whether the compiler gathers both inputs along k, instead of summing partial results."""
        a, b = self.strategy
        return a == b and len(a) == 2 and prod(a) == self.devices and not any(self.transposes)

    def _tensor_map(self, index: int, rows: int, columns: int) -> list[int]:
        shape = self.shapes[index]
        batch = [axis + 3 for axis in axes_in_order(len(shape) - 2)]
        axes = _swapped((*batch, rows, columns), self.transposes[index])
        return [UNCUT if length == 1 else axis for axis, length in zip(axes, shape, strict=True)]

    def _scatters(self, cuts: Shape, contracted: int) -> bool:
        """Whether the output strategy asks for a ReduceScatter."""
        scattered = (*cuts[:-2], cuts[-2] * contracted, cuts[-1])
        if self.call.out_strategy is not None and self.shapes[0][:-2] != self.result[:-2]:
            raise Refused("out-strategy", "with an output strategy, x cannot broadcast its batch")
        if self.call.out_strategy in (None, (cuts,)):
            return False
        if self.call.out_strategy != (scattered,):
            allowed = " or ".join(spelled([x]) for x in dict.fromkeys([cuts, scattered]))
            raise Refused(
                "out-strategy",
                f"the output strategy is {spelled(self.call.out_strategy or ())}; "
                f"expected {allowed}",
            )
        if len(cuts) > 2:
            raise Refused(
                "miscompiled",
                "MindSpore may accept this output strategy, but then scatters the first batch dim "
                "where the strategy names the rows",
                hint="leave the output strategy out",
            )
        return True


class MatMulExt(MatMul):
    ops = ("MatMulExt", "BatchMatMulExt")
    attributes = ()


def _swapped(per_dim: tuple[_T, ...], transposed: bool) -> tuple[_T, ...]:
    return (*per_dim[:-2], per_dim[-1], per_dim[-2]) if transposed else per_dim
