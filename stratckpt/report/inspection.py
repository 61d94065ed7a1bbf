"""`show --stats` and `show --steps`."""

from collections.abc import Iterable, Sequence
from math import ceil, isfinite

from stratckpt.report.console import say, say_table
from stratckpt.results.saves import Diagnosis, MeasuredStep, SavedStep, Statistics
from stratckpt.text import byte_size, counted, some

_BARS = "▁▂▃▄▅▆▇█"
_NOT_FINITE = "!"
_PLOT_COLUMNS = 40
_JUMPS_SHOWN = 8


def print_steps(steps: Sequence[SavedStep]) -> None:
    def cells(one: SavedStep) -> list[object]:
        degrees = one.setting.degrees if one.setting else "-"
        return [one.form, degrees, byte_size(one.bytes), _state(one)]

    _print_saves(steps, ("form", "degrees", "size", "state"), map(cells, steps))


def print_diagnosis(diagnosis: Diagnosis) -> None:
    def cells(one: MeasuredStep) -> list[object]:
        values = "-" if one.finite is None else "finite" if one.finite else "NOT FINITE"
        return ["-" if one.norm is None else f"{one.norm:.6g}", values, _state(one)]

    steps = diagnosis.steps
    _print_saves(steps, ("norm", "values", "state"), map(cells, steps))
    say()
    _print_trend([x for x in reversed(steps) if x.finite is not None and not x.abandoned])
    for jump in diagnosis.jumps[:_JUMPS_SHOWN]:
        where = "" if jump.global_step is None else f" at global step {jump.global_step}"
        change = f"from {_figure(jump.before)} to {_figure(jump.after)}"
        say((f"jump{where}", "bold yellow"), f": the norm of {jump.tensor} went {change}")
    if more := len(diagnosis.jumps[_JUMPS_SHOWN:]):
        say(f"and {counted(more, 'more jump')}, which --format json lists")
    if bad := diagnosis.first_bad:
        where = f"global step {bad.global_step}" if bad.global_step else bad.name
        say((f"first NaN or infinity at {where}", "bold red"), f": {some(bad.tensors)}")
    else:
        read = sum(one.finite is not None for one in steps)
        say(("all finite", "bold green"), f": {counted(read, 'save')}")


def print_statistics(statistics: Statistics) -> None:
    rows = (
        (one.name, *map(_figure, (one.min, one.max, one.mean, one.norm)), one.nan, one.inf)
        for one in statistics.tensors
    )
    say_table(("tensor", "min", "max", "mean", "norm", "NaN", "Inf"), rows)
    step = f" at step {statistics.step}" if statistics.step else ""
    if odd := statistics.contradicted:
        say(
            ("copies differ", "bold red"),
            f": the strategy says that ranks hold the same {some(odd, 2)}. The figures are the "
            "lowest rank's; `stratckpt validate --deep` says more",
        )
    if diverged := [one.name for one in statistics.tensors if one.nan or one.inf]:
        count = counted(len(diverged), "tensor")
        say((f"NaN or infinity in {count}{step}", "bold red"), f": {some(diverged, 2)}")
    else:
        say(("all finite", "bold green"), f": {counted(len(statistics.tensors), 'tensor')}{step}")


def _print_saves(
    steps: Sequence[SavedStep], header: Sequence[str], cells: Iterable[Sequence[object]]
) -> None:
    """A row for each save, with a mark on the one that commands take."""
    has_launches = any(one.launch for one in steps)

    def origin(one: SavedStep) -> object:
        return one.restart if not has_launches else one.launch or "by hand"

    rows = (
        ("*" * one.taken, _figure(one.global_step), one.step or "-", origin(one), *rest)
        for one, rest in zip(steps, cells, strict=True)
    )
    say_table(("", "global step", "step", "launch" if has_launches else "restart", *header), rows)


def _state(one: SavedStep) -> str:
    words = ["whole" if one.whole else "not whole"]
    flags = {"a copy": one.copy, "abandoned": one.abandoned and one.whole, "taken": one.taken}
    words += [word for word, is_so in flags.items() if is_so]
    return ", ".join(words) + (f": {one.reason}" if one.reason else "")


def _print_trend(steps: Sequence[MeasuredStep]) -> None:
    """Plot the norm, the earliest save first. A column for several saves shows the worst."""
    norms = [one.norm for one in steps if one.finite and one.norm and isfinite(one.norm)]
    if len(steps) < 2 or not norms:
        return
    low, high, width = min(norms), max(norms), ceil(len(steps) / _PLOT_COLUMNS)

    def bar(column: Sequence[MeasuredStep]) -> str:
        if not all(one.finite for one in column):
            return _NOT_FINITE
        norm = min(max(low, *(one.norm or 0 for one in column)), high)
        return _BARS[round((norm - low) / (high - low or 1) * (len(_BARS) - 1))]

    plot = "".join(bar(steps[at : at + width]) for at in range(0, len(steps), width))
    first, last = (one.global_step or one.step or "-" for one in (steps[0], steps[-1]))
    say(f"norm from step {first} to {last}: ", (plot, "cyan"), f" ({low:.6g} to {high:.6g})")


def _figure(value: float | None) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"
