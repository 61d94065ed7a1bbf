"""Reading the JSON case of `infer redistribute`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stratckpt.core.layout import Layout
from stratckpt.operators.cases.shapes import read_shape
from stratckpt.operators.cluster import Cluster
from stratckpt.operators.errors import CaseError
from stratckpt.operators.names import Naming
from stratckpt.operators.redistribution.plan import Redistribution, redistribute
from stratckpt.operators.sharding import Operand
from stratckpt.storage.documents import check_schema


@dataclass(frozen=True)
class RedistributionCase:
    plan: Redistribution
    cluster: Cluster
    naming: Naming
    element_size: int


def read_redistribution_case(
    document: Any, where: object, *, hashed: bool = True
) -> RedistributionCase:
    check_schema(document, "infer-redistribute", where)
    source = _tensor("the source", document["from"])
    target = _tensor("the target", {"shape": source.shape, **document["to"]})
    return RedistributionCase(
        redistribute(source, target, alltoall=document.get("enable_alltoall", False)),
        Cluster(source.layout.mesh.devices, document.get("rank", 0)),
        Naming("", document.get("full_name", "Default/op-op0"), hashed),
        document.get("element_size", 4),
    )


def _tensor(name: str, side: Mapping[str, Any]) -> Operand:
    shape, tensor_map = read_shape(side["shape"]), side["tensor_map"]
    if len(shape) != len(tensor_map):
        raise CaseError(f"{name} has shape {list(shape)}, but tensor map {tensor_map}")
    return Operand(name, shape, Layout.of(side["dev_matrix"], tensor_map))
