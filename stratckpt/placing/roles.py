"""The layout that each trainer gives a weight whose role is known."""

from functools import lru_cache

from stratckpt.core.box import Shape
from stratckpt.core.layout import UNCUT, Layout
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.models import Weight
from stratckpt.models.adapters import Factor
from stratckpt.origin.evidence import STACKED_EXPERTS
from stratckpt.strategy.spec import LayoutSpec


def graph_layout(
    weight: Weight, ndim: int, shape: Shape | None, new: Parallelism, *, is_whole: bool
) -> Layout:
    """A weight's layout before the optimizer's cut. `is_whole` if the job's options spare it."""
    dim = weight.mp_dim
    mesh: tuple[int, ...] = (new.dp, new.cp, new.mp)
    if weight.is_routed or weight.on_expert_mesh:
        mesh, dim = (new.stage_devices // new.ep, new.ep), 0 if weight.is_routed else None
    elif is_whole:
        dim = None
    elif weight.cut_by_cp_too:
        mesh = (new.dp, new.cp * new.mp)
    if weight.is_vocabulary and shape and shape[0] % mesh[-1]:
        dim = None
    return _cut_by_last_axis(mesh, dim, ndim)


@lru_cache(maxsize=4096)
def _cut_by_last_axis(mesh: tuple[int, ...], dim: int | None, ndim: int) -> Layout:
    return Layout.of(mesh, [0 if d == dim else UNCUT for d in range(ndim)]).squeezed()


def pynative_spec(weight: Weight, shape: Shape, new: Parallelism) -> LayoutSpec | None:
    """A weight's layout after both cuts. None for a buffer that the trainer does not distribute."""
    if weight.fsdp_ignores and new.mp == 1:
        return None
    axes = {"dp_replicate": new.fsdp_groups, "fsdp": new.fsdp, "tp": new.mp}
    first, dim, second = "tp", weight.mp_dim, "fsdp"
    second_dims = [] if weight.fsdp_dim is None or weight.fsdp_ignores else [weight.fsdp_dim]
    if weight.is_routed and new.ep > 1:
        # If FSDP cannot deal out whole experts, it cuts within each, but never an adapter's rank.
        factor = Factor.named(weight.name) if weight.is_adapter else None
        second_dims = [0, 2 if factor and factor.side == "b" else 1]
        axes = {"dp_replicate": new.fsdp_groups, "efsdp": new.fsdp * new.mp // new.ep, "ep": new.ep}
        first, dim, second = "ep", 0, "efsdp"
    elif not weight.is_routed and (shards := new.dense_shards) and shards != new.fsdp:
        second = f"fsdp_shard_{shards}"
        axes = {f"fsdp_rep_{shards}": new.replicas // shards, second: shards, "tp": new.mp}
    axes = {name: n for name, n in axes.items() if n > 1 or name not in ("dp_replicate", "tp")}
    number = {name: place for place, name in enumerate(reversed(axes))}

    cuts: list[list[int]] = [[] for _ in shape]
    lengths = list(shape)
    if dim is not None and first in axes:
        cuts[dim].append(number[first])
        lengths[dim] //= axes[first]
    fitting = [d for d in second_dims if d < len(shape) and lengths[d] % axes[second] == 0]
    if fitting:
        cuts[fitting[0]].append(number[second])
    tensor_map = tuple(tuple(cut) or (UNCUT,) for cut in cuts)
    return LayoutSpec(tuple(axes.values()), tensor_map, tensor_shape=shape, axis_names=tuple(axes))


def role_shown(name: str, spec: LayoutSpec) -> Weight:
    """The role that the named axes of a pynative layout show, for a weight of no known family."""
    cutting = [[spec.axis_names[-1 - a] for a in axes if a != UNCUT] for axes in spec.tensor_map]
    mp_dim = next((dim for dim, axes in enumerate(cutting) if "tp" in axes), None)
    is_routed = "ep" in spec.axis_names or (spec.ndim == 3 and bool(STACKED_EXPERTS.search(name)))
    return Weight(name, {}, mp_dim=mp_dim, is_routed=is_routed)
