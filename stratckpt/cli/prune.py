"""`stratckpt prune`."""

from typing import Annotated

import typer

from stratckpt.cli import options
from stratckpt.cli.options import Format, option
from stratckpt.options import Reading


def prune(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The job's output folder.")],
    keep_last: Annotated[
        int | None, option("--keep-last", "Keep this many of the newest saves.", metavar="N")
    ] = None,
    keep_every: Annotated[
        int | None,
        option("--keep-every", "Keep each global step that is a multiple.", metavar="STEPS"),
    ] = None,
    yes: Annotated[bool, option("--yes", "Remove them, and do not only list them.")] = False,
    strategy: options.StrategyOption = None,
    whole: options.Whole = False,
    output_format: options.FormatOption = Format.TEXT,
) -> None:
    """Thin a run's saves, across all its launches.

    It always spares the newest sound save, one that is being written, and what the current job.yaml
    loads. With neither --keep option, only abandoned and cut-short saves go, and spent copies.

    `stratckpt prune output --keep-last 3 --keep-every 1000 --yes`
    """
    from stratckpt.api import saves as api
    from stratckpt.report.console import fields_of, print_json
    from stratckpt.report.progress import progress_bar
    from stratckpt.report.pruning import print_pruned

    with progress_bar() as progress:
        result = api.prune(
            run,
            keep_last=keep_last,
            keep_every=keep_every,
            yes=yes,
            reading=Reading(strategy=strategy, whole=whole),
            progress=progress,
        )
    if output_format is Format.JSON:
        print_json(fields_of(result, "freed_bytes"))
    else:
        print_pruned(result)
