"""The limit on a shape's number of elements, which a JSON schema cannot state."""

from collections.abc import Sequence
from math import prod

from stratckpt.core.box import Shape
from stratckpt.operators.errors import CaseError

MAX_ELEMENTS = 1 << 50


def read_shape(lengths: Sequence[int]) -> Shape:
    if prod(lengths) > MAX_ELEMENTS:
        raise CaseError(f"shape {list(lengths)} is past the limit of 2^50 elements")
    return tuple(lengths)
