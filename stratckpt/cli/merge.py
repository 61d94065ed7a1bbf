"""`stratckpt merge`."""

from typing import Annotated, Any

import typer

from stratckpt.cli import options
from stratckpt.cli.convert import As, OutputOption
from stratckpt.cli.edits import edit_options
from stratckpt.cli.options import Format, Resources, option, with_groups
from stratckpt.options import Edits, Reading


@with_groups(
    reading=options.reading_options, edits=edit_options, resources=options.resource_options
)
def merge(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="STRATEGY...", help="Strategy files or folders; with --weights, one run."
        ),
    ],
    output: OutputOption,
    reading: Reading,
    edits: Edits,
    resources: Resources,
    weights: Annotated[
        bool, option("--weights", "Merge a run's shards into whole tensors, instead of strategies.")
    ] = False,
    form: As = None,
    pretty: options.Pretty = False,
    force: options.Force = False,
    output_format: options.FormatOption = Format.TEXT,
) -> None:
    """Join the pipeline stages' strategies, or a run's shards, into one file.

    `stratckpt merge output/strategy -o merged.ckpt`

    `stratckpt merge --weights output --no-optimizer -o model.safetensors`
    """
    from stratckpt.api import writing as api
    from stratckpt.report.progress import progress_bar
    from stratckpt.report.written import print_written

    asked: Any = form and form.value  # Each function refuses the encodings that it cannot write.
    if not weights:
        if reading != Reading(accept=reading.accept) or edits:
            raise typer.BadParameter("the options for reading and changing a run go with --weights")
        written = api.merge(
            sources, output, form=asked, pretty=pretty, force=force, accept=reading.accept
        )
    elif len(sources) > 1:
        raise typer.BadParameter(f"--weights takes one run, not {len(sources)}")
    else:
        with progress_bar() as progress:
            written = api.merge_weights(
                sources[0],
                output,
                form=asked,
                reading=reading,
                edits=edits,
                force=force,
                progress=progress,
                **resources,
            )
    print_written(written, as_json=output_format is Format.JSON)
