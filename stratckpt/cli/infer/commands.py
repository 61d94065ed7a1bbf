"""The commands of `stratckpt infer` that need no strategy file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Annotated

import typer

from stratckpt.cli.infer import flags
from stratckpt.cli.infer.flags import GraphFormat
from stratckpt.cli.options import Format, FormatOption, option
from stratckpt.errors import StratckptError, warn

REFUSED = 1


def op(
    case: flags.Case = None,
    operator: flags.Op = None,
    shapes: flags.Shapes = None,
    cuts: flags.CutsOption = None,
    out_cut: flags.OutCut = None,
    attrs: flags.Attrs = None,
    devices: flags.Devices = None,
    rank: flags.Rank = None,
    release: flags.MindSpore = None,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Show an operator's layouts and communication. Exits 1 if its strategy is refused.

    For a convolution without a strategy, list the valid ones with their costs.

    `stratckpt infer op --op MatMul --shape 16,32 --shape 32,64 --cut 2,2 --cut 2,1 --devices 8`
    """
    from stratckpt.operators.cases.operator import read_operator_case
    from stratckpt.operators.conv.search import candidates
    from stratckpt.operators.infer import infer
    from stratckpt.report.infer import operator as operator_report
    from stratckpt.report.infer import strategies

    keys = flags.operator_keys(operator, shapes, cuts, out_cut, attrs, devices, release)
    document, where = flags.load_case(case, {**keys, "rank": rank})
    with _answering(where, output_format):
        asked = read_operator_case(document, where)
        if asked.search:
            _print(strategies, output_format, asked.call, candidates(asked.call, asked.search))
        else:
            _print(operator_report, output_format, infer(asked.call))


def redistribute(
    case: flags.Case = None,
    source: flags.SourceLayout = None,
    target: flags.TargetLayout = None,
    shapes: Annotated[
        list[str] | None,
        option("--shape", "The full shape. Give a second to reshape.", metavar="16,32"),
    ] = None,
    alltoall: flags.AllToAll = None,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Show the steps, primitives and cost between two layouts.

    `stratckpt infer redistribute --shape 16,32 --from 8:0,-1 --to 2,4:1,0`
    """
    from stratckpt.operators.cases.redistribution import read_redistribution_case
    from stratckpt.report.infer import redistribution

    keys = flags.redistribution_keys(source, target, shapes, alltoall)
    document, where = flags.load_case(case, keys)
    with _answering(where, output_format):
        asked = read_redistribution_case(document, where)
        _print(redistribution, output_format, asked.plan, asked.element_size)


def graph(
    case: flags.Case = None,
    operator: flags.Op = None,
    shapes: flags.Shapes = None,
    cuts: flags.CutsOption = None,
    out_cut: flags.OutCut = None,
    attrs: flags.Attrs = None,
    devices: flags.Devices = None,
    source: flags.SourceLayout = None,
    target: flags.TargetLayout = None,
    alltoall: flags.AllToAll = None,
    rank: flags.Rank = None,
    release: flags.MindSpore = None,
    output_format: flags.GraphFormatOption = GraphFormat.TEXT,
) -> None:
    """Show the subgraph that one rank runs for an operator or a redistribution.

    It takes the cases and flags of `op` and of `redistribute`. As in MindSpore, instance names
    are hashed unless `USING_HASH_NAME=off`.
    """
    from stratckpt.operators.cases.operator import read_operator_case
    from stratckpt.operators.cases.redistribution import read_redistribution_case
    from stratckpt.operators.conv.search import data_parallel
    from stratckpt.operators.infer import operator_graph
    from stratckpt.operators.names import hashes_names
    from stratckpt.operators.redistribution.nodes import redistribution_graph
    from stratckpt.report.infer import graph as graph_report

    hashed = hashes_names(os.environ)
    keys = flags.operator_keys(operator, None, cuts, out_cut, attrs, devices, release)
    document, where = flags.load_case(case, {**keys, "rank": rank})
    with _answering(where, output_format):
        if source or target or (isinstance(document, dict) and "from" in document):
            keys = flags.redistribution_keys(source, target, shapes, alltoall)
            moved = read_redistribution_case(flags.overlaid(document, keys), where, hashed=hashed)
            built = redistribution_graph(moved.plan, moved.cluster, moved.naming)
        else:
            keys = {
                "shapes": flags.each(flags.integers, shapes),
                "context": {"enable_alltoall": alltoall},
            }
            asked = read_operator_case(flags.overlaid(document, keys), where, hashed=hashed)
            strategy = data_parallel(asked.call) if asked.search else asked.call.strategy
            built = operator_graph(replace(asked.call, strategy=strategy), asked.naming)
        _print(graph_report, output_format, built)


def split(
    case: flags.Case = None,
    ratio: Annotated[
        str | None, option("--ratio", "Each device's share of the work.", metavar="1:3")
    ] = None,
    mode: Annotated[
        flags.Mode | None, typer.Option(case_sensitive=False, help="The dim to split.")
    ] = None,
    input_shape: Annotated[
        str | None, option("--input", "The input's shape.", metavar="N,H,W,C")
    ] = None,
    weight: Annotated[
        str | None, option("--weight", "The weight's shape.", metavar="O,KH,KW,C")
    ] = None,
    stride: Annotated[str | None, option("--stride", "One stride, or two.", metavar="H,W")] = None,
    pad: Annotated[str | None, option("--pad", "One pad, or four.", metavar="T,B,L,R")] = None,
    height: Annotated[
        int | None, option("--height", "The rows of a chain's input.", metavar="N")
    ] = None,
    convs: Annotated[
        list[str] | None,
        option("--conv", "A chain's next convolution. Repeatable.", metavar="K/STRIDE"),
    ] = None,
    output_format: flags.GraphFormatOption = GraphFormat.TEXT,
) -> None:
    """Divide a convolution, or a chain of them, between devices as MindSpore Lite does.

    `stratckpt infer split --input 1,56,56,32 --weight 64,3,3,32 --pad 1 --mode H --ratio 1:2`

    `stratckpt infer split --height 224 --conv 3/2 --conv 3 --ratio 1:3`
    """
    from stratckpt.operators.cases.split import read_split_case
    from stratckpt.operators.lite.pieces import Overlap
    from stratckpt.report.infer import graph as graph_report
    from stratckpt.report.infer import split as split_report

    lists = {"ratio": ratio, "input_shape": input_shape, "weight_shape": weight}
    keys = {
        **{key: flags.integers(text) for key, text in lists.items() if text is not None},
        "mode": mode and mode.value,
        "stride": flags.sides(stride, 2),
        "pad_list": flags.sides(pad, 4),
        "height": height,
        "convs": flags.each(flags.link, convs),
    }
    document, where = flags.load_case(case, keys)
    with _answering(where, output_format):
        result = read_split_case(document, where)
        if not isinstance(result, Overlap) and result.misplaced is not None:
            warn(
                f"this split changes the result: piece {result.misplaced} computes the wrong "
                "rows, because its input does not begin or end where the kernel does"
            )
        if output_format != GraphFormat.DOT:
            _print(split_report, output_format, result)
        elif isinstance(result, Overlap):
            raise StratckptError("bare ranges have no graph", hint="use --format text or json")
        else:
            graph_report.show_dot(result.graph)


def overlap(
    dump: Annotated[
        str, typer.Argument(metavar="GRAPH.ir", help="A graph dump, or - for standard input.")
    ],
    lazy_inline: Annotated[
        bool | None,
        typer.Option(help="Whether the network reuses cells. Read from the dump unless given."),
    ] = None,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Pair the backward dx and dw MatMuls of a dump, and show the collectives between them."""
    from stratckpt.operators.dumps.pairing import pair_gradients
    from stratckpt.operators.dumps.parser import parse_dump
    from stratckpt.report.infer import overlap as overlap_report
    from stratckpt.storage.documents import read_document
    from stratckpt.storage.location import locate

    parsed = parse_dump(read_document(locate(dump)).decode(errors="replace"), dump)
    _print(overlap_report, output_format, pair_gradients(parsed, lazy_inline=lazy_inline))


def _print(report: ModuleType, output_format: str, *result: object) -> None:
    from stratckpt.report.console import print_json

    if output_format == GraphFormat.JSON:
        print_json(report.document(*result))
    elif output_format == GraphFormat.DOT:
        report.show_dot(*result)
    else:
        report.show(*result)


@contextmanager
def _answering(where: object, output_format: str) -> Iterator[None]:
    """Print a refused strategy as a result, with exit code 1. Name the case in any other error."""
    from stratckpt.findings import SchemaError
    from stratckpt.operators.errors import Refused
    from stratckpt.report.console import print_json
    from stratckpt.report.infer.parts import refusal_document, show_refusal

    try:
        yield
    except Refused as refusal:
        if output_format == GraphFormat.JSON:
            print_json(refusal_document(refusal))
        else:
            show_refusal(refusal)
        raise typer.Exit(REFUSED) from None
    except StratckptError as error:
        if isinstance(error, SchemaError) and not where:
            raise flags.in_terms_of_flags(
                [(problem.item, problem.message) for problem in error.problems]
            ) from None
        error.where = error.where or str(where)
        raise
