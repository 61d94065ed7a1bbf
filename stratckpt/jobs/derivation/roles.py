"""What each mesh axis does in a strategy, and so what becomes of it under other degrees."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod

from stratckpt.core.layout import Layout
from stratckpt.core.mesh import Mesh
from stratckpt.errors import StratckptError
from stratckpt.jobs.derivation.setting import Split
from stratckpt.operators import Refused, possible_input_layouts
from stratckpt.strategy.files import PIPELINE_LINKS, TABLE_LOOKUPS, Cuts, Operator


class UnknownRoleError(StratckptError):
    """A cut that is neither data nor model parallelism, so that nothing says how it scales."""


@lru_cache(maxsize=4096)
def rescale_layout(layout: Layout, old: Split, new: Split) -> Layout:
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
        elif new.dp != old.dp:  # Experts keep their degree, and their replicas take up the rest.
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


def follows_dp(layout: Layout, old: Split) -> bool:
    """Whether data-parallel ranks hold different slices, as in a nested map."""
    return prod(layout.mesh_cuts) not in (1, old.mp)


def _model_axis(layout: Layout, cutting: Sequence[int], old: Split) -> int:
    """When dp equals mp, the one that cuts the weight; when both do, the faster."""
    mesh = layout.mesh
    for axis in (*cutting, *reversed(mesh.axes)):
        if mesh.size(axis) == old.mp:
            return axis
    raise _unknown(layout, old)


def _unknown(layout: Layout, old: Split) -> UnknownRoleError:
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


def rescale_operator(operator: Operator, layout: Layout | None, old: Split, new: Split) -> Cuts:
    """`layout` is that of the operator's parameter."""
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


def infer_again(operator: Operator, weight: int, by_roles: Layout) -> Layout:
    """The layout that the compiler gives the weight of a rescaled operator.

    A strategy omits attributes such as transposes, so `by_roles` picks among their outcomes. It
    stands where the core does not know the operator, or the outcomes leave the matter open.
    """
    return _infer_again(operator.primitive, operator.cuts, weight, by_roles)


@lru_cache(maxsize=4096)
def _infer_again(primitive: str, cuts: Cuts, weight: int, by_roles: Layout) -> Layout:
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
