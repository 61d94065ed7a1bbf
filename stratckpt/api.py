"""What the commands do, as functions. Each keyword is the command-line option of that name.

Each imports its own part of the package, so that a quick command starts quickly.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Literal

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError, as_stratckpt_error
from stratckpt.forms.opening import open_run
from stratckpt.options import Degrees, Reading, StrPath
from stratckpt.progress import Progress
from stratckpt.results import (
    Candidate,
    Derivation,
    Form,
    Resharded,
    StrategyDiff,
    Summary,
    Validation,
    ValueDiff,
    Written,
)
from stratckpt.strategy.loading import load_strategy
from stratckpt.strategy.model import Strategy

_DEFAULTS = Reading()
_UNCHANGED = Degrees()
_SILENT = Progress()


@as_stratckpt_error()
def reshard(
    run: StrPath,
    output: StrPath,
    to: StrPath | Degrees | None = None,
    *,
    form: Form | None = None,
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
) -> Resharded:
    """Write `run` to the folder `output`, for the strategy `to` or one derived from degrees.

    Without `to`, the layouts stay and only the `form` changes. `memory` is in bytes.
    """
    from stratckpt.workflows import reshard as job

    if to is None and form is None:
        raise StratckptError(
            "there is no target", hint="give --to STRATEGY, degrees such as --mp 2, or --as"
        )
    writing = job.Writing(
        form, ranks, counters or {}, keep_unlisted, remove_redundancy, scheduler, dry_run, force
    )
    workers = Workers.within(memory, jobs)
    # A cluster's workers start in folders of their own.
    path = Path(run).absolute() if scheduler else Path(run)
    source = open_run(path, reading, in_part=ranks is not None)
    target, derivation = _target(source, to)
    result = job.reshard(source, target, Path(output), reading, writing, workers, progress)
    return replace(result, derivation=derivation)


@as_stratckpt_error()
def derive(
    source: StrPath,
    output: StrPath,
    degrees: Degrees,
    *,
    form: Literal["json", "protobuf"] | None = None,
    pretty: bool = False,
    force: bool = False,
) -> Written:
    """Write the strategy that the job of `source`, a strategy or a run, has under `degrees`."""
    from stratckpt.jobs.derivation.derive import Deriver
    from stratckpt.workflows import merge as merging

    strategy, derivation = Deriver(Outline.read(Path(source)), degrees.like).derive(degrees)
    inputs = [Path(path) for path in (source, degrees.like) if path]
    written = merging.save_strategy(
        strategy, Path(output), form, pretty=pretty, force=force, sources=inputs
    )
    return replace(written, derivation=derivation)


@as_stratckpt_error()
def list_degrees(
    source: StrPath,
    devices: int,
    *,
    degrees: Degrees = _UNCHANGED,
    reading: Reading = _DEFAULTS,
) -> list[Candidate]:
    """Every setting for this many devices: those that fit come first, the leanest leading."""
    from stratckpt.jobs.derivation.derive import Deriver

    deriver = Deriver(Outline.read(Path(source), reading), degrees.like)
    found = deriver.candidates(devices, degrees)
    return sorted(found, key=lambda one: (one.obstacle is not None, one.bytes_per_rank or 0))


@as_stratckpt_error()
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

    shapes = None if shapes_from is None else Path(shapes_from)
    workers = Workers.within(memory, jobs)
    converter = Converter(form, shapes, pretty, verify, force, workers, progress)
    return converter.convert(Path(source), Path(output))


@as_stratckpt_error()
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

    return merging.merge_strategies(_paths(sources), Path(output), form, pretty=pretty, force=force)


@as_stratckpt_error()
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
) -> Written:
    """Write a run's tensors, whole, to one file."""
    from stratckpt.workflows import merge as merging

    workers = Workers.within(memory, jobs)
    return merging.merge_weights(
        Path(run), Path(output), form, reading, workers, progress, force=force
    )


@as_stratckpt_error()
def describe(
    source: StrPath,
    *,
    param: str | None = None,
    rank: int | None = None,
    reading: Reading = _DEFAULTS,
) -> Summary:
    """What `show` prints. With a glob or a rank, only the tensors meant, with their shards."""
    from stratckpt.workflows.show import summarise

    return summarise(Outline.read(Path(source), reading), Path(source), param, rank)


@as_stratckpt_error()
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

    validator = Validator(devices, deep, reading, Workers.within(memory, jobs), progress)
    return validator.validate(_paths(paths), select, ignore, strict=strict)


@as_stratckpt_error()
def diff(
    a: StrPath,
    b: StrPath,
    *,
    param: str | None = None,
    reading_a: Reading = _DEFAULTS,
    reading_b: Reading = _DEFAULTS,
) -> StrategyDiff:
    """How two jobs' strategies differ in meaning, and whether `a`'s weights can serve `b`."""
    from stratckpt.workflows.diff.strategies import compare_strategies

    before, after = Outline.read(Path(a), reading_a), Outline.read(Path(b), reading_b)
    return compare_strategies(before, after, param)


@as_stratckpt_error()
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

    tolerance, workers = Tolerance(atol, rtol), Workers.within(memory, jobs)
    return compare_values(
        (Path(a), reading_a), (Path(b), reading_b), param, tolerance, workers, progress
    )


def _paths(paths: StrPath | Sequence[StrPath]) -> list[Path]:
    if not paths:
        raise StratckptError("no paths were given")
    return [Path(paths)] if isinstance(paths, str | PathLike) else [Path(path) for path in paths]


def _target(
    source: Checkpoint, to: StrPath | Degrees | None
) -> tuple[Strategy | None, Derivation | None]:
    if to is None:
        return None, None
    if not isinstance(to, Degrees):
        return load_strategy(Path(to)).require_whole(), None
    from stratckpt.jobs.derivation.derive import Deriver

    outline = Outline.of(source)
    if source.unseen.keys() - outline.shapes.keys():
        raise StratckptError(
            "this machine cannot see every tensor's shape, so it might derive another target",
            where=source.path,
            hint="derive it once, with `stratckpt reshard STRATEGY -o FILE …`, and give --to FILE",
        )
    return Deriver(outline, to.like).derive(to)
