"""One parameter's entry in a strategy file, and its way to and from a `Layout`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations, islice, pairwise, product
from math import prod

from stratckpt.core.box import Shape
from stratckpt.core.layout import UNCUT, Layout
from stratckpt.core.mesh import LayoutError
from stratckpt.core.names import is_accumulator

ALL_REPLICAS = -1
"""The `shard_size` that asks for one optimizer shard per replica."""
_MAX_GROUPINGS = 1000
_MAX_READINGS = 32


@dataclass(frozen=True, slots=True)
class LayoutSpec:
    dev_matrix: tuple[int, ...]
    tensor_map: tuple[tuple[int, ...], ...]
    """Per dim, its axes as written: one, or several in a nested map. -1 cuts nothing."""
    shard_step: int = 0
    shard_size: int = 0
    tensor_shape: Shape | None = None
    split_shape: tuple[int, ...] = ()
    indices_offset: tuple[int, ...] = ()
    field: int = 0
    axis_names: tuple[str, ...] = ()
    """One for each entry of `dev_matrix`, where Checkpoint 2.0 gives them a meaning."""

    @classmethod
    def of(cls, layout: Layout, shape: Shape | None = None) -> "LayoutSpec":
        """`layout` as MindSpore's compiler would record it."""
        return cls.on_its_mesh(layout.squeezed(), shape)

    @classmethod
    def on_its_mesh(cls, layout: Layout, shape: Shape | None = None) -> "LayoutSpec":
        """Like `of`, but with mesh axes of size 1, which the compiler keeps for MCore models."""
        sharded = layout.optimizer_shards > 1
        full = layout.optimizer_shards == layout.replicas
        return cls(
            layout.mesh.sizes,
            tuple(axes or (UNCUT,) for axes in layout.tensor_map),
            shard_step=replica_step(layout) if sharded else 0,
            shard_size=0 if not sharded else ALL_REPLICAS if full else layout.optimizer_shards,
            tensor_shape=shape,
        )

    @property
    def devices(self) -> int:
        return prod(self.dev_matrix)

    @property
    def ndim(self) -> int:
        return len(self.tensor_map)

    @property
    def flat_map(self) -> tuple[int, ...]:
        return tuple(axis for axes in self.tensor_map for axis in axes)

    @property
    def is_nested(self) -> bool:
        return any(len(axes) > 1 for axes in self.tensor_map)

    @property
    def is_manual(self) -> bool:
        """Whether this is a manual split.

        MindFormers' inference writer puts the full shape in `split_shape`, with no offsets.
        """
        return bool(self.split_shape and self.indices_offset)

    @property
    def shape(self) -> Shape | None:
        """The full tensor's shape, where the file shows it."""
        if self.is_manual:
            return self.tensor_shape and (sum(self.split_shape), *self.tensor_shape[1:])
        if self.tensor_shape is None and self.split_shape and len(self.split_shape) == self.ndim:
            return self.split_shape
        return self.tensor_shape

    @property
    def layout(self) -> Layout:
        """The layout that this entry describes. Raises LayoutError if it is not a valid one."""
        rows = self.split_shape if self.is_manual else ()
        return _layout(self.dev_matrix, self.tensor_map, self.shard_size, rows)

    def axis_size(self, axis: int) -> int:
        """The size of a mesh axis, or 1 for -1 and any other number that is no axis."""
        return self.dev_matrix[-1 - axis] if 0 <= axis < len(self.dev_matrix) else 1

    def flattened(self) -> "LayoutSpec":
        """As JSON holds a nested map: a dim for each axis, and no mesh axis of size 1."""
        if not self.is_nested:
            return self
        kept = [axis for axis in range(len(self.dev_matrix)) if self.axis_size(axis) != 1]
        renumbered = dict.fromkeys(range(len(self.dev_matrix)), UNCUT)
        renumbered |= {axis: number for number, axis in enumerate(kept)}
        shape: list[int] = []
        for axes, length in zip(self.tensor_map, self.tensor_shape or (), strict=False):
            outer = [self.axis_size(axis) for axis in axes[:-1]]
            shape += [*outer, length // max(1, prod(outer))]
        return replace(
            self,
            dev_matrix=tuple(size for size in self.dev_matrix if size != 1) or (1,),
            tensor_map=tuple((renumbered.get(axis, axis),) for axis in self.flat_map),
            tensor_shape=self.tensor_shape and tuple(shape),
            axis_names=(),
        )

    def regrouped(
        self, ndim: int, fits: Callable[["LayoutSpec"], object] | None = None
    ) -> "LayoutSpec":
        """Undo `flattened` for a tensor of `ndim` dims. Raises unless just one way `fits`."""
        if self.ndim == ndim:
            return self
        ways = {way.layout: way for way in self._groupings(ndim) if fits is None or fits(way)}
        if len(ways) == 1:
            return next(iter(ways.values()))
        raise LayoutError(
            f"tensor map {list(self.flat_map)} has {self.ndim} entries; the tensor has {ndim} dims",
            hint="check that the strategy is this model's. If the map is a nested one that JSON "
            "flattened, use the protobuf file that MindSpore wrote",
        )

    def fitted(self, shape: Shape) -> "LayoutSpec":
        """This entry for a tensor of known shape. Raises unless the two agree."""
        spec = self.regrouped(len(shape), lambda way: way.shape == shape)
        if spec.shape not in (None, shape):
            raise LayoutError(
                f"the tensor has shape {list(shape)}; the strategy has {list(spec.shape or ())}",
                hint="check that both strategies are this model's, and the source's is this run's",
            )
        spec.layout.grid(shape)
        return spec

    def readings(self) -> Iterator["LayoutSpec"]:
        """This entry, and then each nested one that JSON could have flattened into it."""
        yield self
        for ndim in range(self.ndim - 1, 0, -1):
            yield from self._groupings(ndim)

    @property
    def may_be_flattened(self) -> bool:
        """Whether JSON could have made this entry from one with a nested map."""
        return any(way.is_nested for way in self.readings() if way is not self)

    def _groupings(self, ndim: int) -> Iterator["LayoutSpec"]:
        shape = self.tensor_shape
        if self.is_nested or shape is None or len(shape) != self.ndim or not 0 < ndim < self.ndim:
            return
        axes = self.flat_map
        # Flattening gives each outer axis of a dim a dim of exactly that axis's size.
        ends = {d + 1 for d in range(self.ndim - 1) if shape[d] != self.axis_size(axes[d])}
        optional = sorted(set(range(1, self.ndim)) - ends)
        if len(ends) >= ndim:
            return
        for chosen in islice(combinations(optional, ndim - 1 - len(ends)), _MAX_GROUPINGS):
            groups = list(pairwise([0, *sorted(ends.union(chosen)), self.ndim]))
            yield replace(
                self,
                tensor_map=tuple(
                    tuple(axis for axis in axes[a:b] if axis != UNCUT) or (UNCUT,)
                    for a, b in groups
                ),
                tensor_shape=tuple(prod(shape[a:b]) for a, b in groups),
            )


def saved_layout(name: str, spec: LayoutSpec) -> Layout:
    """The layout in which a tensor is saved.

    MindSpore lists optimizer shards for gradient accumulators, but saves them without.
    """
    return spec.layout.without_optimizer_shards() if is_accumulator(name) else spec.layout


def replica_step(layout: Layout) -> int:
    """MindSpore's `opt_weight_shard_step`: the mean rank distance between replicas, rounded down.

    >>> replica_step(LayoutSpec((2, 4, 2), ((1,), (-1,))).layout)  # Ranks 0, 1, 8 and 9.
    3
    """
    mesh = layout.mesh
    last = sum((mesh.size(axis) - 1) * mesh.stride(axis) for axis in layout.replica_axes)
    return last // max(layout.replicas - 1, 1)


@lru_cache(maxsize=1024)
def _layout(
    dev_matrix: tuple[int, ...],
    tensor_map: tuple[tuple[int, ...], ...],
    shard_size: int,
    row_blocks: tuple[int, ...],
) -> Layout:
    if shard_size < ALL_REPLICAS:
        raise LayoutError(f"opt_weight_shard_size is {shard_size}; expected -1, 0 or a count")
    layout = Layout.of(dev_matrix, tensor_map, row_blocks=row_blocks)
    if not shard_size or not layout.ndim:
        return layout
    wanted = layout.replicas if shard_size == ALL_REPLICAS else shard_size
    return replace(layout, optimizer_shards=min(wanted, layout.replicas))


@lru_cache(maxsize=4096)
def aligned(a: LayoutSpec, b: LayoutSpec) -> tuple[LayoutSpec, LayoutSpec] | None:
    """Two entries for one tensor, with the same dims. None if no tensor fits both."""
    readings = (islice(spec.readings(), _MAX_READINGS) for spec in (a, b))
    fitting = [
        (x, y)
        for x, y in (*product(*readings), (a.flattened(), b.flattened()))
        if x.ndim == y.ndim and (x.shape is None or y.shape is None or x.shape == y.shape)
    ]
    best = (pair for pair in fitting if pair[0].ndim == fitting[0][0].ndim)
    return max(best, key=lambda pair: pair[0].layout.places_like(pair[1].layout), default=None)
