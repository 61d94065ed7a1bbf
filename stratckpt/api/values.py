"""The function that compares two runs' values."""

from typing import Literal

from stratckpt.api import DEFAULTS, SILENT
from stratckpt.checkpoint.workers import Workers
from stratckpt.options import Reading, StrPath
from stratckpt.progress import Progress
from stratckpt.results.values import ValueDiff
from stratckpt.storage.location import locate
from stratckpt.workflows import command


@command
def diff_values(
    a: StrPath,
    b: StrPath,
    *,
    param: str | None = None,
    atol: float = 0,
    rtol: float = 0,
    sort: Literal["name", "change"] = "name",
    reading_a: Reading = DEFAULTS,
    reading_b: Reading = DEFAULTS,
    jobs: int | None = None,
    memory: int | None = None,
    progress: Progress = SILENT,
) -> ValueDiff:
    """Compare two runs' tensors, however they are sharded. Without a tolerance, bit for bit.

    With one, values are compared whatever their types. `sort="change"` lists first the tensors
    that moved furthest, relative to their norm in `a`.
    """
    from stratckpt.workflows.diff.values import Tolerance, compare_values

    tolerance, workers = Tolerance(atol, rtol), Workers(memory, jobs)
    sides = (locate(a), reading_a), (locate(b), reading_b)
    return compare_values(*sides, param, tolerance, workers, progress, by_change=sort == "change")
