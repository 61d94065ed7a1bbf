"""`stratckpt reshard`."""

import json
import re
from dataclasses import replace
from enum import Enum
from typing import Annotated

import typer

from stratckpt.cli import options
from stratckpt.cli.edits import edit_options
from stratckpt.cli.options import RESOURCES, TARGET, Format, Resources, option, with_groups
from stratckpt.core.limits import MAX_DEVICES
from stratckpt.errors import StratckptError
from stratckpt.options import YAML_SUFFIXES, Degrees, Edits, Reading

_OUTPUT = "Writing"


class FormChoice(str, Enum):
    CKPT = "ckpt"
    SAFETENSORS = "safetensors"
    UNIFIED = "unified"
    CHECKPOINT2 = "checkpoint2"
    HUGGINGFACE = "huggingface"
    PEFT = "peft"


class TrainerChoice(str, Enum):
    GRAPH = "graph"
    PYNATIVE = "pynative"


def target_options(
    to: Annotated[
        str | None, option("--to", "The new job's YAML or strategy.", TARGET, "JOB")
    ] = None,
    dp: Annotated[int | None, option("--dp", "Data-parallel degree.", TARGET, "N")] = None,
    mp: Annotated[int | None, option("--mp", "Model-parallel degree.", TARGET, "N")] = None,
    pp: Annotated[int | None, option("--pp", "Pipeline stages.", TARGET, "N")] = None,
    ep: Annotated[int | None, option("--ep", "Expert-parallel degree.", TARGET, "N")] = None,
    cp: Annotated[int | None, option("--cp", "Context-parallel degree.", TARGET, "N")] = None,
    interleave: Annotated[
        int | None, option("--interleave", "Chunks of layers per stage.", TARGET, "N")
    ] = None,
    offset: Annotated[
        str | None,
        option("--offset", "Layers to add to each stage, as in the YAML: [1,-1].", TARGET, "LIST"),
    ] = None,
    stage_layers: Annotated[
        str | None, option("--stage-layers", "Layers per stage, as in 3,4,4,5.", TARGET, "LIST")
    ] = None,
    opt_shard: options.OptShard = None,
    opt_exclude: options.OptExclude = None,
    opt_threshold: options.OptThreshold = None,
    like: options.Like = None,
) -> str | Degrees | None:
    if stage_layers is not None and not re.fullmatch(r" *\d{1,9} *(, *\d{1,9} *)*", stage_layers):
        raise typer.BadParameter("expected counts, as in 3,4,4,5", param_hint="--stage-layers")
    layers = tuple(map(int, stage_layers.split(","))) if stage_layers else ()
    degrees = options.optimizer_options(opt_shard, opt_exclude, opt_threshold, like)
    degrees = replace(
        degrees, dp=dp, mp=mp, pp=pp, ep=ep, cp=cp, interleave=interleave, stage_layers=layers
    )
    try:
        degrees = degrees if offset is None else replace(degrees, offset=json.loads(offset))
    except (ValueError, RecursionError):
        raise typer.BadParameter("expected a list, as in [1,-1]", param_hint="--offset") from None
    if degrees == Degrees():
        return to
    if to is not None:
        raise typer.BadParameter("give it or degrees such as --mp, not both", param_hint="--to")
    return degrees


def counter_options(
    global_batch_size: Annotated[
        int | None,
        option(
            "--global-batch-size",
            "The source job's global batch size, if the run does not store it.",
            _OUTPUT,
            "N",
        ),
    ] = None,
    counter: Annotated[
        list[str] | None,
        option(
            "--counter",
            "Any other counter that the run does not store. Repeatable.",
            _OUTPUT,
            "NAME=VALUE",
        ),
    ] = None,
) -> dict[str, float]:
    try:
        given = {name: float(value) for name, value in (text.split("=") for text in counter or ())}
    except ValueError:
        raise typer.BadParameter("expected NAME=NUMBER", param_hint="--counter") from None
    return given if global_batch_size is None else {**given, "global_batch_size": global_batch_size}


@with_groups(
    target=target_options,
    reading=options.reading_options,
    edits=edit_options,
    counters=counter_options,
    resources=options.resource_options,
)
def reshard(
    source: Annotated[
        str, typer.Argument(metavar="RUN", help="A run; or a strategy or a job, without weights.")
    ],
    *,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="The folder to write, or the file for a strategy. Only --dry-run needs none.",
        ),
    ] = None,
    target: str | Degrees | None,
    reading: Reading,
    edits: Edits,
    counters: dict[str, float],
    resources: Resources,
    form: Annotated[
        FormChoice | None,
        option("--as", "The output's form. Default: the job's, or else the source's.", _OUTPUT),
    ] = None,
    model: Annotated[
        str | None,
        option(
            "--model",
            "With --as huggingface, the model folder or config.json that gives the sizes, and "
            "the tokenizer to copy.",
            _OUTPUT,
            "HF_DIR",
        ),
    ] = None,
    part_size: Annotated[
        str | None,
        option(
            "--part-size", "The size of a part. Default: 5GB, or 3GiB if unified.", _OUTPUT, "SIZE"
        ),
    ] = None,
    keep_unlisted: Annotated[
        bool,
        option(
            "--keep-unlisted",
            "Write tensors that the target's strategy does not list, whole, to every rank.",
            _OUTPUT,
        ),
    ] = False,
    remove_redundancy: Annotated[
        bool,
        option(
            "--remove-redundancy",
            "With --as checkpoint2, store each shard once, not on every replica.",
            _OUTPUT,
        ),
    ] = False,
    ranks: Annotated[
        str | None, option("--ranks", "Write only these ranks, as in 0-7,16.", RESOURCES, "LIST")
    ] = None,
    scheduler: Annotated[
        str | None, option("--scheduler", "Do the work on this Dask cluster.", RESOURCES, "ADDRESS")
    ] = None,
    link: Annotated[
        bool, option("--link", "Store equal rank files once, as hard links.", _OUTPUT)
    ] = False,
    devices: Annotated[
        int | None,
        option("--devices", "The number of devices. Alone, it picks the degrees too.", TARGET, "N"),
    ] = None,
    trainer: Annotated[
        TrainerChoice | None,
        option("--trainer", "Write the job, and its weights, for this trainer.", TARGET),
    ] = None,
    new_batch: options.NewBatch = None,
    load_path: Annotated[
        str | None,
        option("--load-path", "Where the job will see the output, if elsewhere.", _OUTPUT, "DIR"),
    ] = None,
    dry_run: Annotated[bool, option("--dry-run", "Print the plan, and write nothing.")] = False,
    force: options.Force = False,
    output_format: options.FormatOption = Format.TEXT,
) -> None:
    """Rewrite a run's weights for other devices.

    The target is a job's YAML or strategy (--to), or degrees; a degree that is left out stays as
    it is. Given a strategy instead of a run, this writes the target's strategy. Given a YAML, and
    an output named .yaml, it rewrites the job alone.
    After an interruption, the same command carries on.

    `stratckpt reshard output --dp 4 --mp 2 --pp 3 -o resumed`
    """
    from stratckpt.api import writing as api
    from stratckpt.forms.registry import is_strategy_alone
    from stratckpt.report.console import fields_of, print_json
    from stratckpt.report.progress import progress_bar
    from stratckpt.report.reshard import print_resharded
    from stratckpt.report.written import print_written
    from stratckpt.storage.location import locate

    as_json = output_format is Format.JSON
    if locate(source).suffix in YAML_SUFFIXES and output and locate(output).suffix in YAML_SUFFIXES:
        from stratckpt.api.resuming import rewrite_job

        if isinstance(target, str) or form or ranks or dry_run:
            message = "a job alone is rewritten for degrees, --devices or --trainer"
            raise StratckptError(message, hint="leave out --to, --as, --ranks and --dry-run")
        written = rewrite_job(
            source,
            output,
            target or Degrees(),
            devices=devices,
            trainer=trainer.value if trainer else None,
            new_batch=new_batch,
            accept=reading.accept,
            force=force,
        )
        print_written(written, as_json=as_json)
        return
    if is_strategy_alone(locate(source)):
        if (target is None and devices is None) or form or ranks or dry_run:
            raise StratckptError(
                "this is a strategy without weights, so only another strategy can be derived",
                where=source,
                hint="give the run; or --to JOB or degrees such as --mp 2, without --as, --ranks "
                "or --dry-run",
            )
        if output is None:
            raise StratckptError("there is no output", hint="name a file with -o")
        written = api.derive(
            source, output, target or Degrees(), force=force, reading=reading, devices=devices
        )
        print_written(written, as_json=as_json)
        return
    with progress_bar() as progress:
        result = api.reshard(
            source,
            output,
            target,
            form=form.value if form else None,
            reading=reading,
            ranks=None if ranks is None else parse_ranks(ranks),
            counters=counters,
            keep_unlisted=keep_unlisted,
            remove_redundancy=remove_redundancy,
            dry_run=dry_run,
            force=force,
            scheduler=scheduler,
            devices=devices,
            trainer=trainer.value if trainer else None,
            new_batch=new_batch,
            load_path=load_path,
            link=link,
            edits=edits,
            model=model,
            part_size=None if part_size is None else options.parse_size(part_size, "--part-size"),
            progress=progress,
            **resources,
        )
    if as_json:
        print_json(fields_of(result, "bytes"))
    else:
        print_resharded(result)


def parse_ranks(text: str) -> set[int]:
    """
    >>> sorted(parse_ranks("0-2, 8"))
    [0, 1, 2, 8]
    """
    ranks: set[int] = set()
    for word in text.split(","):
        span = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word.strip())
        first, last = (int(span[1]), int(span[2] or span[1])) if span else (1, 0)
        if not first <= last < MAX_DEVICES:
            raise typer.BadParameter(f"{word!r} is not a rank or a range", param_hint="--ranks")
        ranks.update(range(first, last + 1))
    return ranks
