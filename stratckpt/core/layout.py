"""Which rank holds which part of a tensor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from math import prod

from stratckpt.core.box import Box, Shape
from stratckpt.core.grid import Grid
from stratckpt.core.limits import MAX_DIMS
from stratckpt.core.mesh import LayoutError, Mesh
from stratckpt.text import sharding

UNCUT = -1
"""MindSpore's tensor-map entry for a dim that no axis cuts."""


@dataclass(frozen=True)
class Layout:
    """A mesh, the axes that cut each dim, and a further cut of dim 0 among replicas.

    >>> layout = Layout.of([2, 4], [0, -1], optimizer_shards=2)
    >>> print(layout.cuts, layout.box((64, 32), rank=5))
    (8, 1) [24:32, 0:32]
    """

    mesh: Mesh
    tensor_map: tuple[tuple[int, ...], ...]
    """Per dim, the axes that cut it, slowest first. An uncut dim has none."""
    optimizer_shards: int = 1
    row_blocks: tuple[int, ...] = ()
    """A manual split: the rows in each part of dim 0. Empty when the parts are equal."""

    def __post_init__(self) -> None:
        if self.ndim > MAX_DIMS:
            raise LayoutError(f"the tensor map has {self.ndim} dims; the limit is {MAX_DIMS}")
        seen = set()
        for axis in (axis for axes in self.tensor_map for axis in axes):
            if axis not in self.mesh.axes:
                raise LayoutError(f"mesh {list(self.mesh.sizes)} has no axis {axis}")
            if axis in seen and self.mesh.size(axis) > 1:
                raise LayoutError(f"mesh axis {axis} cuts the tensor more than once")
            seen.add(axis)
        if not 1 <= self.optimizer_shards <= (self.replicas if self.ndim else 1):
            raise LayoutError(
                f"{self.optimizer_shards} optimizer shards do not fit {self.replicas} replicas"
            )
        parts = self.mesh_cuts[0] if self.ndim else 0
        if self.row_blocks and (len(self.row_blocks) != parts or min(self.row_blocks) < 1):
            raise LayoutError(
                f"manual split {list(self.row_blocks)} is not {parts} positive row counts"
            )

    @classmethod
    def of(
        cls,
        dev_matrix: Iterable[int],
        tensor_map: Iterable[int | Sequence[int]],
        *,
        optimizer_shards: int = 1,
        row_blocks: Iterable[int] = (),
    ) -> "Layout":
        """From MindSpore's spelling: per dim, an axis, -1, or a list of those."""
        nested = ((entry,) if isinstance(entry, int) else entry for entry in tensor_map)
        axes = tuple(tuple(axis for axis in entry if axis != UNCUT) for entry in nested)
        return cls(Mesh(tuple(dev_matrix)), axes, optimizer_shards, tuple(row_blocks))

    @staticmethod
    @lru_cache(maxsize=256)
    def replicated(ndim: int, devices: int = 1) -> "Layout":
        """The whole tensor on every rank."""
        return Layout(Mesh((devices,)), ((),) * ndim)

    def __str__(self) -> str:
        return sharding(self.mesh_cuts, self.optimizer_shards)

    @property
    def placement(self) -> str:
        """A longer spelling, which tells apart layouts with equal cuts on different ranks."""
        return f"{self} by map {self.spelled_map} of mesh {list(self.mesh.sizes)}"

    @property
    def ndim(self) -> int:
        return len(self.tensor_map)

    @property
    def spelled_map(self) -> list[int | list[int]]:
        """The tensor map in MindSpore's spelling, as `of` takes it."""
        return [list(axes) if len(axes) > 1 else (*axes, UNCUT)[0] for axes in self.tensor_map]

    @cached_property
    def mesh_cuts(self) -> tuple[int, ...]:
        """Parts per dim, before optimizer sharding."""
        return tuple(prod(map(self.mesh.size, axes)) for axes in self.tensor_map)

    @cached_property
    def cuts(self) -> tuple[int, ...]:
        """Parts per dim."""
        return tuple(n * self.optimizer_shards for n in self.mesh_cuts[:1]) + self.mesh_cuts[1:]

    @property
    def shards(self) -> int:
        return prod(self.cuts)

    @cached_property
    def replica_axes(self) -> tuple[int, ...]:
        """The axes that cut nothing, slowest first."""
        used = {axis for axes in self.tensor_map for axis in axes}
        return tuple(axis for axis in self.mesh.axes if axis not in used)

    @property
    def replicas(self) -> int:
        """Ranks per slice, before optimizer sharding."""
        return prod(map(self.mesh.size, self.replica_axes))

    @cached_property
    def shard_of_rank(self) -> tuple[int, ...]:
        """For each local rank, the row-major number of its shard among `cuts`."""
        piece_weight = prod(self.cuts[1:])
        weights: dict[int, int] = {}
        for dim, axes in enumerate(self.tensor_map):
            unit = prod(self.cuts[dim + 1 :]) * (1 if dim else self.optimizer_shards)
            weights |= self._digit_weights(axes, unit)
        slices = self.mesh.weighted_sums(weights)
        if self.optimizer_shards == 1:
            return tuple(slices)
        positions = self.mesh.weighted_sums(self._digit_weights(self.replica_axes, 1))
        return tuple(
            first + position % self.optimizer_shards * piece_weight
            for first, position in zip(slices, positions, strict=True)
        )

    @cached_property
    def holders(self) -> tuple[tuple[int, ...], ...]:
        """For each shard, its local ranks in ascending order."""
        holders: list[list[int]] = [[] for _ in range(self.shards)]
        for rank, shard in enumerate(self.shard_of_rank):
            holders[shard].append(rank)
        return tuple(map(tuple, holders))

    def grid(self, shape: Shape) -> Grid:
        """The shards of a tensor of this shape. Raises if the cuts do not divide it."""
        return _grid(self, shape)

    def box(self, shape: Shape, rank: int) -> Box:
        return self.grid(shape).box(self.shard_of_rank[rank])

    def full_shape(self, shard_shape: Shape) -> Shape:
        """The shape of the tensor that has a shard of this shape."""
        shape = tuple(length * n for length, n in zip(shard_shape, self.cuts, strict=True))
        return (sum(self.row_blocks), *shape[1:]) if self.row_blocks else shape

    def places_like(self, other: "Layout") -> bool:
        """Whether every rank gets the same shard from both, however their meshes are spelled."""
        return self == other or _places_alike(self, other)

    def without_optimizer_shards(self) -> "Layout":
        return _without_optimizer_shards(self)

    def with_optimizer_shards_nested(self) -> "Layout":
        """The same shards, with the optimizer's cut as further mesh axes on dim 0.

        >>> layout = Layout.of([4, 2], [0, -1], optimizer_shards=2).with_optimizer_shards_nested()
        >>> layout.mesh.sizes, layout.spelled_map
        ((2, 2, 2), [[0, 1], -1])
        """
        sizes: list[int] = []  # From the right, as axes are numbered.
        renumbered: dict[int, int] = {}
        added: list[int] = []
        pieces = self.optimizer_shards
        # Neighbouring replica axes count as one, since the pieces may straddle them.
        for is_spare, run in groupby(reversed(self.mesh.axes), self.replica_axes.__contains__):
            axes = list(run)
            if not is_spare or pieces == 1:
                renumbered |= {axis: len(sizes) + i for i, axis in enumerate(axes)}
                sizes += map(self.mesh.size, axes)
                continue
            size = prod(map(self.mesh.size, axes))
            taken = min(size, pieces)
            if size % taken or pieces % taken:
                raise LayoutError(f"no mesh has axes for {self.optimizer_shards} optimizer shards")
            added.insert(0, len(sizes))
            sizes += [taken, size // taken]
            pieces //= taken
        maps = [tuple(renumbered[axis] for axis in axes) for axes in self.tensor_map]
        maps[:1] = [(*axes, *added) for axes in maps[:1]]
        return Layout(Mesh(tuple(reversed(sizes))), tuple(maps)).squeezed()

    def with_optimizer_shards_split_off(self, kept: int) -> "Layout":
        """Turn dim 0's axes after the first `kept` into optimizer shards, unless shards move."""
        if not self.ndim:
            return self
        first, *others = self.tensor_map
        layout = Layout(self.mesh, (first[:kept], *others), prod(map(self.mesh.size, first[kept:])))
        return layout if layout.places_like(self) else self

    def squeezed(self) -> "Layout":
        """This layout without mesh axes of size 1, as MindSpore saves it."""
        kept = [axis for axis in self.mesh.axes if self.mesh.size(axis) > 1]
        renumbered = {axis: number for number, axis in enumerate(reversed(kept))}
        return replace(
            self,
            mesh=Mesh(tuple(map(self.mesh.size, kept)) or (1,)),
            tensor_map=tuple(
                tuple(renumbered[axis] for axis in axes if axis in renumbered)
                for axes in self.tensor_map
            ),
        )

    def _digit_weights(self, axes: Sequence[int], unit: int) -> dict[int, int]:
        """The place value of each axis in a number whose digits are coordinates on `axes`."""
        sizes = [self.mesh.size(axis) for axis in axes]
        return {axis: unit * prod(sizes[place + 1 :]) for place, axis in enumerate(axes)}


# A model has thousands of tensors and a handful of layouts, so these work once per layout.


@lru_cache(maxsize=1024)
def _grid(layout: Layout, shape: Shape) -> Grid:
    if len(shape) != layout.ndim:
        raise LayoutError(
            f"shape {list(shape)} has {len(shape)} dims; its layout has {layout.ndim}"
        )
    if layout.row_blocks and sum(layout.row_blocks) != shape[0]:
        raise LayoutError(
            f"the manual split has {sum(layout.row_blocks)} rows; the tensor has {shape[0]}"
        )
    edges = []
    for dim, length in enumerate(shape):
        manual = layout.row_blocks if dim == 0 else ()
        blocks, parts = (
            (manual, layout.optimizer_shards) if manual else ((length,), layout.cuts[dim])
        )
        if any(block % parts for block in blocks):
            raise LayoutError(
                f"dim {dim} of shape {list(shape)} does not divide into {parts} parts"
            )
        edges.append((0, *accumulate(block // parts for block in blocks for _ in range(parts))))
    return Grid(tuple(edges))


@lru_cache(maxsize=1024)
def _places_alike(a: Layout, b: Layout) -> bool:
    uneven = [x.row_blocks if len(set(x.row_blocks)) > 1 else () for x in (a, b)]
    return uneven[0] == uneven[1] and a.cuts == b.cuts and a.shard_of_rank == b.shard_of_rank


@lru_cache(maxsize=1024)
def _without_optimizer_shards(layout: Layout) -> Layout:
    return replace(layout, optimizer_shards=1)
