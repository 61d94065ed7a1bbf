"""Ratios as ranges of a dim, and the nodes that cut and convolve those ranges."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from stratckpt.operators.cluster import Cluster
from stratckpt.operators.conv.window import ceil_div, output_length
from stratckpt.operators.errors import CaseError, Refused
from stratckpt.operators.graph import GraphBuilder, Value, resized
from stratckpt.operators.names import Naming

N, H, W, C = range(4)

Range = tuple[int, int]


@dataclass(frozen=True)
class Overlap:
    """The attributes of SplitWithOverlap, on a dim of this size.

    >>> Overlap(10, (1, 2), (0, 1), (0, 0)).ranges
    [(0, 4), (3, 10)]
    """

    size: int
    ratio: Sequence[int]
    extend_top: Sequence[int]
    extend_bottom: Sequence[int]

    def __post_init__(self) -> None:
        if not len(self.ratio) == len(self.extend_top) == len(self.extend_bottom):
            raise CaseError("ratio, extend_top and extend_bottom differ in length")
        for piece, (start, stop) in enumerate(self.ranges):
            if not 0 <= start < stop <= self.size:
                raise Refused(
                    "piece-range",
                    f"piece {piece} would be {start}:{stop}, empty or outside 0:{self.size}",
                )

    @classmethod
    def disjoint(cls, size: int, ratio: Sequence[int]) -> "Overlap":
        return cls(size, ratio, [0] * len(ratio), [0] * len(ratio))

    @property
    def ranges(self) -> list[Range]:
        total = sum(self.ratio)
        borders = [ceil_div(self.size * r, total) for r in accumulate(self.ratio, initial=0)]
        pieces = zip(pairwise(borders), self.extend_top, self.extend_bottom, strict=True)
        return [(start - top, stop + bottom) for (start, stop), top, bottom in pieces]

    @property
    def sizes(self) -> list[int]:
        return [stop - start for start, stop in self.ranges]


@dataclass(frozen=True)
class RowWindow:
    """A convolution along H."""

    kernel: int
    stride: int
    pads: tuple[int, int]

    def pads_of(self, piece: int, pieces: int) -> tuple[int, int]:
        """A piece's front and back pads. Only the outer pieces keep a pad."""
        return self.pads[0] * (piece == 0), self.pads[1] * (piece == pieces - 1)


def misplaced_piece(split: Overlap, windows: Sequence[RowWindow]) -> int | None:
    """The first piece whose output rows are not the next ones of the unsplit result."""
    height, done, pieces = split.size, 0, len(split.ratio)
    for window in windows:
        height = output_length(height, window.kernel, window.stride, window.pads)
    for piece, (start, stop) in enumerate(split.ranges):
        rows = stop - start
        for window in windows:
            pads = window.pads_of(piece, pieces)
            start, off_stride = divmod(start + window.pads[0] - pads[0], window.stride)
            rows = output_length(rows, window.kernel, window.stride, pads)
            if off_stride:
                return piece
        if start != done:
            return piece
        done += rows
    return None if done == height else pieces - 1


class LiteBuilder(GraphBuilder):
    """Builds Lite's one graph for all devices. Nodes are named after the one that they replace."""

    def __init__(self, name: str) -> None:
        super().__init__(Naming(name, name, hashed=False), Cluster(1))
        self.name = f"{name}_parallel"

    def pieces(self, x: Value, dim: int, split: Overlap) -> list[Value]:
        node = self.add(
            "SplitWithOverlap",
            [x],
            [resized(x.shape, dim, size) for size in split.sizes],
            f"Split_{self.name}_input",
            split_dim=dim,
            ratio=tuple(split.ratio),
            extend_top=tuple(split.extend_top),
            extend_bottom=tuple(split.extend_bottom),
        )
        return [self.item(node, piece) for piece in range(len(split.ratio))]

    def convolution(
        self,
        operands: Sequence[Value],
        name: str,
        stride: Sequence[int],
        pad_list: Sequence[int],
        **attrs: object,
    ) -> Value:
        x, weight = operands[0].shape, operands[1].shape
        height = output_length(x[H], weight[H], stride[0], (pad_list[0], pad_list[1]))
        width = output_length(x[W], weight[W], stride[1], (pad_list[2], pad_list[3]))
        if min(height, width) < 1:
            raise Refused(
                "piece-range", f"{name} would get {x[H]}×{x[W]}, which is less than its kernel"
            )
        geometry = {"stride": tuple(stride), "pad_mode": "pad", "pad_list": tuple(pad_list)}
        shape = (x[N], height, width, weight[0])
        return self.add("Conv2DFusion", operands, [shape], name, **geometry, **attrs)
