"""Table lookups. A rank that holds some of the rows looks up those, and gives zeros for others."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import ClassVar

from stratckpt.core.box import Shape
from stratckpt.core.layout import UNCUT
from stratckpt.operators.call import Call, spelled
from stratckpt.operators.errors import CaseError, Refused
from stratckpt.operators.family import (
    Arrangement,
    Names,
    OperatorFamily,
    add_forward,
    axes_in_order,
    partial_shape,
)
from stratckpt.operators.graph import GraphBuilder, Value
from stratckpt.operators.sharding import Collective, OperatorSharding

_MANUAL = ("manual_split", "manual_split_with_offset")


class Gather(OperatorFamily):
    ops: ClassVar[Names] = ("Gather", "GatherV2", "SparseGatherV2")
    inputs = ("table", "indices")
    constants = ("axis",)
    attributes: ClassVar[Names] = ("batch_dims", *_MANUAL)
    takes_out_strategy = True

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        table, indices = self.shapes
        self.require_ndim(0, bool(table), "at least 1")
        if not isinstance(axis := self.attrs.get("axis", 0), int):
            raise CaseError(f"axis is {axis}; expected one integer")
        self.axis = self.dim(axis, len(table))
        self.batch_dims = shared = self.attrs.get("batch_dims", 0)
        if shared > min(self.axis, len(indices)) or table[:shared] != indices[:shared]:
            raise CaseError(
                f"batch_dims is {shared}, but table and indices do not share that many dims "
                f"before axis {self.axis}"
            )
        pairs = self.attrs.get("manual_split_with_offset", ())
        self.rows = tuple(rows for rows, _ in pairs) or tuple(self.attrs.get("manual_split", ()))
        self.offsets = tuple(offset for _, offset in pairs) or (0, *accumulate(self.rows))[:-1]

    def output_shapes(self) -> Sequence[Shape]:
        table, indices = self.shapes
        return [table[: self.axis] + indices[self.batch_dims :] + table[self.axis + 1 :]]

    def row_blocks(self) -> tuple[int, ...]:
        return () if self._is_plain() else self.rows

    def arrangement(self) -> Arrangement:
        if self.rows and self.axis:
            raise Refused("manual-split", "a manual split needs axis 0")
        if self._is_plain():
            return self._with_out_strategy(self._plain())
        if self.rows:
            return self._with_out_strategy(self._manual())
        if prod(self.strategy[1]) > 1:
            return self._with_out_strategy(self._both_cut())
        return self._table_cut()

    def shard(self) -> OperatorSharding:
        sharding = super().shard()
        if not self.row_blocks():
            return sharding
        details = {"param_split_shape": self.rows, "indices_offset": self.offsets}
        return replace(sharding, details=details)

    @classmethod
    def variants(cls, call: Call) -> Iterator[Call]:
        table, indices = call.shapes
        yield call
        for axis in range(1, len(table)):
            # For an axis-1 lookup the device count must divide the rows, however they are cut.
            shapes = tuple(tuple(n * call.cluster.devices for n in x) for x in call.shapes)
            for shared in range(min(axis, len(indices)) + 1):
                yield replace(call, shapes=shapes, attrs={"axis": axis, "batch_dims": shared})
        if table and (blocks := call.strategy[0][0]) <= call.cluster.devices:
            yield replace(call, attrs={"manual_split": (table[0] // blocks,) * blocks})

    def build(
        self, graph: GraphBuilder, sharding: OperatorSharding, inputs: Sequence[Value]
    ) -> Sequence[Value]:
        table, indices = inputs
        shapes = [partial_shape(sharding)]
        attrs = {"axis": self.axis, "batch_dims": self.batch_dims}
        if self._is_plain():
            return [graph.add(self.call.op, inputs, shapes, graph.naming.instance, **attrs)]
        local = graph.pointwise("Sub", indices, self._first_index(sharding))
        if self.rows:
            return [graph.add(self.call.op, [table, local], shapes, **attrs)]
        last = table.shape[self.axis] - 1
        clamped = graph.pointwise("Minimum", graph.pointwise("ReLU", local), last)
        held = graph.pointwise("Equal", local, clamped)
        found = graph.add(self.call.op, [table, clamped], shapes, **attrs)
        graph.skip(2)
        mask = graph.pointwise("Cast", held)
        if len(table.shape) == 2:
            shape = (1, *mask.shape) if self.axis else (*mask.shape, 1)
            mask = graph.add("ExpandDims", [mask], [shape], axis=self.axis - 1)
        else:
            graph.skip(2)
        partial = graph.pointwise("Mul", found, mask)
        return [add_forward(graph, sharding, partial, graph.next_name(sharding.forward[0].op))]

    def _first_index(self, sharding: OperatorSharding) -> int:
        table = sharding.inputs[0]
        [mesh_axis] = table.layout.tensor_map[self.axis]
        block = self.call.cluster.coordinate(sharding.mesh, mesh_axis)
        return self.offsets[block] if self.rows else block * table.slice_shape()[self.axis]

    def _is_plain(self) -> bool:
        return bool(self.batch_dims) or self.strategy[0][self.axis] == 1

    def _plain(self) -> Arrangement:
        (table, indices), shared = self.strategy, self.batch_dims
        if table[self.axis] > 1 or table[:shared] != indices[:shared]:
            raise Refused(
                "gather-batch-dims",
                f"with batch_dims {shared}, the table's axis {self.axis} must be whole, and "
                "its batch dims cut as those of the indices",
            )
        matrix = indices + table[shared:]
        axes = axes_in_order(len(matrix))
        of_table, of_indices = axes[:shared] + axes[len(indices) :], axes[: len(indices)]
        output = of_table[: self.axis] + of_indices[shared:] + of_table[self.axis + 1 :]
        return Arrangement(matrix, [of_table, of_indices], [output], repeats_first=False)

    def _manual(self) -> Arrangement:
        table, indices = self.strategy
        blocks = len(self.rows)
        self.require_ndim(1, bool(indices), "at least 1")
        lookups = self.shapes[1][-1] // indices[-1]
        requirements = {
            f"rows that sum to the table's {self.shapes[0][0]}": sum(self.rows)
            == self.shapes[0][0],
            f"the table cut over all {self.devices} devices": prod(table) == self.devices,
            f"the table's rows cut into {blocks} parts, one per block": table[0] == blocks,
            f"only the last dim of the indices cut, into {blocks} parts": (
                prod(indices) == indices[-1] == blocks
            ),
            f"at least {lookups} rows in each block": min(self.rows) >= lookups,
            "offsets of at least 0": min(self.offsets) >= 0,
        }
        if unmet := [text for text, met in requirements.items() if not met]:
            raise Refused("manual-split", f"a manual split needs {unmet[0]}")
        axes, lead = axes_in_order(len(table)), [UNCUT] * (len(indices) - 1)
        return Arrangement(table, [axes, lead + axes[:1]], [lead + axes])

    def _both_cut(self) -> Arrangement:
        """The arrangement where both the looked-up axis and the indices are cut.

        Three forms work.
        """
        over_rows = [Collective("AllReduce", (0,), "sum")]
        if prod(map(prod, self.strategy)) == self.devices:
            match self.axis, self.strategy[0], self.strategy[1]:
                case 0, (rows, 1), (batch, 1):
                    maps = [[0, UNCUT], [1, UNCUT]]
                    return Arrangement((batch, rows), maps, [[1, UNCUT, UNCUT]], over_rows)
                case 0, (rows, 1), (batch, sequence) if batch > 1:
                    maps = [[0, UNCUT], [2, 1]]
                    return Arrangement((batch, sequence, rows), maps, [[2, 1, UNCUT]], over_rows)
                case 0, (rows, columns), (batch,):
                    over_rows = [Collective("AllReduce", (1,), "sum")]
                    return Arrangement((batch, rows, columns), [[1, 0], [2]], [[2, 0]], over_rows)
                case 1, (_, _), (_,):
                    raise Refused(
                        "miscompiled",
                        "MindSpore accepts cut indices with a cut axis 1, but then sums over "
                        "the wrong ranks",
                        hint="leave the indices whole",
                    )
        raise Refused(
            "gather-mode",
            f"the table's axis {self.axis} and the indices are both cut, which needs axis 0, all "
            f"{self.devices} devices, and a strategy [[a, 1], [b, c]] or [[a, e], [b]] with b > 1",
        )

    def _table_cut(self) -> Arrangement:
        table, indices = self.strategy
        self.require_ndim(0, len(table) <= 2, "at most 2 when its looked-up axis is cut")
        self.require_ndim(1, bool(indices), "at least 1 when the looked-up axis is cut")
        if prod(table) < self.devices and (self.axis or prod(table) > table[0]):
            raise Refused(
                "gather-repeats",
                f"the table is cut over {prod(table)} of {self.devices} devices; with its "
                "looked-up axis cut, only a table cut by rows alone may use fewer than all",
            )
        axes, whole = axes_in_order(len(table)), [UNCUT] * len(indices)
        if self.axis:
            if self.call.out_strategy is not None:
                raise Refused("out-strategy", "a lookup on a cut axis 1 takes no output strategy")
            scatter = Collective("ReduceScatter", (0,), "sum")
            return Arrangement(table, [axes, whole], [[0, *whole]], [scatter], (1, prod(table)))
        combine = Collective("AllReduce", (axes[0],), "sum")
        arrangement = Arrangement(
            table, [axes, whole], [whole + axes[1:]], [combine], repeats_first=True
        )
        if self.call.out_strategy is None and self.shapes[1][0] % table[0] == 0:
            return _scattered(arrangement)
        return self._with_out_strategy(arrangement)

    def _with_out_strategy(self, arrangement: Arrangement) -> Arrangement:
        """The arrangement that the output strategy chooses: AllReduce or ReduceScatter."""
        if self.call.out_strategy is None:
            return arrangement
        choices = [arrangement, _scattered(arrangement)] if arrangement.forward else [arrangement]
        by_strategy = {choice.out_strategy: choice for choice in choices}
        if self.call.out_strategy not in by_strategy:
            raise Refused(
                "out-strategy",
                f"the output strategy is {spelled(self.call.out_strategy)}; "
                f"expected {' or '.join(map(spelled, by_strategy))}",
            )
        return by_strategy[self.call.out_strategy]


class EmbeddingLookup(Gather):
    """A Gather on axis 0 that gives zeros for rows out of range by itself."""

    ops = ("EmbeddingLookup",)
    constants = ("offset",)
    attributes = ("primitive_target", *_MANUAL)

    def arrangement(self) -> Arrangement:
        if self.attrs.get("primitive_target") != "CPU" or self.attrs.get("offset", 0):
            raise Refused(
                "embedding-target",
                'EmbeddingLookup shards only with primitive_target "CPU" and offset 0',
            )
        return super().arrangement()

    @classmethod
    def variants(cls, call: Call) -> Iterator[Call]:
        for variant in super().variants(call):
            if "axis" not in variant.attrs:
                yield replace(variant, attrs={**variant.attrs, "primitive_target": "CPU"})

    def build(
        self, graph: GraphBuilder, sharding: OperatorSharding, inputs: Sequence[Value]
    ) -> Sequence[Value]:
        naming, plain = graph.naming, self._is_plain()
        name = naming.instance if plain else naming.redistribution(0)
        offset = 0 if plain else self._first_index(sharding)
        found = graph.add(self.call.op, inputs, [partial_shape(sharding)], name, offset=offset)
        return [add_forward(graph, sharding, found, naming.forward(0))]


def _scattered(arrangement: Arrangement) -> Arrangement:
    """`arrangement` with a ReduceScatter, which cuts the result's dim 0 further."""
    [step], [[first, *rest]] = arrangement.forward, arrangement.outputs
    assert isinstance(first, int)
    return replace(
        arrangement,
        outputs=[[(first, *step.axes), *rest]],
        forward=[replace(step, op="ReduceScatter")],
    )
