"""Differences between strategies, and between values."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from stratckpt.report.console import Part, say, say_lines
from stratckpt.results.changes import Change, StrategyDiff
from stratckpt.results.values import ValueDiff
from stratckpt.text import byte_size, counted

_SIGNS = {"added": ("+ ", "green"), "removed": ("- ", "red")}
_LABELS = {
    "moved": "stage ",
    "optimizer": "optimizer shards ",
    "manual": "manual split ",
    "shape": "shape ",
}
_VERDICTS = {
    "loads": ("loads as it is", "bold green"),
    "reshard": ("needs a reshard", "bold yellow"),
    "unknown": ("unknown", "bold yellow"),
    "incompatible": ("cannot be resharded", "bold red"),
}


def print_strategy_diff(diff: StrategyDiff, *, verbose: bool) -> None:
    say_lines(_lines(diff.changes if verbose else diff.folded))
    if diff.changes:
        counts: Counter[str] = Counter(
            subject for subject, _ in {(c.subject, c.name) for c in diff.changes}
        )
        words = {"parameter": "layout", "operator": "operator"}
        totals = [counted(counts[key], word) for key, word in words.items() if counts[key]]
        unfold = "; --verbose lists each" * (not verbose and len(diff.folded) < len(diff.changes))
        say_lines([[], [f"changed: {' and '.join(totals)}{unfold}"]] if totals else [])
    else:
        say(
            "no differences in names, shapes or layouts" if diff.values_unread else "no differences"
        )
    words_for, style = _VERDICTS[diff.verdict]
    size = "" if diff.reshard_bytes is None else f" ({byte_size(diff.reshard_bytes)} to write)"
    say((words_for, style), f"{size}: {diff.reason}")
    if diff.values_unread:
        say(("the values were not compared; --values does that", "dim"))


def print_value_diff(diff: ValueDiff) -> None:
    say_lines([(one.name, "bold"), f": {one.detail}"] for one in diff.differences)
    compared = f"{counted(diff.tensors, 'tensor')}, {byte_size(diff.bytes)}"
    if diff.equal:
        say(("equal", "bold green"), f": {compared}")
    else:
        count = len({one.name for one in diff.differences})
        say((f"different: {counted(count, 'tensor')}", "bold red"), f" (compared {compared})")


def _lines(changes: Sequence[Change]) -> Iterator[list[Part]]:
    for stage, in_stage in groupby(changes, key=lambda change: change.stage):
        if stage is None:
            for change in in_stage:
                yield [(f"{change.kind}: ", "bold"), f"{change.before} → {change.after}"]
            continue
        yield [(f"stage {stage}", "bold underline")]
        for subject, found in groupby(in_stage, key=lambda change: change.subject):
            yield [(f"  {subject}s", "dim")]
            yield from (["  ", *_described(change)] for change in found)


def _described(change: Change) -> list[Part]:
    if sign := _SIGNS.get(change.kind):
        detail = change.before or change.after
        return [sign, change.name, f": {change.kind}", f" ({detail})" if detail else ""]
    sides: list[Part] = [(change.before or "", "red"), " → ", (change.after or "", "green")]
    return [("~ ", "yellow"), change.name, f": {_LABELS.get(change.kind, '')}", *sides]
