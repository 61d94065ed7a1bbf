"""From metadata.json's layouts to the strategy of the job that saved them.

The pynative trainer names its mesh axes, and its layouts are taken as they are. The graph trainer
calls them a, b and c, and appends the optimizer's cut to dim 0 as more axes. That cut is split off
again here, as in a strategy file.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from stratckpt.checkpoint.model import Tensor
from stratckpt.core.layout import UNCUT, Layout
from stratckpt.core.mesh import Mesh
from stratckpt.core.names import parameter_of
from stratckpt.forms.checkpoint2.metadata import ListedLayout
from stratckpt.models.model import Model
from stratckpt.storage.location import Location
from stratckpt.strategy.model import Stage, Strategy
from stratckpt.strategy.spec import LayoutSpec

MODEL_ALIAS, OPTIMIZER_ALIAS = "axis_", "optimizer_"
"""How stratckpt names a graph job's axes, so that it can tell the optimizer's on the way back."""
_OWN_ALIAS = re.compile(f"({MODEL_ALIAS}|{OPTIMIZER_ALIAS})[0-9]+")
_REPLICA_ALIAS = "dp_replicate"
_PYNATIVE_ALIAS = re.compile(rf"{_REPLICA_ALIAS}|e?fsdp|fsdp_(rep|shard)_[0-9]+|tp|ep")


class _Axis(NamedTuple):
    """What identifies an axis across the meshes of one job."""

    number: int
    stride: int
    size: int


class Layouts:
    def __init__(self, listed: Mapping[str, ListedLayout], tensors: Mapping[str, Tensor]) -> None:
        self._listed = listed
        self._tensors = tensors
        self._distinct = Counter(listed.values())
        self._width = max((len(one.ranks) for one in self._distinct), default=0)
        aliases = {alias for one in self._distinct for alias in one.aliases}
        self._is_pynative = any(map(_PYNATIVE_ALIAS.fullmatch, aliases))

    def strategy(self, path: Location) -> Strategy | None:
        """The job's strategy. None unless each layout is on a pipeline stage's ranks."""
        if not self._width or not all(map(self._fits_a_stage, self._distinct)):
            return None
        stages: dict[int, Stage] = {}
        stages_of: dict[object, set[int]] = {}
        specs: dict[object, LayoutSpec] = {}
        for name, listed in self._listed.items():
            tensor = self._tensors[name]
            [placement] = tensor.placements
            if placement not in stages_of:
                stages_of[placement] = {r // self._width for r in placement.ranks}
            kept = None if self._is_pynative else self._model_axis_count(name, listed)
            if (key := (listed, kept, tensor.shape)) not in specs:
                spec = self._named(listed) if kept is None else self._split(listed, kept)
                specs[key] = replace(spec, tensor_shape=tensor.shape)
            for number in stages_of[placement]:
                stages.setdefault(number, Stage(number, path=path)).parameters[name] = specs[key]
        return Strategy(path, dict(sorted(stages.items())))

    @property
    def row_cuts_are_ambiguous(self) -> bool:
        """Whether nothing shows which axes are the model's."""
        cut = (one for one in self._distinct if one.layout.shards > 1)
        return not (self._is_pynative or all(map(_is_own, cut)) or self._model_axes)

    def _fits_a_stage(self, listed: ListedLayout) -> bool:
        count = len(listed.ranks)
        is_wide_enough = count == self._width or (self._is_pynative and self._width % count == 0)
        return is_wide_enough and is_block(listed.ranks)

    def _named(self, listed: ListedLayout) -> LayoutSpec:
        """A pynative layout. One on part of a stage gets the usual mesh that ends in its axes."""
        sizes, aliases = listed.layout.mesh.sizes, listed.aliases
        if len(listed.ranks) < self._width:
            wider = (
                (other.layout.mesh.sizes, other.aliases)
                for other, _ in self._distinct.most_common()
                if len(other.ranks) == self._width
                and other.aliases[-len(sizes) :] == aliases
                and other.layout.mesh.sizes[-len(sizes) :] == sizes
            )
            repeated = (self._width // len(listed.ranks), *sizes), (_REPLICA_ALIAS, *aliases)
            sizes, aliases = next(wider, repeated)
        tensor_map = tuple(axes or (UNCUT,) for axes in listed.layout.tensor_map)
        is_named = len(set(aliases)) == len(sizes)
        return LayoutSpec(sizes, tensor_map, axis_names=aliases if is_named else ())

    def _split(self, listed: ListedLayout, kept: int) -> LayoutSpec:
        layout = listed.layout.with_optimizer_shards_split_off(kept)
        if _is_own(listed):
            return LayoutSpec.of(layout)
        # For optimizer shards over only some replicas, MindSpore splits a mesh axis in two.
        meshes = {other.layout.mesh for other in self._distinct}
        added = listed.layout.tensor_map[0][kept:] if layout.optimizer_shards > 1 else ()
        if added and {added[0], added[0] + 1} <= set(layout.replica_axes):
            joined = _joined_with_next(layout, added[0])
            layout = joined if joined.mesh in meshes else layout
        return LayoutSpec.on_its_mesh(layout)

    def _model_axis_count(self, name: str, listed: ListedLayout) -> int:
        """How many of dim 0's axes are the model's. The others are the optimizer's."""
        layout = listed.layout
        first = layout.tensor_map[0] if layout.ndim else ()
        if _is_own(listed):
            return sum(not listed.aliases[-1 - axis].startswith(OPTIMIZER_ALIAS) for axis in first)
        if not first:
            return 0
        if least := _least_model_axes(layout):
            return least
        if (is_cut := self._model_cuts_rows(name)) is not None:
            return int(is_cut)
        if not self._model_axes:
            return len(first)
        return int(_axis(layout, first[0]) in self._model_axes)

    def _model_cuts_rows(self, name: str) -> bool | None:
        """Whether the model cuts a weight's rows. None unless its family does so in every job."""
        model = self._model
        weight = model.weight(parameter_of(name, self._listed) or name) if model else None
        if not model or not weight:
            return None
        if weight.mp_dim != 0 and not weight.is_routed:
            return False
        # A legacy model's meshes drop an mp of 1, so the axis that is left may be the optimizer's.
        return None if weight.is_vocabulary or model.family.is_legacy else True

    @cached_property
    def _model(self) -> Model | None:
        return Model.from_names(self._listed)

    @cached_property
    def _model_axes(self) -> set[_Axis]:
        """The axes that, in some layout, cannot be the optimizer's."""
        return {
            _axis(layout, axis)
            for layout in {listed.layout for listed in self._distinct}
            for dim, axes in enumerate(layout.tensor_map)
            for axis in (axes if dim else axes[: _least_model_axes(layout)])
        }


def is_block(ranks: tuple[int, ...]) -> bool:
    """Whether n ranks are consecutive, and start at a multiple of n."""
    start = ranks[0]
    return start % len(ranks) == 0 and ranks == tuple(range(start, start + len(ranks)))


def _is_own(listed: ListedLayout) -> bool:
    return bool(listed.aliases) and all(map(_OWN_ALIAS.fullmatch, listed.aliases))


@lru_cache(maxsize=256)
def _least_model_axes(layout: Layout) -> int:
    """How many of dim 0's axes cannot be the optimizer's, which are the last unused ones in order.

    >>> [_least_model_axes(Layout.of([2, 1, 2], [axes])) for axes in ([0, 2, 1], [2, 1, 0], [2])]
    [1, 0, 1]
    """
    first = layout.tensor_map[0]
    for kept in range(len(first)):
        unused = Layout(layout.mesh, (first[:kept], *layout.tensor_map[1:])).replica_axes
        added = first[kept:]
        # An optimizer that takes every replica also takes the axes of size 1.
        if added == (unused if layout.replicas == 1 else unused[-len(added) :]):
            return kept
    return len(first)


def _axis(layout: Layout, number: int) -> _Axis:
    return _Axis(number, layout.mesh.stride(number), layout.mesh.size(number))


def _joined_with_next(layout: Layout, axis: int) -> Layout:
    """Join `axis` and the one to its left into one mesh axis. Neither may cut."""
    sizes, at = layout.mesh.sizes, len(layout.mesh.sizes) - axis - 2
    mesh = Mesh((*sizes[:at], sizes[at] * sizes[at + 1], *sizes[at + 2 :]))
    tensor_map = tuple(tuple(a - (a > axis) for a in axes) for axes in layout.tensor_map)
    return Layout(mesh, tensor_map, layout.optimizer_shards)
