"""How two runs' values differ."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TensorDiff:
    """One way in which a tensor differs between two runs."""

    name: str
    kind: Literal["only_a", "only_b", "shape", "dtype", "string", "replicas", "values"]
    detail: str
    count: int | None = None
    """How many elements differ. This and the next two are for the kind "values"."""
    first_index: tuple[int, ...] | None = None
    max_difference: float | None = None
    relative_change: float | None = None
    """|B - A| / |A|, by the L2 norm of the whole tensor. Only when sorted by change."""


@dataclass(frozen=True)
class ValueDiff:
    """The result of comparing two runs' values."""

    differences: tuple[TensorDiff, ...]
    tensors: int
    """How many were compared."""
    bytes: int

    @property
    def equal(self) -> bool:
        return not self.differences
