"""Lite's ratio split."""

from stratckpt.operators.cases.split import Split
from stratckpt.operators.lite.chain import ChainSplit
from stratckpt.operators.lite.convolution import ConvolutionSplit
from stratckpt.operators.lite.pieces import Overlap
from stratckpt.report.console import say, say_table
from stratckpt.report.infer import graph
from stratckpt.report.infer.parts import show_notes


def document(result: Split) -> dict[str, object]:
    if isinstance(result, Overlap):
        return _pieces(result)
    figures: dict[str, object]
    if isinstance(result, ChainSplit):
        figures = {"mode": "H", "merge": "Concat", "axis": 1}
        figures |= {"output_rows": result.output_rows, "size_splits": result.split.ratio}
    else:
        figures = {"mode": result.mode, "merge": _merge(result), "axis": result.merge_axis}
        figures |= {"pad_lists": result.pad_lists, "has_bias": result.has_bias}
    return {
        **figures,
        **_pieces(result.split),
        "equivalent": result.misplaced is None,
        "graph": graph.document(result.graph),
        "notes": result.notes,
    }


def show(result: Split) -> None:
    pieces = result if isinstance(result, Overlap) else result.split
    spans = [f"{start}:{stop}" for start, stop in pieces.ranges]
    numbers = range(len(spans))
    if isinstance(result, Overlap):
        say_table(("piece", "range", "size"), zip(numbers, spans, pieces.sizes, strict=True))
        return
    if isinstance(result, ChainSplit):
        say("A chain split on ", ("H", "bold"), ", merged by Concat on axis 1")
        header = ["piece", "input rows", "own", "extend_top", "output rows"]
        columns = [numbers, spans, pieces.ratio, pieces.extend_top, result.output_rows]
    else:
        axis = "" if result.merge_axis is None else f" on axis {result.merge_axis}"
        say("A convolution split on ", (result.mode, "bold"), f", merged by {_merge(result)}{axis}")
        header = ["piece", "device", result.mode, "pads", "bias"]
        bias = ["yes" if kept else "no" for kept in result.has_bias]
        columns = [numbers, result.dev_types, spans, result.pad_lists, bias]
    say()
    say_table(header, zip(*columns, strict=True))
    say()
    graph.show(result.graph)
    show_notes(result.notes)


def _merge(result: ConvolutionSplit) -> str:
    return "AddN" if result.merge_axis is None else "Concat"


def _pieces(split: Overlap) -> dict[str, object]:
    return {
        "ranges": split.ranges,
        "sizes": split.sizes,
        "extend_top": split.extend_top,
        "extend_bottom": split.extend_bottom,
    }
