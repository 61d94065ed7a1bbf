"""`stratckpt infer degrees`."""

from dataclasses import replace
from typing import Annotated

import typer

from stratckpt.cli import options
from stratckpt.cli.options import TARGET, Format, option, with_groups
from stratckpt.options import Degrees, Reading

NONE_FITS = 1


def _held(flag: str, what: str) -> object:
    return option(flag, f"Hold {what} fixed.", TARGET, "N")


@with_groups(sharding=options.optimizer_options, reading=options.header_options)
def degrees(
    source: Annotated[
        str,
        typer.Argument(
            metavar="JOB|RUN|STRATEGY|HF_DIR",
            help="A job's YAML, what it saved, or a Hugging Face folder or config.json.",
        ),
    ],
    *,
    devices: Annotated[int, option("--devices", "How many there are now.", metavar="N")],
    device_memory: Annotated[
        str | None,
        option(
            "--device-memory",
            "What a device has, as in 58GB. Default: the job's max_device_memory.",
            metavar="SIZE",
        ),
    ] = None,
    dp: Annotated[int | None, _held("--dp", "the data-parallel degree")] = None,
    mp: Annotated[int | None, _held("--mp", "the model-parallel degree")] = None,
    pp: Annotated[int | None, _held("--pp", "the number of stages")] = None,
    ep: Annotated[int | None, _held("--ep", "the expert degree")] = None,
    cp: Annotated[int | None, _held("--cp", "the context degree")] = None,
    interleave: Annotated[int | None, _held("--interleave", "the chunks of a stage")] = None,
    sharding: Degrees,
    reading: Reading,
    verbose: options.Verbose = False,
    output_format: options.FormatOption = Format.TEXT,
) -> None:
    """List the degrees that fit a number of devices, with their memory. Exits 1 if none does.

    Given a job, those nearest its own come first, and otherwise the leanest.

    `stratckpt infer degrees job.yaml --devices 24`
    """
    from stratckpt.api.degrees import size_job
    from stratckpt.report.degrees import print_sizing

    fixed = replace(sharding, dp=dp, mp=mp, pp=pp, ep=ep, cp=cp, interleave=interleave)
    limit = None
    if device_memory is not None:
        # As in max_device_memory, a GB is a GiB.
        limit = options.parse_size(device_memory.strip().rstrip("Bb"), "--device-memory")
    sizing = size_job(source, devices, degrees=fixed, reading=reading, device_memory=limit)
    print_sizing(sizing, as_json=output_format is Format.JSON, verbose=verbose)
    raise typer.Exit(0 if any(one.obstacle is None for one in sizing.candidates) else NONE_FITS)
