"""Rescaling the mesh axes of a layout whose role no family table gives.

Take a job with dp 2 and mp 4. A weight has mesh [2, 4] and map [0, -1], so the axis of size 4 cuts
its rows. That axis is the model's, and the other is the data's. For dp 8 and mp 2, each axis takes
its new degree, and the map stays:

>>> old, new = Parallelism(dp=2, mp=4), Parallelism(dp=8, mp=2)
>>> layout = rescale_layout(Layout.of([2, 4], [0, -1]), old, new)
>>> layout.mesh.sizes, layout.spelled_map
((8, 2), [0, -1])

Operators are rescaled likewise. Each `old` and `new` here is a `Parallelism.mesh`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod

from stratckpt.core.cuts import OperatorCuts
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import Mesh
from stratckpt.errors import StratckptError
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.strategy.files import PIPELINE_LINKS, TABLE_LOOKUPS, Operator


class UnknownRoleError(StratckptError):
    """A cut that is neither data nor model parallelism, so that nothing says how it scales."""


def rescale(
    layout: Layout, operators: Sequence[Operator], old: Parallelism, new: Parallelism
) -> tuple[Layout, list[OperatorCuts]]:
    """A parameter's layout, and the cuts of the operators that take it."""
    rescaled = rescale_layout(layout, old, new)
    cuts = [rescale_operator(operator, layout, old, new) for operator in operators]
    for operator, own in zip(operators, cuts, strict=True):
        weight = weight_input(operator, layout)
        if old != new and operator.cuts and operator.cuts[weight] == layout.mesh_cuts:
            return _infer_again(operator.primitive, own, weight, rescaled), cuts
    return rescaled, cuts


def rescale_experts(layout: Layout, old: Parallelism, new: Parallelism) -> Layout:
    """ep cuts dim 0 of stacked experts, and mp any other dim that is cut."""
    layout = layout.without_optimizer_shards().squeezed()
    first, *others = layout.tensor_map
    within = [axis for axes in others for axis in axes]
    if old == new:
        return layout
    if len(first) > 1 or len(within) > 1 or layout.mesh_cuts[0] != old.ep or (within and not first):
        raise _unknown(layout, old)
    if not within and len(layout.mesh.sizes) <= 2 and first in ((), (0,)):
        mesh = Mesh((new.devices // new.ep, new.ep))
        return Layout(mesh, ((0,), *others)).squeezed()
    sizes = dict.fromkeys(layout.mesh.axes, 1) | dict.fromkeys(first, new.ep)
    sizes |= dict.fromkeys(within, new.mp)
    if not first or new.devices % prod(sizes.values()):
        raise _unknown(layout, old)
    spare = layout.replica_axes[0] if layout.replica_axes else len(sizes)
    sizes[spare] = new.devices // prod(sizes.values())
    mesh = Mesh(tuple(sizes[axis] for axis in sorted(sizes, reverse=True)))
    return replace(layout, mesh=mesh).squeezed()


@lru_cache(maxsize=4096)
def rescale_layout(layout: Layout, old: Parallelism, new: Parallelism) -> Layout:
    """The layout in which every axis has the same role. It has no optimizer shards."""
    layout = layout.without_optimizer_shards().squeezed()
    mesh = layout.mesh
    cutting = sorted(axis for axes in layout.tensor_map for axis in axes)
    if old == new:
        return layout
    if not cutting:
        return replace(layout, mesh=Mesh((new.dp, new.mp))).squeezed()
    sizes = {axis: mesh.size(axis) for axis in mesh.axes}
    if old.dp == 1 and len(sizes) == 1:  # Data parallelism will come in on the left.
        sizes = {1: new.dp, 0: new.mp}
    elif len(sizes) == 1:
        sizes = {0: new.devices}
    else:
        model = _model_axis(layout, cutting, old)
        others = [axis for axis in mesh.axes if axis != model]
        spare = [axis for axis in others if axis not in cutting]
        sizes[model] = new.mp
        if len(others) == 1 and old.dp > 1:
            sizes[others[0]] = new.dp
        elif new.dp != old.dp:  # The first axis of replicas takes up the change.
            if model == 0 and spare == others:
                sizes |= dict.fromkeys(spare[1:] if new.dp % (old.dp // sizes[spare[0]]) else (), 1)
            fixed = prod(sizes[axis] for axis in others if axis not in spare[:1])
            if not spare or new.dp % fixed:
                raise _unknown(layout, old)
            sizes[spare[0]] = new.dp // fixed
    if layout.row_blocks and prod(sizes[a] for a in layout.tensor_map[0]) != len(layout.row_blocks):
        raise UnknownRoleError(
            f"its manual split {list(layout.row_blocks)} is the model's own choice for this degree"
        )
    rescaled = Mesh(tuple(sizes[axis] for axis in sorted(sizes, reverse=True)))
    return replace(layout, mesh=rescaled).squeezed()


def follows_dp(layout: Layout, old: Parallelism) -> bool:
    """Whether data-parallel ranks hold different slices, as in a nested map."""
    return prod(layout.mesh_cuts) not in (1, old.mp)


def _model_axis(layout: Layout, cutting: Sequence[int], old: Parallelism) -> int:
    """mp's mesh axis. When dp equals mp, it is the one that cuts; if both cut, the faster."""
    mesh = layout.mesh
    for axis in (*cutting, *reversed(mesh.axes)):
        if mesh.size(axis) == old.mp:
            return axis
    raise _unknown(layout, old)


def _unknown(layout: Layout, old: Parallelism) -> UnknownRoleError:
    return UnknownRoleError(
        f"mesh {list(layout.mesh.sizes)} with map {layout.spelled_map} is not a matter of "
        f"dp {old.dp} and mp {old.mp} alone"
    )


def weight_input(operator: Operator, layout: Layout | None) -> int:
    """Which input is the parameter that the operator is named for."""
    if operator.primitive in TABLE_LOOKUPS or len(operator.cuts) < 2:
        return 0
    fits = [layout is not None and cuts == layout.mesh_cuts for cuts in operator.cuts]
    return 0 if fits[0] and not fits[1] else 1


def rescale_operator(
    operator: Operator, layout: Layout | None, old: Parallelism, new: Parallelism
) -> OperatorCuts:
    """An operator's cuts under `new`. `layout` is that of the operator's parameter."""
    if old == new:
        return operator.cuts
    weight = weight_input(operator, layout)
    is_link = operator.primitive in PIPELINE_LINKS
    activation = 1 - weight if len(operator.cuts) > 1 else None

    def rescaled(parts: int, is_batch: bool) -> int:
        if is_batch and parts == old.dp:
            return new.dp
        for before, after in (
            (1, 1),
            (old.mp, new.mp),
            (old.dp, new.dp),
            (old.devices, new.devices),
        ):
            if parts == before:
                return after
        return parts

    return tuple(
        tuple(
            rescaled(parts, dim == 0 and (parts > 1 if is_link else number == activation))
            for dim, parts in enumerate(cuts)
        )
        for number, cuts in enumerate(operator.cuts)
    )


@lru_cache(maxsize=4096)
def _infer_again(primitive: str, cuts: OperatorCuts, weight: int, by_roles: Layout) -> Layout:
    """The layout that the compiler gives the weight of a rescaled operator.

    A strategy omits attributes such as transposes, so `by_roles` picks among their outcomes. It
    stands where the core does not know the operator, or the outcomes leave the matter open.
    """
    from stratckpt.operators import Refused, possible_input_layouts  # Slow to load.

    try:
        outcomes = possible_input_layouts(primitive, cuts, by_roles.mesh.devices) if cuts else None
    except Refused as refusal:
        raise UnknownRoleError(
            f"the compiler would refuse {primitive} {cuts}: {refusal.message}"
        ) from None
    fitting = [o[weight].squeezed() for o in outcomes or () if o[weight].cuts == by_roles.cuts]
    if by_roles.row_blocks or not fitting or any(map(by_roles.places_like, fitting)):
        return by_roles
    return fitting[0] if all(map(fitting[0].places_like, fitting)) else by_roles
