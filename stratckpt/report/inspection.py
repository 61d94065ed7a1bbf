"""`show --stats` and `show --steps`."""

from collections.abc import Sequence

from stratckpt.report.console import say, say_table
from stratckpt.results.saves import SavedStep, Statistics
from stratckpt.text import counted, some


def print_steps(steps: Sequence[SavedStep]) -> None:
    def state(one: SavedStep) -> str:
        return ("whole" if one.whole else "not whole") + (f": {one.reason}" if one.reason else "")

    rows = [(one.step or "-", one.restart, _figure(one.global_step), state(one)) for one in steps]
    say_table(("step", "restart", "global step", "state"), rows)


def print_statistics(statistics: Statistics) -> None:
    rows = (
        (one.name, *map(_figure, (one.min, one.max, one.mean, one.norm)), one.nan, one.inf)
        for one in statistics.tensors
    )
    say_table(("tensor", "min", "max", "mean", "norm", "NaN", "Inf"), rows)
    step = f" at step {statistics.step}" if statistics.step else ""
    if diverged := [one.name for one in statistics.tensors if one.nan or one.inf]:
        count = counted(len(diverged), "tensor")
        say((f"NaN or infinity in {count}{step}", "bold red"), f": {some(diverged, 2)}")
    else:
        say(("all finite", "bold green"), f": {counted(len(statistics.tensors), 'tensor')}{step}")


def _figure(value: float | None) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"
