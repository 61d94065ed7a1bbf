"""Reductions: a cut dim leaves partial results, which an AllReduce combines."""

from collections.abc import Sequence

from stratckpt.core.box import Shape
from stratckpt.core.layout import UNCUT
from stratckpt.operators.call import Call
from stratckpt.operators.family import Arrangement, OperatorFamily, add_forward, axes_in_order
from stratckpt.operators.graph import GraphBuilder, Value
from stratckpt.operators.sharding import Collective, OperatorSharding

_COMBINED_BY = {
    "ReduceSum": "sum",
    "ReduceMean": "sum",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceProd": "prod",
}


class Reduce(OperatorFamily):
    ops = tuple(_COMBINED_BY)
    constants = ("axis",)
    attributes = ("keep_dims", "cross_batch")

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        ndim = len(self.shapes[0])
        self.reduced = self.dims(self.attrs.get("axis", ()), ndim) or list(range(ndim))

    def output_shapes(self) -> Sequence[Shape]:
        return [self._after(self.shapes[0], kept_as=1)]

    def arrangement(self) -> Arrangement:
        [cuts] = self.strategy
        axes = axes_in_order(len(cuts))
        combine = Collective(
            "AllReduce", tuple(axes[dim] for dim in self.reduced), _COMBINED_BY[self.call.op]
        )
        data_parallel = cuts[:1] == (self.devices,)
        local = self.attrs.get("cross_batch") and (self.call.op != "ReduceMean" or data_parallel)
        return Arrangement(
            cuts, [axes], [self._after(axes, kept_as=UNCUT)], [] if local else [combine]
        )

    def build(
        self, graph: GraphBuilder, sharding: OperatorSharding, inputs: Sequence[Value]
    ) -> Sequence[Value]:
        if self.call.op != "ReduceMean" or not sharding.forward:
            return super().build(graph, sharding, inputs)
        naming = graph.naming
        mean = graph.add(
            self.call.op, inputs, sharding.output_slices, naming.instance, **self.attrs
        )
        # MindSpore inserts these last to first, and numbers them in that order.
        total = add_forward(graph, sharding, mean, naming.forward(1))
        ranks = len(sharding.group(sharding.forward[0]))
        return [graph.pointwise("RealDiv", total, ranks, name=naming.forward(0))]

    def _after(self, per_dim: Sequence[int], kept_as: int) -> tuple[int, ...]:
        keep = self.attrs.get("keep_dims", False)
        return tuple(
            kept_as if dim in self.reduced else entry
            for dim, entry in enumerate(per_dim)
            if keep or dim not in self.reduced
        )
