"""One convolution, split on N, H, CIN or COUT."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from stratckpt.core.box import Shape
from stratckpt.operators.errors import CaseError, Refused
from stratckpt.operators.graph import Graph, Value, span
from stratckpt.operators.lite.pieces import (
    C,
    H,
    LiteBuilder,
    N,
    Overlap,
    RowWindow,
    W,
    misplaced_piece,
)

Ratio = Sequence[int]

MODE_DIMS = {"N": [(0, N)], "H": [(0, H)], "CIN": [(0, C), (1, C)], "COUT": [(1, 0)]}
"""The tensors and dims that carry each mode's ratio. Tensor 1 is the weight."""
_NEVER_SPLIT = {"W": (0, W), "KH": (1, H), "KW": (1, W)}
_LEAST_WORK = 101
_WIDEST_QUOTIENT = 10


@dataclass(frozen=True)
class Convolution:
    input_shape: Shape
    weight_shape: Shape
    stride: Sequence[int] = (1, 1)
    pad_list: Sequence[int] = (0, 0, 0, 0)
    group: int = 1
    bias: bool = True
    name: str = "conv"

    def __post_init__(self) -> None:
        channels = self.input_shape[C]
        if self.group not in (1, channels):
            raise CaseError(f"group is {self.group}; expected 1, or {channels} for depthwise")
        if self.weight_shape[C] * self.group != channels or self.weight_shape[0] % self.group:
            raise CaseError(
                f"a weight of shape {list(self.weight_shape)} with group {self.group} does not "
                f"fit the input's {channels} channels",
                hint="inputs are [N, H, W, CIN] and weights [COUT, KH, KW, CIN / group]",
            )

    @property
    def depthwise(self) -> bool:
        return self.group > 1

    @property
    def rows(self) -> RowWindow:
        return RowWindow(self.weight_shape[H], self.stride[0], (self.pad_list[0], self.pad_list[1]))


@dataclass(frozen=True)
class ConvolutionSplit:
    mode: str
    dev_types: Sequence[str]
    split: Overlap
    """The pieces of the dim that the mode names."""
    merge_axis: int | None
    """None if the pieces' results are added."""
    pad_lists: list[tuple[int, ...]]
    has_bias: list[bool]
    graph: Graph
    misplaced: int | None
    """The first piece that computes the wrong rows, if one does."""
    notes: tuple[str, ...]


def split_convolution(
    conv: Convolution, strategy: Sequence[Sequence[Ratio]], dev_types: Sequence[str]
) -> ConvolutionSplit:
    """Divide a convolution between devices.

    `strategy[tensor][dim]` is a ratio with one entry per device, or zeros.
    """
    mode, ratio = _mode(strategy, len(dev_types))
    if mode != "COUT":
        _check_work(conv)
    split = _pieces(conv, mode, ratio)
    for dev_type in dev_types:
        if dev_type.lower() not in ("cpu", "gpu"):
            raise Refused("device-type", f"a device is {dev_type!r}; expected cpu or gpu")

    devices = range(len(dev_types))
    adds = mode == "CIN" and not conv.depthwise
    has_bias = [conv.bias and not (adds and device) for device in devices]
    row_pads = [
        conv.rows.pads_of(d, len(devices)) if mode == "H" else conv.rows.pads for d in devices
    ]
    pad_lists = [(*pads, *conv.pad_list[2:]) for pads in row_pads]
    merge_axis = None if adds else {"N": N, "H": H}.get(mode, C)

    graph = LiteBuilder(conv.name)
    results = [
        graph.convolution(
            operands[: 2 + has_bias[device]],
            f"{graph.name}{device}",
            conv.stride,
            pad_lists[device],
            group=operands[0].shape[C] if conv.depthwise else 1,
            device_type=dev_types[device].lower(),
        )
        for device, operands in enumerate(_operands(graph, conv, mode, split))
    ]
    merged = (
        graph.add("AddN", results, results[0].shapes, f"AddN_{graph.name}")
        if merge_axis is None
        else graph.concat(results, merge_axis, f"Concat_{graph.name}")
    )
    return ConvolutionSplit(
        mode,
        dev_types,
        split,
        merge_axis,
        pad_lists,
        has_bias,
        graph.finish([merged]),
        misplaced_piece(split, [conv.rows]) if mode == "H" else None,
        converter_notes(ratio),
    )


def converter_notes(ratio: Ratio) -> tuple[str, ...]:
    if len(ratio) == 2 and max(ratio) // min(ratio) <= _WIDEST_QUOTIENT:
        return ()
    return (
        "The converter's own options take only two rates, whose quotient is at most "
        f"{_WIDEST_QUOTIENT}.",
    )


def _mode(strategy: Sequence[Sequence[Ratio]], devices: int) -> tuple[str, Ratio]:
    for ratio in (ratio for tensor in strategy for ratio in tensor):
        if len(ratio) != devices:
            raise Refused("ratio-length", f"ratio {ratio} is not for {devices} devices")
        if any(ratio) and not all(ratio):
            raise Refused("ratio-zero", f"ratio {ratio} mixes zero with other rates")
    for name, (tensor, dim) in _NEVER_SPLIT.items():
        if any(strategy[tensor][dim]):
            raise Refused("split-dim", f"{name} is split; only N, H, CIN and COUT can be")
    ratios = {mode: [strategy[t][dim] for t, dim in dims] for mode, dims in MODE_DIMS.items()}
    active = [mode for mode in ratios if any(map(any, ratios[mode]))]
    if len(active) != 1:
        found = " and ".join(active) or "none"
        raise Refused("one-mode", f"one of N, H, CIN and COUT must be split; found {found}")
    [mode] = active
    first, last = ratios[mode][0], ratios[mode][-1]
    if first != last:
        raise Refused("cin-ratios", f"the input's CIN ratio is {first}, but the weight's is {last}")
    return mode, first


def _check_work(conv: Convolution) -> None:
    _, height, width, channels = conv.input_shape
    positions = (height // conv.stride[0]) * (width // conv.stride[1])
    work = positions * channels * prod(conv.weight_shape[:C]) // 1024
    if work < _LEAST_WORK:
        raise Refused(
            "little-work",
            f"the convolution has {work} Ki multiplications per sample; "
            f"Lite splits only from {_LEAST_WORK} Ki",
        )


def _pieces(conv: Convolution, mode: str, ratio: Ratio) -> Overlap:
    if mode in ("CIN", "COUT"):
        if len(ratio) != 2:
            raise Refused("ratio-length", f"{mode} splits between two devices, not {len(ratio)}")
        size = (
            conv.weight_shape[0] if mode == "COUT" and not conv.depthwise else conv.input_shape[C]
        )
        # Channels round down where SplitWithOverlap rounds up, so it is given the sizes themselves.
        first = size * ratio[0] // sum(ratio)
        return Overlap.disjoint(size, (first, size - first))
    size = conv.input_shape[N if mode == "N" else H]
    if size < sum(ratio):
        raise Refused("short-dim", f"{mode} is {size}, less than the ratio's sum of {sum(ratio)}")
    overlap = conv.rows.kernel - conv.rows.stride if mode == "H" else 0
    return Overlap(size, ratio, [0] * len(ratio), [overlap] * (len(ratio) - 1) + [0])


def _operands(
    graph: LiteBuilder, conv: Convolution, mode: str, split: Overlap
) -> list[list[Value]]:
    """Each device's input, weight and bias."""
    x = graph.input("x", conv.input_shape)
    parameters = [graph.input("weight", conv.weight_shape)]
    if conv.bias:
        parameters.append(graph.input("bias", conv.weight_shape[:1]))
    if mode in ("N", "H"):
        return [[piece, *parameters] for piece in graph.pieces(x, N if mode == "N" else H, split)]

    def part(value: Value, dim: int, device: int) -> Value:
        scale = value.shape[dim] // split.size  # A depthwise channel may have several filters.
        start, stop = split.ranges[device]
        return graph.slice(value, span(value.shape, dim, start * scale, stop * scale), "")

    inputs = graph.pieces(x, C, split) if mode == "CIN" or conv.depthwise else [x, x]
    if mode == "CIN" and not conv.depthwise:
        return [[x, part(parameters[0], C, d), *parameters[1:]] for d, x in enumerate(inputs)]
    return [[x, *(part(value, 0, d) for value in parameters)] for d, x in enumerate(inputs)]
