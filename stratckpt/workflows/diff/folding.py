"""Thousands of changes as a screenful."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from stratckpt.core import names
from stratckpt.core.patterns import fold
from stratckpt.results.changes import Change
from stratckpt.strategy.files import Operator

_COMING_AND_GOING = ("added", "removed")


def fold_changes(
    changes: Sequence[Change], among: Mapping[str, Collection[str]]
) -> Iterator[Change]:
    """Fold equal changes into patterns. `among` has each subject's names, so a `*` is exact."""
    changes = [_without_detail(change) for change in changes]
    present = set(changes)
    groups: dict[Change, list[str]] = defaultdict(list)
    for change in changes:
        if change.subject == "job":
            yield change
        elif _cause(change, among["parameter"]) not in present:
            groups[replace(change, name="")].append(change.name)
    for change, members in groups.items():
        patterns = fold(members, among[change.subject])
        yield from (replace(change, name=pattern) for pattern in patterns)


def _without_detail(change: Change) -> Change:
    """Drop the layouts of an addition or a removal, so that a whole layer folds into one line."""
    return replace(change, before=None, after=None) if change.kind in _COMING_AND_GOING else change


def _cause(change: Change, parameters: Collection[str]) -> Change | None:
    """The change to a parameter that this one would go along with."""
    if change.subject == "parameter":
        parameter = names.parameter_of(change.name, parameters)
    elif change.kind in (*_COMING_AND_GOING, "moved"):
        parameter = Operator(change.name, 0, ()).parameter
    else:
        return None
    return replace(change, subject="parameter", name=parameter) if parameter else None
