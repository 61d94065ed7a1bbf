"""What the commands do, as functions. Each keyword is the command-line option of that name.

Each imports its own part of the package, so that a quick command starts quickly.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Literal

from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError, require_file_name
from stratckpt.options import Degrees, Edits, Reading, StrPath
from stratckpt.progress import Progress
from stratckpt.results import (
    Candidate,
    FormName,
    Resharded,
    SavedStep,
    Statistics,
    StrategyDiff,
    Summary,
    Validation,
    ValueDiff,
    Written,
)
from stratckpt.storage.location import Location, locate
from stratckpt.workflows import command

if TYPE_CHECKING:
    from stratckpt.workflows.slicing import Run

_DEFAULTS = Reading()
_UNCHANGED = Degrees()
_UNEDITED = Edits()
_SILENT = Progress()


@command
def reshard(
    run: StrPath,
    output: StrPath | None = None,
    to: StrPath | Degrees | None = None,
    *,
    form: FormName | None = None,
    reading: Reading = _DEFAULTS,
    ranks: Collection[int] | None = None,
    counters: Mapping[str, float] | None = None,
    keep_unlisted: bool = False,
    remove_redundancy: bool = False,
    dry_run: bool = False,
    force: bool = False,
    jobs: int | None = None,
    memory: int | None = None,
    scheduler: str | None = None,
    progress: Progress = _SILENT,
    devices: int | None = None,
    link: bool = False,
    edits: Edits = _UNEDITED,
    model: StrPath | None = None,
    part_size: int | None = None,
) -> Resharded:
    """Write `run` to the folder `output`, for the strategy `to` or one derived from degrees.

    Without `to`, the layouts stay and only the `form` changes. `memory` is in bytes.
    """
    from stratckpt.workflows import reshard as workflow
    from stratckpt.writing.sequence import Execution

    if output is None and not dry_run:
        raise StratckptError("there is no output", hint="name one; only --dry-run needs none")
    writing = workflow.Writing(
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
    reading: Reading = _DEFAULTS,
    devices: int | None = None,
) -> Written:
    """Write the strategy that `source`, a strategy or a run, has under `degrees` or a YAML's."""
    from stratckpt.workflows.deriving import derive_strategy
    from stratckpt.workflows.merge import save_strategy

    require_file_name(output)
    derived = derive_strategy(locate(source), reading, degrees, devices)
    written = save_strategy(derived.strategy, locate(output), form, pretty=pretty, force=force)
    return replace(written, derivation=derived.derivation)


@command
def list_degrees(
    source: StrPath,
    devices: int,
    *,
    degrees: Degrees = _UNCHANGED,
    reading: Reading = _DEFAULTS,
) -> list[Candidate]:
    """Every setting for this many devices: those that fit come first, the leanest leading."""
    from stratckpt.jobs.derivation.search import candidates
    from stratckpt.workflows.deriving import Described, deriver_for

    described = Described.read(locate(source), reading)
    described.note_doubt()
    found = candidates(
        deriver_for(described.outline, described.evidence, degrees), devices, degrees
    )
    return sorted(found, key=lambda one: (one.obstacle is not None, one.bytes_per_rank or 0))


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
    progress: Progress = _SILENT,
) -> Written:
    """Write a strategy, group or weight file, or a folder of them, in its other encoding."""
    from stratckpt.workflows.convert import Converter
    from stratckpt.writing.sequence import Execution

    if not locate(source).is_dir():
        require_file_name(output)
    shapes = None if shapes_from is None else locate(shapes_from)
    execution = Execution(Workers(memory, jobs), progress)
    converter = Converter(form, shapes, pretty, Reading(verify=verify), force, execution)
    return converter.convert(locate(source), locate(output))


@command
def merge(
    sources: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    form: Literal["json", "protobuf"] | None = None,
    pretty: bool = False,
    force: bool = False,
) -> Written:
    """Write the strategies of all pipeline stages as one file."""
    from stratckpt.workflows import merge as merging

    require_file_name(output)
    return merging.merge_strategies(
        _paths(sources), locate(output), form, pretty=pretty, force=force
    )


@command
def merge_weights(
    run: StrPath,
    output: StrPath,
    *,
    form: Literal["ckpt", "safetensors"] | None = None,
    reading: Reading = _DEFAULTS,
    force: bool = False,
    jobs: int | None = None,
    memory: int | None = None,
    progress: Progress = _SILENT,
    edits: Edits = _UNEDITED,
) -> Written:
    """Write a run's tensors, whole, to one file."""
    from stratckpt.workflows import merge as merging
    from stratckpt.writing.sequence import Execution

    require_file_name(output)
    execution = Execution(Workers(memory, jobs), progress)
    return merging.merge_weights(
        locate(run), locate(output), form, reading, edits, execution, force=force
    )


@command
def describe(
    source: StrPath,
    *,
    param: str | None = None,
    rank: int | None = None,
    reading: Reading = _DEFAULTS,
    devices: int | None = None,
) -> Summary:
    """What `show` prints. With a glob or a rank, only the tensors meant, with their shards."""
    from stratckpt.workflows.deriving import Described
    from stratckpt.workflows.show import summarise

    return summarise(Described.read(locate(source), reading, devices), locate(source), param, rank)


@command
def list_steps(run: StrPath, *, reading: Reading = _DEFAULTS) -> list[SavedStep]:
    """What `show --steps` prints: every save, the latest first, and whether it is whole."""
    from stratckpt.forms.history import list_saves

    return list_saves(locate(run), reading)


@command
def statistics(
    run: StrPath,
    *,
    param: str | None = None,
    reading: Reading = _DEFAULTS,
    jobs: int | None = None,
    memory: int | None = None,
    progress: Progress = _SILENT,
) -> Statistics:
    """What `show --stats` prints: each tensor's range, norm, and NaN and infinity counts."""
    from stratckpt.workflows.statistics import statistics

    return statistics(locate(run), param, reading, Workers(memory, jobs), progress)


@command
def open(run: StrPath, *, reading: Reading = _DEFAULTS) -> "Run":
    """A read-only mapping from names to tensors, which are sliced as numpy arrays."""
    from stratckpt.workflows.slicing import open_for_slicing

    return open_for_slicing(locate(run), reading)


@command
def validate(
    paths: StrPath | Sequence[StrPath],
    *,
    devices: int | None = None,
    deep: bool = False,
    strict: bool = False,
    select: Sequence[str] = (),
    ignore: Sequence[str] = (),
    reading: Reading = _DEFAULTS,
    jobs: int | None = None,
    memory: int | None = None,
    progress: Progress = _SILENT,
) -> Validation:
    """Check files, folders and runs. A corrupt file is a finding, and a missing one an error."""
    from stratckpt.workflows.validate.validator import Validator

    validator = Validator(devices, deep, reading, Workers(memory, jobs), progress)
    return validator.validate(_paths(paths), select, ignore, strict=strict)


@command
def diff(
    a: StrPath,
    b: StrPath,
    *,
    param: str | None = None,
    reading_a: Reading = _DEFAULTS,
    reading_b: Reading = _DEFAULTS,
    devices: int | None = None,
) -> StrategyDiff:
    """How two jobs' strategies differ in meaning, and whether `a`'s weights can serve `b`."""
    from stratckpt.workflows.diff.jobs import compare_jobs

    return compare_jobs((locate(a), reading_a), (locate(b), reading_b), param, devices)


@command
def diff_values(
    a: StrPath,
    b: StrPath,
    *,
    param: str | None = None,
    atol: float = 0,
    rtol: float = 0,
    reading_a: Reading = _DEFAULTS,
    reading_b: Reading = _DEFAULTS,
    jobs: int | None = None,
    memory: int | None = None,
    progress: Progress = _SILENT,
) -> ValueDiff:
    """Compare two runs' tensors, however they are sharded. Without a tolerance, bit for bit."""
    from stratckpt.workflows.diff.values import Tolerance, compare_values

    tolerance, workers = Tolerance(atol, rtol), Workers(memory, jobs)
    return compare_values(
        (locate(a), reading_a), (locate(b), reading_b), param, tolerance, workers, progress
    )


def _paths(paths: StrPath | Sequence[StrPath]) -> list[Location]:
    if not paths:
        raise StratckptError("no paths were given")
    return (
        [locate(paths)] if isinstance(paths, str | PathLike) else [locate(path) for path in paths]
    )
