"""LayerNorm and RmsNorm, whose parameters span the last dims of their input."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from stratckpt.core.box import Shape
from stratckpt.core.layout import UNCUT
from stratckpt.operators.call import Call
from stratckpt.operators.errors import CaseError, Refused
from stratckpt.operators.family import Arrangement, OperatorFamily, add_forward, axes_in_order
from stratckpt.operators.graph import GraphBuilder, Value
from stratckpt.operators.sharding import Collective, OperatorSharding


class _Normalization(OperatorFamily):
    first_normalised: int

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        x = self.shapes[0]
        self.require_ndim(0, bool(x), "at least 1")
        for index, shape in enumerate(self.shapes[1:], 1):
            self.require_ndim(index, len(shape) <= len(x), f"at most {len(x)}")
            if shape != x[len(x) - len(shape) :]:
                raise CaseError(
                    f"{self.inputs[index]} has shape {list(shape)}; expected the end of {list(x)}"
                )

    def output_shapes(self) -> Sequence[Shape]:
        return self._with_statistics(self.shapes[0], 1)

    def arrangement(self) -> Arrangement:
        x, *parameters = self.strategy
        for name, cuts in zip(self.inputs[1:], parameters, strict=True):
            if cuts != (tail := x[len(x) - len(cuts) :]):
                raise Refused(
                    "parameter-cuts",
                    f"{name} is cut {list(cuts)}, but the same dims of x are cut {list(tail)}",
                )
        axes = axes_in_order(len(x))
        inputs = [axes_in_order(len(cuts)) for cuts in self.strategy]
        combine = Collective("AllReduce", tuple(axes[self.first_normalised :]), "sum")
        return Arrangement(x, inputs, self._with_statistics(axes, UNCUT), [combine])

    def _with_statistics(self, per_dim: Sequence[int], normalised: int) -> list[tuple[int, ...]]:
        kept = per_dim[: self.first_normalised]
        statistic = (*kept, *[normalised] * (len(per_dim) - len(kept)))
        return [tuple(per_dim)] + [statistic] * (len(self.outputs) - 1)


class LayerNorm(_Normalization):
    ops = ("LayerNorm",)
    inputs = ("x", "gamma", "beta")
    outputs = ("y", "mean", "variance")
    attributes = ("begin_norm_axis", "begin_params_axis", "epsilon")

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        for key in ("begin_norm_axis", "begin_params_axis"):
            if self.attrs.get(key, 1) < -1:
                raise CaseError(f"{key} is {self.attrs[key]}; the only negative axis allowed is -1")
        self.first_normalised = self.dim(self.attrs.get("begin_norm_axis", 1), len(self.shapes[0]))

    def arrangement(self) -> Arrangement:
        for dim, parts in enumerate(self.strategy[0]):
            if dim >= self.first_normalised and parts > 1:
                raise Refused(
                    "normalised-dim",
                    f"LayerNorm normalises dim {dim}, which is cut into {parts} parts",
                )
        return super().arrangement()

    @classmethod
    def variants(cls, call: Call) -> Iterator[Call]:
        yield replace(call, attrs={"begin_norm_axis": -1})


class RmsNorm(_Normalization):
    ops = ("RmsNorm",)
    inputs = ("x", "gamma")
    outputs = ("y", "rstd")
    attributes = ("epsilon",)

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.first_normalised = len(self.shapes[0]) - len(self.shapes[1])

    def build(
        self, graph: GraphBuilder, sharding: OperatorSharding, inputs: Sequence[Value]
    ) -> Sequence[Value]:
        if not sharding.forward:
            return super().build(graph, sharding, inputs)
        x, gamma = inputs
        mean = graph.add(
            "ReduceMean",
            [graph.pointwise("Square", x)],
            sharding.output_slices[1:],
            graph.next_name("ReduceMean"),
            axis=tuple(range(self.first_normalised, len(x.shape))),
            keep_dims=True,
        )
        total = add_forward(graph, sharding, mean, graph.next_name("AllReduce"))
        mean = graph.pointwise("Div", total, len(sharding.group(sharding.forward[0])))
        rstd = graph.pointwise(
            "Rsqrt", graph.pointwise("Add", mean, self.attrs.get("epsilon", 1e-6))
        )
        scaled = graph.add("Mul", [rstd, x], [x.shape])
        return [graph.pointwise("Mul", scaled, gamma), rstd]
