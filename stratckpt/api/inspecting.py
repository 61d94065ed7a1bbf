"""The functions that describe, check and compare without writing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from stratckpt.checkpoint.workers import Workers
from stratckpt.options import Reading, StrPath
from stratckpt.progress import Progress
from stratckpt.results.changes import StrategyDiff
from stratckpt.results.summary import Summary
from stratckpt.results.validation import Validation
from stratckpt.storage.location import locate
from stratckpt.workflows import command

if TYPE_CHECKING:
    from stratckpt.workflows.slicing import Run


from stratckpt.api import DEFAULTS, SILENT, locate_all


@command
def describe(
    source: StrPath,
    *,
    param: str | None = None,
    rank: int | None = None,
    reading: Reading = DEFAULTS,
    devices: int | None = None,
) -> Summary:
    """What `show` prints. With a glob or a rank, only the tensors meant, with their shards."""
    from stratckpt.launching.described import Described
    from stratckpt.workflows.show import summarise

    return summarise(Described.read(locate(source), reading, devices), locate(source), param, rank)


@command
def open(run: StrPath, *, reading: Reading = DEFAULTS) -> "Run":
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
    reading: Reading = DEFAULTS,
    jobs: int | None = None,
    memory: int | None = None,
    progress: Progress = SILENT,
    resumes: StrPath | None = None,
) -> Validation:
    """Check files, folders and runs. A corrupt file is a finding, and a missing one an error."""
    from stratckpt.validation.validator import Validator

    run = None if resumes is None else locate(resumes)
    validator = Validator(devices, deep, reading, Workers(memory, jobs), progress, run)
    return validator.validate(locate_all(paths), select, ignore, strict=strict)


@command
def diff(
    a: StrPath,
    b: StrPath,
    *,
    param: str | None = None,
    reading_a: Reading = DEFAULTS,
    reading_b: Reading = DEFAULTS,
    devices: int | None = None,
) -> StrategyDiff:
    """How two jobs' strategies differ in meaning, and whether `a`'s weights can serve `b`."""
    from stratckpt.workflows.diff.jobs import compare_jobs

    return compare_jobs((locate(a), reading_a), (locate(b), reading_b), param, devices)
