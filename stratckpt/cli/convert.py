"""`stratckpt convert`."""

from enum import Enum
from typing import Annotated

import typer

from stratckpt.cli import options
from stratckpt.cli.options import Format, Resources, option, with_groups


class EncodingChoice(str, Enum):
    JSON = "json"
    PROTOBUF = "protobuf"
    CKPT = "ckpt"
    SAFETENSORS = "safetensors"


OutputOption = Annotated[
    str,
    typer.Option(
        "--output",
        "-o",
        help="Where to write, or - for standard output. A file's suffix picks its encoding.",
        metavar="PATH",
    ),
]
As = Annotated[EncodingChoice | None, option("--as", "The encoding, where no suffix gives it.")]


@with_groups(resources=options.resource_options)
def convert(
    source: Annotated[
        str, typer.Argument(metavar="IN", help="A file, a folder, or - for standard input.")
    ],
    output: OutputOption,
    resources: Resources,
    form: As = None,
    shapes_from: Annotated[
        str | None,
        option(
            "--shapes-from",
            "Add the tensor shapes that a strategy lacks, from here.",
            metavar="RUN|STRATEGY",
        ),
    ] = None,
    pretty: options.Pretty = False,
    no_verify: options.NoVerify = False,
    accept: options.Accept = None,
    force: options.Force = False,
    output_format: options.FormatOption = Format.TEXT,
) -> None:
    """Change a file's encoding: JSON and protobuf, or .ckpt and .safetensors.

    `stratckpt convert ckpt_strategy_rank_0.ckpt -o strategy.json --shapes-from output`
    """
    from stratckpt.api import writing as api
    from stratckpt.report.progress import progress_bar
    from stratckpt.report.written import print_written

    with progress_bar() as progress:
        written = api.convert(
            source,
            output,
            form=form.value if form else None,
            shapes_from=shapes_from,
            pretty=pretty,
            verify=not no_verify,
            force=force,
            accept=accept or (),
            progress=progress,
            **resources,
        )
    print_written(written, as_json=output_format is Format.JSON)
