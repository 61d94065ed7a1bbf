"""How two runs' values differ."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TensorDiff:
    name: str
    kind: Literal["only_a", "only_b", "shape", "dtype", "string", "replicas", "values"]
    detail: str
    count: int | None = None
    """How many elements differ. This and the next two are for the kind "values"."""
    first_index: tuple[int, ...] | None = None
    max_difference: float | None = None


@dataclass(frozen=True)
class ValueDiff:
    differences: tuple[TensorDiff, ...]
    tensors: int
    """How many were compared."""
    bytes: int

    @property
    def equal(self) -> bool:
        return not self.differences
