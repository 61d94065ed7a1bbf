"""`stratckpt infer degrees`."""

from dataclasses import replace
from typing import Annotated

import typer

from stratckpt.cli import options
from stratckpt.cli.options import Format, option, with_groups
from stratckpt.options import Degrees, Reading

NONE_FITS = 1


@with_groups(fixed=options.optimizer_options, reading=options.header_options)
def degrees(
    source: Annotated[str, typer.Argument(metavar="STRATEGY|RUN", help="The job as it is.")],
    devices: Annotated[int, option("--devices", "How many there are now.", metavar="N")],
    fixed: Degrees,
    reading: Reading,
    ep: Annotated[int | None, option("--ep", "Only this expert degree.", metavar="N")] = None,
    cp: Annotated[int | None, option("--cp", "This context degree.", metavar="N")] = None,
    verbose: options.Verbose = False,
    output_format: options.FormatOption = Format.TEXT,
) -> None:
    """List the degrees that fit a number of devices, the leanest first. Exits 1 if none does.

    `stratckpt infer degrees output --devices 24`
    """
    from stratckpt.api import degrees as api
    from stratckpt.report.console import print_json
    from stratckpt.report.degrees import print_candidates

    fixed = replace(fixed, ep=ep, cp=cp)
    candidates = api.list_degrees(source, devices, degrees=fixed, reading=reading)
    fitting = [candidate for candidate in candidates if candidate.obstacle is None]
    if output_format is Format.JSON:
        settings = [{**vars(one.setting), "bytes_per_rank": one.bytes_per_rank} for one in fitting]
        unfit = [
            {**vars(one.setting), "obstacle": one.obstacle} for one in candidates[len(fitting) :]
        ]
        print_json({"devices": devices, "settings": settings, "unfit": unfit})
    else:
        print_candidates(candidates, devices, verbose=verbose)
    raise typer.Exit(0 if fitting else NONE_FITS)
