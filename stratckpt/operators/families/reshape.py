"""Reshape, which the compiler replaces by the redistribution between its neighbours' layouts.

Here the strategy gives the producer's cuts, and the output strategy the consumer's.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from stratckpt.core.box import Shape
from stratckpt.core.layout import UNCUT
from stratckpt.operators.call import Call, spelled
from stratckpt.operators.errors import CaseError, Refused
from stratckpt.operators.families.pointwise import Unary
from stratckpt.operators.family import Arrangement, OperatorFamily, axes_in_order
from stratckpt.operators.graph import GraphBuilder, Value
from stratckpt.operators.redistribution.nodes import add_moves
from stratckpt.operators.redistribution.plan import Redistribution, redistribute
from stratckpt.operators.sharding import OperatorSharding


class Reshape(OperatorFamily):
    ops = ("Reshape",)
    constants = ("shape",)
    takes_out_strategy = True

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        if (shape := self.attrs.get("shape")) is None:
            raise CaseError(
                "Reshape needs its new shape",
                hint='give it as "extra": [[16, 4]], or --attr shape=16,4',
            )
        elements = prod(self.shapes[0])
        inferred = elements // max(1, abs(prod(shape)))
        self.result = tuple(inferred if length == -1 else length for length in shape)
        if shape.count(-1) > 1 or prod(self.result) != elements:
            raise CaseError(f"shape {list(self.shapes[0])} does not reshape to {list(shape)}")

    def output_shapes(self) -> Sequence[Shape]:
        return [self.result]

    def arrangement(self) -> Arrangement:
        [cuts] = self.strategy
        # With no operator before it to say otherwise, the compiler repeats along the slowest axis.
        return Arrangement(
            cuts, [axes_in_order(len(cuts))], [[UNCUT] * len(self.result)], repeats_first=True
        )

    def shard(self) -> OperatorSharding:
        sharding = super().shard()
        if (wanted := self.call.out_strategy) is not None:
            if [len(cuts) for cuts in wanted] != [len(self.result)]:
                raise Refused(
                    "out-strategy",
                    f"the output strategy is {spelled(wanted)}; "
                    f"expected one list of {len(self.result)} cuts",
                )
            consumer = Unary(Call("ReLU", (self.result,), wanted, self.call.cluster))
            sharding = replace(sharding, outputs=consumer.shard().outputs)
        note = (
            "Reshape takes its layouts from its neighbours: here the strategy stands for the "
            "producer's, and the output strategy, or else a whole tensor, for the consumer's. "
            f"It becomes: {', '.join(self._plan(sharding).primitives) or 'nothing'}."
        )
        return replace(sharding, notes=(note,))

    def build(
        self, graph: GraphBuilder, sharding: OperatorSharding, inputs: Sequence[Value]
    ) -> Sequence[Value]:
        plan = self._plan(sharding)
        places = axes_in_order(len(plan.primitives))  # The compiler inserts them last to first.
        return [add_moves(graph, plan, inputs[0], map(graph.naming.redistribution, places))]

    def _plan(self, sharding: OperatorSharding) -> Redistribution:
        return redistribute(sharding.inputs[0], sharding.outputs[0], alltoall=self.call.alltoall)
