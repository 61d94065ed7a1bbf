"""Broadcasting of shapes and cuts, by numpy's rules."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from stratckpt.core.box import Shape
from stratckpt.core.cuts import OperandCuts
from stratckpt.operators.errors import CaseError, Refused


def broadcast_shape(a: Shape, b: Shape) -> Shape:
    """
    >>> broadcast_shape((8, 1, 4), (2, 1))
    (8, 2, 4)
    """
    if any(x != y and min(x, y) > 1 for x, y in _aligned(a, b)):
        raise CaseError(f"dims {list(a)} and {list(b)} do not broadcast")
    return tuple(map(max, _aligned(a, b)))


def broadcast_cuts(shapes: Sequence[Shape], cuts: Sequence[OperandCuts]) -> OperandCuts:
    """The result's cuts. The inputs must cut a dim alike, unless one has length 1 there."""
    for dim, (lengths, (a, b)) in enumerate(zip(_aligned(*shapes), _aligned(*cuts), strict=True)):
        if a != b and 1 not in lengths:
            raise Refused(
                "broadcast-cuts",
                f"the inputs cut dim {dim} of the result into {a} and {b} parts; "
                "they must agree unless one has length 1 there",
            )
    return tuple(map(max, _aligned(*cuts)))


def stretched(shape: Shape, own: OperandCuts, other: OperandCuts) -> Shape:
    """`shape` with length 1 on each dim that only the other input cuts, so that it broadcasts.

    >>> stretched((8, 8), own=(1, 2), other=(4, 2))
    (1, 8)
    """
    pairs = list(_aligned(own, other))[max(0, len(other) - len(own)) :]
    return tuple(1 if a == 1 < b else length for length, (a, b) in zip(shape, pairs, strict=True))


def _aligned(a: Sequence[int], b: Sequence[int]) -> Iterator[tuple[int, int]]:
    return reversed(list(zip_longest(reversed(a), reversed(b), fillvalue=1)))
