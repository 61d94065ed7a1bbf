"""`stratckpt show`."""

from typing import Annotated

import typer

from stratckpt.cli import options
from stratckpt.cli.options import Format, option, with_groups
from stratckpt.options import Reading


@with_groups(reading=options.header_options)
def show(
    source: Annotated[str, typer.Argument(metavar="STRATEGY|RUN", help="What to describe.")],
    reading: Reading,
    param: Annotated[
        str | None, option("--param", "Draw which ranks hold these tensors.", metavar="GLOB")
    ] = None,
    rank: Annotated[int | None, option("--rank", "List what one rank holds.", metavar="N")] = None,
    svg: Annotated[str | None, option("--svg", "Save the drawing too.", metavar="FILE")] = None,
    devices: options.Devices = None,
    force: options.Force = False,
    verbose: options.Verbose = False,
    output_format: options.FormatOption = Format.TEXT,
) -> None:
    """Summarise a job's devices, stages and layouts.

    A layout such as `4×1 opt 2` cuts dim 0 in four and leaves dim 1 whole; the optimizer then cuts
    dim 0 in two again, among replicas.

    `stratckpt show output --param 'layers.0.*'`
    """
    from stratckpt import api
    from stratckpt.report import grid
    from stratckpt.report import svg as drawing
    from stratckpt.report.console import fields_of, print_json
    from stratckpt.report.summary import print_rank, print_summary
    from stratckpt.storage.location import locate, noting_inputs
    from stratckpt.writing.safety import save_document

    # The drawing needs the shards, which a glob asks for.
    glob = param or ("*" if svg else None)
    with noting_inputs():
        summary = api.describe(source, param=glob, rank=rank, reading=reading, devices=devices)
        if svg:
            picture = drawing.svg(grid.pictures(summary, drawing.MAX_CELLS_EACH_WAY))
            save_document(locate(svg), picture, force=force)
    if svg == "-":
        return
    if output_format is Format.JSON:
        print_json(fields_of(summary))
    elif rank is not None:
        print_rank(summary, verbose=verbose)
    elif param:
        grid.print_grids(summary, verbose=verbose)
    else:
        print_summary(summary, verbose=verbose)
