"""`stratckpt show`."""

from typing import TYPE_CHECKING, Annotated

import typer

from stratckpt.cli import options
from stratckpt.cli.options import Format, option, with_groups
from stratckpt.errors import require_file_name
from stratckpt.options import Reading

if TYPE_CHECKING:
    from stratckpt.results.summary import Summary

NOT_SOUND = 1


@with_groups(reading=options.header_options)
def show(
    source: Annotated[str, typer.Argument(metavar="RUN|STRATEGY|JOB", help="What to describe.")],
    reading: Reading,
    param: Annotated[
        str | None, option("--param", "Draw which ranks hold these tensors.", metavar="GLOB")
    ] = None,
    rank: Annotated[int | None, option("--rank", "List what one rank holds.", metavar="N")] = None,
    svg: Annotated[
        str | None, option("--svg", "Save the drawing as an SVG file.", metavar="FILE")
    ] = None,
    steps: Annotated[bool, option("--steps", "List a run's saves, and which are whole.")] = False,
    stats: Annotated[
        bool, option("--stats", "Read each tensor: its range, norm, and NaN and Inf counts.")
    ] = False,
    devices: options.Devices = None,
    force: options.Force = False,
    verbose: options.Verbose = False,
    output_format: options.FormatOption = Format.TEXT,
) -> None:
    """Summarise a job's devices, stages and layouts.

    A layout such as `4×1 opt 2` cuts dim 0 in four and leaves dim 1 whole; the optimizer then cuts
    dim 0 in two again, among replicas.

    With --steps and --stats together, it reads every save, and names the first that is not finite.
    --stats exits 1 on a NaN or an infinity.

    `stratckpt show output --param 'layers.0.*'`
    """
    from stratckpt.api import inspecting as api
    from stratckpt.report.console import fields_of, print_json
    from stratckpt.report.summary import print_rank, print_summary
    from stratckpt.storage.location import noting_inputs

    as_json = output_format is Format.JSON
    if stats:
        is_sound = (_show_diagnosis if steps else _show_statistics)(source, param, reading, as_json)
        raise typer.Exit(0 if is_sound else NOT_SOUND)
    if steps:
        _show_steps(source, reading, as_json)
        return
    # A summary has shards, which the drawing needs, only for tensors that a glob selects.
    glob = param or ("*" if svg else None)
    with noting_inputs():
        summary = api.describe(source, param=glob, rank=rank, reading=reading, devices=devices)
        if svg:
            _save_drawing(summary, svg, force=force)
    if svg == "-":
        return
    if as_json:
        print_json(fields_of(summary))
    elif rank is not None:
        print_rank(summary, verbose=verbose)
    elif param:
        from stratckpt.report.grid import print_grids

        print_grids(summary, verbose=verbose)
    else:
        print_summary(summary, verbose=verbose)


def _show_steps(source: str, reading: Reading, as_json: bool) -> None:
    from stratckpt.api import saves as api
    from stratckpt.report.console import print_json
    from stratckpt.report.inspection import print_steps

    steps = api.list_steps(source, reading=reading)
    if as_json:
        print_json({"source": source, "steps": steps})
    else:
        print_steps(steps)


def _show_statistics(source: str, param: str | None, reading: Reading, as_json: bool) -> bool:
    from stratckpt.api import saves as api
    from stratckpt.report.console import fields_of, print_json
    from stratckpt.report.inspection import print_statistics
    from stratckpt.report.progress import progress_bar

    with progress_bar() as progress:
        found = api.statistics(source, param=param, reading=reading, progress=progress)
    if as_json:
        print_json(fields_of(found))
    else:
        print_statistics(found)
    return found.ok


def _show_diagnosis(source: str, param: str | None, reading: Reading, as_json: bool) -> bool:
    from stratckpt.api import saves as api
    from stratckpt.report.console import fields_of, print_json
    from stratckpt.report.inspection import print_diagnosis
    from stratckpt.report.progress import progress_bar

    with progress_bar() as progress:
        found = api.diagnose(source, param=param, reading=reading, progress=progress)
    if as_json:
        print_json(fields_of(found))
    else:
        print_diagnosis(found)
    return found.first_bad is None


def _save_drawing(summary: "Summary", name: str, *, force: bool) -> None:
    from stratckpt.report.grid import pictures
    from stratckpt.report.svg import MAX_CELLS_EACH_WAY, svg
    from stratckpt.storage.location import locate
    from stratckpt.writing.safety import save_document

    require_file_name(name)
    save_document(locate(name), svg(pictures(summary, MAX_CELLS_EACH_WAY)), force=force)
