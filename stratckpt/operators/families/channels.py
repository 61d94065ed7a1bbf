"""Operators that take one value per channel, dim 1 of their first input."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from stratckpt.core.box import Shape
from stratckpt.operators.call import Call
from stratckpt.operators.errors import CaseError, Refused
from stratckpt.operators.family import Arrangement, Names, OperatorFamily, axes_in_order
from stratckpt.operators.sharding import OperatorSharding


class BiasAdd(OperatorFamily):
    ops: ClassVar[Names] = ("BiasAdd",)
    inputs: ClassVar[Names] = ("x", "bias")
    attributes: ClassVar[Names] = ("data_format",)

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        x = self.shapes[0]
        self.require_ndim(0, len(x) >= 2, "at least 2")
        if self.attrs.get("data_format", "NCHW") == "NHWC":
            raise Refused("data-format", f"{call.op} shards only with its channels in dim 1")
        for index, vector in enumerate(self.shapes[1:], 1):
            self.require_ndim(index, len(vector) == 1, "1")
            if vector != x[1:2]:
                raise CaseError(f"x has {x[1]} channels, but {self.inputs[index]} has {vector[0]}")

    def output_shapes(self) -> Sequence[Shape]:
        return self.shapes[: len(self.outputs)]

    def arrangement(self) -> Arrangement:
        cuts, *vectors = self.strategy
        for name, [parts] in zip(self.inputs[1:], vectors, strict=True):
            if parts != cuts[1]:
                raise Refused(
                    "channel-cuts",
                    f"x cuts its channels into {cuts[1]} parts, but {name} into {parts}",
                )
        maps = [axes_in_order(len(cuts))] + [[len(cuts) - 2]] * len(vectors)
        return Arrangement(cuts, maps, maps[: len(self.outputs)])


class BatchNorm(BiasAdd):
    ops = ("BatchNorm", "FusedBatchNorm", "FusedBatchNormEx")
    inputs = ("x", "scale", "bias", "mean", "variance")
    outputs = ("y", "batch_mean", "batch_variance", "reserve_1", "reserve_2")
    attributes = ("data_format", "is_training", "epsilon", "momentum")

    def shard(self) -> OperatorSharding:
        self.require_ndim(0, len(self.shapes[0]) in (2, 4), "2 or 4")
        sharding = super().shard()
        if not self.attrs.get("is_training"):
            return sharding
        batch, _, *spatial = sharding.inputs[0].layout.tensor_map
        group = self.call.cluster.group(sharding.mesh, sum(spatial, batch))
        note = "On GPU nothing is sent within the statistics group: each rank uses its own slice's."
        notes = (note,) if len(group) > 1 else ()
        return replace(sharding, details={"statistics_group": group}, notes=notes)
