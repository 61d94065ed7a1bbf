"""The functions that write weights, strategies and jobs."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError, require_file_name
from stratckpt.options import Degrees, Edits, Reading, StrPath
from stratckpt.progress import Progress
from stratckpt.results import FormName
from stratckpt.results.written import Resharded, Written
from stratckpt.storage.location import locate
from stratckpt.workflows import command

if TYPE_CHECKING:
    pass


from stratckpt.api import DEFAULTS, SILENT, UNEDITED, locate_all


@command
def reshard(
    run: StrPath,
    output: StrPath | None = None,
    to: StrPath | Degrees | None = None,
    *,
    form: FormName | None = None,
    reading: Reading = DEFAULTS,
    ranks: Collection[int] | None = None,
    counters: Mapping[str, float] | None = None,
    keep_unlisted: bool = False,
    remove_redundancy: bool = False,
    dry_run: bool = False,
    force: bool = False,
    jobs: int | None = None,
    memory: int | None = None,
    scheduler: str | None = None,
    progress: Progress = SILENT,
    devices: int | None = None,
    link: bool = False,
    edits: Edits = UNEDITED,
    model: StrPath | None = None,
    part_size: int | None = None,
    trainer: Literal["graph", "pynative"] | None = None,
    new_batch: int | None = None,
    load_path: StrPath | None = None,
) -> Resharded:
    """Write `run` to the folder `output`, for the strategy `to` or one derived from degrees.

    Without `to`, the layouts stay and only the `form` changes. `memory` is in bytes.
    """
    from stratckpt.launching.target import Writing
    from stratckpt.workflows import reshard as workflow
    from stratckpt.writing.sequence import Execution

    if output is None and not dry_run:
        raise StratckptError("there is no output", hint="name one; only --dry-run needs none")
    writing = Writing(
        to=to,
        form=form,
        devices=devices,
        ranks=ranks,
        counters=counters or {},
        keep_unlisted=keep_unlisted,
        remove_redundancy=remove_redundancy,
        force=force,
        edits=edits,
        model=None if model is None else locate(model),
        part_size=part_size,
        trainer=trainer,
        new_batch=new_batch,
        load_path=None if load_path is None else os.fspath(load_path),
    )
    execution = Execution(Workers(memory, jobs), progress, scheduler, link, dry_run)
    folder = None if output is None else locate(output)
    return workflow.reshard(locate(run), folder, reading, writing, execution)


@command
def derive(
    source: StrPath,
    output: StrPath,
    degrees: Degrees | StrPath,
    *,
    form: Literal["json", "protobuf"] | None = None,
    pretty: bool = False,
    force: bool = False,
    reading: Reading = DEFAULTS,
    devices: int | None = None,
) -> Written:
    """Write the strategy that `source`, a strategy or a run, has under `degrees` or a YAML's."""
    from stratckpt.launching.deriving import derive_strategy
    from stratckpt.workflows.merge import save_strategy

    require_file_name(output)
    derived = derive_strategy(locate(source), reading, degrees, devices)
    written = save_strategy(
        derived.strategy,
        locate(output),
        form,
        pretty=pretty,
        force=force,
        accepted=reading.accepted,
    )
    return replace(written, derivation=derived.derivation)


@command
def convert(
    source: StrPath,
    output: StrPath,
    *,
    form: Literal["json", "protobuf", "ckpt", "safetensors"] | None = None,
    shapes_from: StrPath | None = None,
    pretty: bool = False,
    verify: bool = True,
    force: bool = False,
    jobs: int | None = None,
    memory: int | None = None,
    progress: Progress = SILENT,
    accept: Sequence[str] = (),
) -> Written:
    """Write a strategy, group or weight file, or a folder of them, in its other encoding."""
    from stratckpt.workflows.convert import Converter
    from stratckpt.writing.sequence import Execution

    if not locate(source).is_dir():
        require_file_name(output)
    shapes = None if shapes_from is None else locate(shapes_from)
    execution = Execution(Workers(memory, jobs), progress)
    reading = Reading(verify=verify, accept=accept)
    converter = Converter(form, shapes, pretty, reading, force, execution)
    return converter.convert(locate(source), locate(output))


@command
def merge(
    sources: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    form: Literal["json", "protobuf"] | None = None,
    pretty: bool = False,
    force: bool = False,
    accept: Sequence[str] = (),
) -> Written:
    """Write the strategies of all pipeline stages as one file."""
    from stratckpt.workflows import merge as merging

    require_file_name(output)
    return merging.merge_strategies(
        locate_all(sources),
        locate(output),
        form,
        pretty=pretty,
        force=force,
        accepted=Reading(accept=accept).accepted,
    )


@command
def merge_weights(
    run: StrPath,
    output: StrPath,
    *,
    form: Literal["ckpt", "safetensors"] | None = None,
    reading: Reading = DEFAULTS,
    force: bool = False,
    jobs: int | None = None,
    memory: int | None = None,
    progress: Progress = SILENT,
    edits: Edits = UNEDITED,
) -> Written:
    """Write a run's tensors, whole, to one file."""
    from stratckpt.workflows import merge as merging
    from stratckpt.writing.sequence import Execution

    require_file_name(output)
    execution = Execution(Workers(memory, jobs), progress)
    return merging.merge_weights(
        locate(run), locate(output), form, reading, edits, execution, force=force
    )
