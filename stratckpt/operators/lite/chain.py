"""Consecutive convolutions with pad_mode "same" that share one split on H and one Concat."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from stratckpt.core.box import Shape
from stratckpt.operators.conv.window import ceil_div, same_pads
from stratckpt.operators.errors import Refused
from stratckpt.operators.graph import Graph
from stratckpt.operators.lite.convolution import converter_notes
from stratckpt.operators.lite.pieces import (
    C,
    H,
    LiteBuilder,
    Overlap,
    RowWindow,
    W,
    misplaced_piece,
)


@dataclass(frozen=True)
class Link:
    """A convolution with a square kernel that keeps the channel count."""

    kernel: int
    stride: int = 1


@dataclass(frozen=True)
class ChainSplit:
    output_rows: list[int]
    split: Overlap
    graph: Graph
    misplaced: int | None
    """The first piece that computes the wrong rows, if one does."""
    notes: tuple[str, ...]


def split_chain(
    input_shape: Shape, links: Sequence[Link], ratio: Sequence[int], name: str = "conv"
) -> ChainSplit:
    if len(links) < 2:
        raise Refused("chain-length", "a chain has at least two convolutions")
    height, windows = input_shape[H], []
    for link in links:
        windows.append(
            RowWindow(link.kernel, link.stride, same_pads(height, link.kernel, link.stride))
        )
        height = ceil_div(height, link.stride)
    if sum(ratio) > height:
        raise Refused(
            "short-dim", f"the output has {height} rows, less than the ratio's sum of {sum(ratio)}"
        )
    rows = [ceil_div(rate * height, sum(ratio)) for rate in ratio[:-1]]
    rows.append(height - sum(rows))
    split = _input_split(input_shape[H], rows, windows)
    graph = _graph(input_shape, split, windows, name)
    return ChainSplit(rows, split, graph, misplaced_piece(split, windows), converter_notes(ratio))


def _input_split(height: int, output_rows: list[int], windows: Sequence[RowWindow]) -> Overlap:
    """Trace each piece's output rows back to the input rows that they depend on."""
    ranges = list(pairwise(accumulate(output_rows, initial=0)))
    for window in reversed(windows):
        traced = []
        for piece, (start, stop) in enumerate(ranges):
            top, bottom = window.pads_of(piece, len(ranges))
            first, last = (row * window.stride - window.pads[0] for row in (start, stop - 1))
            traced.append((first + top, last + window.kernel - bottom))
        ranges = traced
    borders = [0, *(stop for _, stop in ranges)]
    sizes = [stop - start for start, stop in pairwise(borders)]
    if min(sizes + output_rows) < 1:
        raise Refused(
            "piece-range",
            f"the pieces would have {output_rows} output rows and {sizes} input rows of their own; "
            "each needs at least 1",
        )
    extend_top = [border - start for border, (start, _) in zip(borders, ranges, strict=False)]
    return Overlap(height, sizes, extend_top, [0] * len(sizes))


def _graph(input_shape: Shape, split: Overlap, windows: Sequence[RowWindow], name: str) -> Graph:
    graph = LiteBuilder(name)
    channels = input_shape[C]
    pieces = graph.pieces(graph.input("x", input_shape), H, split)
    for number, window in enumerate(windows):
        weight = graph.input(f"weight{number}", (channels, window.kernel, window.kernel, channels))
        sides = same_pads(pieces[0].shape[W], window.kernel, window.stride)
        pieces = [
            graph.convolution(
                [x, weight],
                f"{name}{number}_parallel{piece}",
                (window.stride, window.stride),
                (*window.pads_of(piece, len(pieces)), *sides),
            )
            for piece, x in enumerate(pieces)
        ]
    return graph.finish([graph.concat(pieces, H, f"Concat_{graph.name}")])
