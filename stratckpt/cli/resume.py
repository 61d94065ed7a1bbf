"""`stratckpt resume`."""

from typing import Annotated

import typer

from stratckpt.cli import options
from stratckpt.cli.options import Format, Resources, option, with_groups

_SAVES, _TRAINING = "Finding the save", "Changing the training"


@with_groups(resources=options.resource_options)
def resume(
    job: Annotated[str, typer.Argument(metavar="JOB", help="The job's YAML. It is only read.")],
    *,
    devices: Annotated[int, option("--devices", "How many there are this time.", metavar="N")],
    sources: Annotated[
        list[str] | None,
        option("--from", "A further place to look for saves. Repeatable.", _SAVES, "RUN"),
    ] = None,
    config: Annotated[
        str | None,
        option("--config", "The YAML of saves that have none, if it is not JOB.", _SAVES, "JOB"),
    ] = None,
    step: Annotated[
        str | None,
        option(
            "--step", "Roll back to this global step, and give up later saves.", _TRAINING, "STEP"
        ),
    ] = None,
    skip_batches: Annotated[
        int | None,
        option("--skip-batches", "Pass over the batches that follow the save.", _TRAINING, "N"),
    ] = None,
    new_batch: Annotated[
        int | None, option("--new-batch", "The global batch to go on with.", _TRAINING, "N")
    ] = None,
    accept: options.Accept = None,
    resources: Resources,
    dry_run: Annotated[bool, option("--dry-run", "Say what would be done; write nothing.")] = False,
    output_format: options.FormatOption = Format.TEXT,
) -> None:
    """Prepare a job's next launch, and print the path of the YAML to launch.

    It finds the last sound save under the job's output folder, picks degrees for the devices, and
    reshards if it must. With nothing saved, it gives a first launch. It is safe to repeat, to kill,
    and to run on every node at once. Later restarts keep a rollback, a skip and a new batch.

    `job=$(stratckpt resume job.yaml --devices 64)`
    """
    from stratckpt.api import resuming as api
    from stratckpt.report.console import fields_of, print_json
    from stratckpt.report.progress import progress_bar
    from stratckpt.report.resumed import print_resumed

    with progress_bar() as progress:
        result = api.resume(
            job,
            devices,
            sources=sources or (),
            step=step,
            skip_batches=skip_batches,
            new_batch=new_batch,
            config=config,
            accept=accept or (),
            dry_run=dry_run,
            progress=progress,
            **resources,
        )
    if output_format is Format.JSON:
        print_json(fields_of(result))
    else:
        print_resumed(result)
