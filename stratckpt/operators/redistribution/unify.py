"""Splitting mesh axes and tensor dims until two layouts share one mesh and one shape.

A list of sizes is described by its *marks*, the running products from the left: [2, 4] has the
marks 1, 2 and 8, and [4, 2] has 1, 4 and 8. Splitting a size adds a mark, so the list that refines
both has the union of their marks: 1, 2, 4 and 8, which is [2, 2, 2].
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import NamedTuple

from stratckpt.core.box import Shape
from stratckpt.core.layout import UNCUT, Layout
from stratckpt.operators.sharding import Operand


@dataclass(frozen=True)
class Refinement:
    shape: Shape
    source: Layout
    target: Layout


class _Cut(NamedTuple):
    """A cut dim, by the marks at which its axis and the dim itself begin."""

    axis_mark: int
    dim_mark: int
    parts: int


def unify(source: Operand, target: Operand) -> Refinement | None:
    """Two layouts on one mesh and one shape.

    None if impossible, as for meshes [3, 8] and [8, 3].
    """
    mesh_marks = _marks(source.layout.mesh.sizes) | _marks(target.layout.mesh.sizes)
    shape_marks = _marks(source.shape) | _marks(target.shape)
    known = 0
    while known < len(mesh_marks) + len(shape_marks):
        if not (_is_chain(mesh_marks) and _is_chain(shape_marks)):
            return None
        known = len(mesh_marks) + len(shape_marks)
        # A mark inside an axis divides the dim that it cuts, and the other way round.
        for cut in _cuts(source) + _cuts(target):
            shape_marks |= {cut.dim_mark * f for f in _inside(mesh_marks, cut.axis_mark, cut.parts)}
            mesh_marks |= {cut.axis_mark * f for f in _inside(shape_marks, cut.dim_mark, cut.parts)}

    axis_starts, dim_starts = sorted(mesh_marks), sorted(shape_marks)
    matrix, shape = _quotients(axis_starts), _quotients(dim_starts)
    layouts = []
    for tensor in (source, target):
        tensor_map = [UNCUT] * len(shape)
        for cut in _cuts(tensor):
            for factor in _inside(mesh_marks, cut.axis_mark, cut.parts):
                place = axis_starts.index(cut.axis_mark * factor)
                dim = dim_starts.index(cut.dim_mark * factor)
                if shape[dim] % matrix[place]:
                    return None
                tensor_map[dim] = len(matrix) - 1 - place
        layouts.append(Layout.of(matrix or (1,), tensor_map))
    return Refinement(shape, *layouts)


def _cuts(tensor: Operand) -> list[_Cut]:
    mesh = tensor.layout.mesh
    return [
        _Cut(prod(mesh.sizes[: -1 - axis]), prod(tensor.shape[:dim]), mesh.size(axis))
        for dim, axes in enumerate(tensor.layout.tensor_map)
        for axis in axes
        if mesh.size(axis) > 1
    ]


def _marks(sizes: Iterable[int]) -> set[int]:
    return set(accumulate(sizes, mul, initial=1))


def _inside(marks: set[int], start: int, parts: int) -> list[int]:
    """The marks from `start` up to `parts` times it, as multiples of `start`."""
    return [mark // start for mark in marks if start <= mark < start * parts and mark % start == 0]


def _is_chain(marks: set[int]) -> bool:
    return all(b % a == 0 for a, b in pairwise(sorted(marks)))


def _quotients(marks: list[int]) -> Shape:
    return tuple(b // a for a, b in pairwise(marks))
