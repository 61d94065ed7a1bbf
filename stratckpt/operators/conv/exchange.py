"""What each rank of a convolution sends and receives, and what it then convolves."""

from dataclasses import dataclass

from stratckpt.core.box import Box, Shape
from stratckpt.core.mesh import Mesh
from stratckpt.operators.cluster import Cluster
from stratckpt.operators.conv.checks import Windows
from stratckpt.operators.conv.window import Window
from stratckpt.operators.errors import Refused
from stratckpt.operators.graph import resized, span

NOBODY = -1
W_DIM = 3

Sides = tuple[int, int, int, int]
"""Top, bottom, left and right."""

DIRECTIONS = {
    "top": (-1, 0),
    "top-right": (-1, 1),
    "right": (0, 1),
    "bottom-right": (1, 1),
    "bottom": (1, 0),
    "bottom-left": (1, -1),
    "left": (0, -1),
    "top-left": (-1, -1),
}
"""Steps along H and W, in the order of NeighborExchangeV2's rank lists."""


@dataclass(frozen=True)
class Exchange:
    """The attributes of NeighborExchangeV2."""

    send_rank_ids: tuple[int, ...]
    send_lens: Sides
    recv_rank_ids: tuple[int, ...]
    recv_lens: Sides


@dataclass(frozen=True)
class LegacyExchange:
    """The attributes of 1.5's NeighborExchange: only the active neighbours, left before right."""

    send_rank_ids: tuple[int, ...]
    send_shapes: tuple[Shape, ...]
    recv_rank_ids: tuple[int, ...]
    recv_shapes: tuple[Shape, ...]
    send_slices: tuple[Box, ...]

    @classmethod
    def of(cls, exchange: Exchange, shape: Shape) -> "LegacyExchange":
        left, right = exchange.send_lens[2:]
        width = shape[W_DIM]
        columns = [(0, left), (width - right, width)]
        slices = tuple(span(shape, W_DIM, start, stop) for start, stop in columns if start < stop)
        return cls(
            tuple(sorted(set(exchange.send_rank_ids) - {NOBODY})),
            tuple(box.shape for box in slices),
            tuple(sorted(set(exchange.recv_rank_ids) - {NOBODY})),
            tuple(resized(shape, W_DIM, length) for length in exchange.recv_lens if length),
            slices,
        )


@dataclass(frozen=True)
class LocalConvolution:
    rank: int
    rank_bias: tuple[int, int]
    """The rank's position along H and W."""
    exchange: Exchange | None
    pad_list: Sides
    input_shape: Shape
    """The slice together with its halos."""
    output_shape: Shape


@dataclass(frozen=True)
class Halos:
    cluster: Cluster
    mesh: Mesh
    axes: tuple[int, int]
    """The mesh axes that cut H and W."""
    windows: Windows
    input_slice: Shape
    output_slice: Shape
    legacy: bool

    @property
    def exchanges(self) -> bool:
        return any(window.parts > 1 for window in self.windows)

    def of(self, rank: int) -> LocalConvolution:
        height, width = self.windows
        row, column = (self._bias(rank, axis) for axis in self.axes)
        # A dim without halos has `parts` 1, so every rank is at position 0 on it.
        h, w = row % height.parts, column % width.parts
        top, bottom, top_pad, bottom_pad = height.halo(h)
        left, right, left_pad, right_pad = width.halo(w)
        sent, received = (*height.sent(h), *width.sent(w)), (top, bottom, left, right)
        exchange = Exchange(
            self._neighbours(rank, sent), sent, self._neighbours(rank, received), received
        )
        return LocalConvolution(
            rank,
            (row, column),
            exchange if any(sent + received) else None,
            (top_pad, bottom_pad, left_pad, right_pad),
            (*self.input_slice[:2], top + height.slice + bottom, left + width.slice + right),
            self.output_slice,
        )

    def rank_at(self, row: int, column: int) -> int:
        """The rank at this position on H and W, with `cluster.rank`'s place on all other axes."""
        rank = self.cluster.rank
        for axis, bias in zip(self.axes, (row, column), strict=True):
            rank += (bias - self._bias(rank, axis)) * self.mesh.stride(axis)
        return rank

    def check(self) -> None:
        """Raise if any rank would fail to compile. `cluster.rank` is checked first."""
        own = [self._bias(self.cluster.rank, axis) for axis in self.axes]
        cut = [(index, window) for index, window in enumerate(self.windows) if window.parts > 1]
        places = [(index, own[index]) for index, _ in cut]
        places += [(index, bias) for index, window in cut for bias in _biases_to_check(window)]
        for index, bias in places:
            rank = self.rank_at(bias, own[1]) if index == 0 else self.rank_at(own[0], bias)
            self._check_part(self.windows[index], bias, f"rank {rank}")

    def _check_part(self, window: Window, bias: int, who: str) -> None:
        halo, sent = window.halo(bias), window.sent(bias)
        received = (halo.before, halo.after)
        if min(received) < 0:
            raise Refused(
                "halo-negative",
                f"{who} would need a halo of {min(received)} on {window.name}: "
                "its outputs do not read all of its own slice",
            )
        if max(sent + received) > window.slice:
            raise Refused(
                "halo-too-wide",
                f"{who} would exchange a halo of {max(sent + received)} on {window.name}, but a "
                f"slice has only {window.slice}, and halos come from direct neighbours",
                hint=f"cut {window.name} into fewer parts",
            )
        if halo.front_pad < 0:
            raise Refused(
                "pad-negative", f"{who} would need a front pad of {halo.front_pad} on {window.name}"
            )
        if self.legacy and not (0 < max(sent) < window.slice and any(received)):
            raise Refused(
                "1.5-exchange",
                f"{who} would send {list(sent)} and receive {list(received)} of {window.slice} "
                "columns; MindSpore 1.5 needs it to do both, and to send less than a whole slice",
            )

    def _bias(self, rank: int, axis: int) -> int:
        return self.mesh.coordinate(rank % self.mesh.devices, axis)

    def _neighbours(self, rank: int, lengths: Sides) -> tuple[int, ...]:
        top, bottom, left, right = lengths
        rows, columns = {-1: top, 0: True, 1: bottom}, {-1: left, 0: True, 1: right}
        down, across = map(self.mesh.stride, self.axes)
        return tuple(
            rank + h * down + w * across if rows[h] and columns[w] else NOBODY
            for h, w in DIRECTIONS.values()
        )


def _biases_to_check(window: Window) -> list[int]:
    """The first few and the last two positions along a dim. If these compile, all do.

    Halo lengths change monotonically along the dim, and pads repeat with the stride.
    """
    return sorted(
        {*range(min(window.parts, window.stride + 2)), window.parts - 2, window.parts - 1}
    )
