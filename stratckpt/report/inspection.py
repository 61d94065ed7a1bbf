"""`show --stats` and `show --steps`."""

from stratckpt.report.console import say, say_table
from stratckpt.results import Statistics
from stratckpt.text import counted, some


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
