"""The input of inference: one call of an operator, with its shapes and strategy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stratckpt.core.box import Shape
from stratckpt.core.cuts import OperatorCuts
from stratckpt.operators.cluster import Cluster


@dataclass(frozen=True)
class Call:
    op: str
    shapes: tuple[Shape, ...]
    strategy: OperatorCuts
    cluster: Cluster
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Attributes and constant arguments by name, typed as in infer-op.schema.json."""
    out_strategy: OperatorCuts | None = None
    alltoall: bool = False
    """Whether redistribution may use AlltoAll."""
    legacy: bool = False
    """Whether convolutions follow MindSpore 1.5."""


def as_strategy(lists: Sequence[Sequence[int]]) -> OperatorCuts:
    return tuple(map(tuple, lists))


def spelled(strategy: Sequence[Sequence[int]]) -> str:
    """
    >>> spelled([(2, 1), (4,)])
    '[[2, 1], [4]]'
    """
    return str([list(cuts) for cuts in strategy])
