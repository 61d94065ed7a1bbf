"""Sorting ranks' files into the launches that wrote them.

A launch that finds its prefix taken adds a restart number to it. Each rank looks only in its own
folder, so the numbers of one launch differ where the job has grown:

    rank 0   m_rank_0-1_50   m_rank_0_1-1_50      two launches
    rank 4                   m_rank_4-1_50        the second launch, and its first here
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cmp_to_key
from itertools import groupby
from math import inf
from typing import NamedTuple

from stratckpt.checkpoint.model import Step
from stratckpt.findings import FormatError, Problem
from stratckpt.forms.saves import FileGroup, FileName
from stratckpt.forms.stored import Position, position_in
from stratckpt.storage.location import Location
from stratckpt.weights.files import WeightIndexer


class LaunchFiles(NamedTuple):
    groups: Sequence[FileGroup]
    """Its saves, the newest first."""
    doubt: Problem | None = None
    """Set if it cannot be told from another run in the same folder."""


class _Key(NamedTuple):
    """A launch, as one rank's names show it."""

    prefix: str | None
    """None for files without a step."""
    restart: int


_Names = dict[_Key, dict[Step | None, list[str]]]
"""One rank's file names."""


def by_launch(
    folders: Mapping[int, Location],
    names: Mapping[int, Sequence[str]],
    last_file: Callable[[], FileName | None],
) -> list[LaunchFiles]:
    """Group each rank's names, the first launch first. `last_file` is the newest, if known."""
    named = {rank: _sorted_out(found) for rank, found in sorted(names.items()) if found}
    lowest = min(named)
    has_prefixes = len({key.prefix for key in named[lowest]} - {None}) > 1
    launches: dict[_Key, dict[Step | None, dict[int, list[str]]]]
    launches = defaultdict(lambda: defaultdict(dict))
    matched: dict[object, _Key] = {}
    for rank, own in named.items():
        for key, steps in own.items():
            if own.keys() != named[lowest].keys():
                # Ranks that joined and left together have the same names, so one stands for all.
                alike = frozenset(own), key, frozenset(steps)
                if alike not in matched:
                    matched[alike] = _launch_of(key, rank, lowest, named, folders)
                key = matched[alike]
            if key.prefix and not has_prefixes:  # Then a stray prefix shows as a mixed save.
                key = key._replace(prefix="")
            for step, found in steps.items():
                launches[key][step].setdefault(rank, []).extend(found)
    groups = {
        key: _newest_first(
            [FileGroup(x, key.restart, steps[x], folders) for x in _descending(steps)]
        )
        for key, steps in launches.items()
    }
    if len({key.prefix for key in groups}) == 1:
        return [LaunchFiles(groups[key]) for key in sorted(groups)]
    return _in_order(groups, last_file(), has_prefixes=has_prefixes)


def position_of(group: FileGroup, indexer: WeightIndexer) -> Position:
    """The position by the counters in the first of a save's files that can be read."""
    *others, last = group.names
    for rank in others:
        with suppress(FormatError, FileNotFoundError):
            return position_in(indexer(group.folders[rank] / group.names[rank][0]), group.step)
    return position_in(indexer(group.folders[last] / group.names[last][0]), group.step)


def _sorted_out(names: Sequence[str]) -> _Names:
    found: dict[tuple[str | None, int], dict[Step | None, list[str]]] = defaultdict(dict)
    for name in names:
        prefix, rank, restart, step = FileName.of_stem(name.rpartition(".")[0])
        # Without "rank_N", a prefix ends in the rank, and so says nothing of the launch.
        key = None if step is None else "" if rank is None else prefix, restart
        found[key].setdefault(step, []).append(name)
    return {_Key(*key): steps for key, steps in found.items()}


def _descending(steps: Mapping[Step | None, object]) -> list[Step | None]:
    return sorted(steps, key=lambda step: step or (-1, -1), reverse=True)


def _newest_first(by_name: Sequence[FileGroup]) -> list[FileGroup]:
    """Put one launch's saves in their true order.

    A name's second number counts from the launch's start, modulo the length of an epoch. So after a
    resume in mid-epoch it wraps around within each later epoch, and only counters show where.
    """
    indexer, ordered = WeightIndexer(), []

    def done(group: FileGroup) -> float:
        with suppress(FormatError, FileNotFoundError):
            return position_of(group, indexer).global_step or 0
        return inf  # It is most likely the one that was being written.

    for epoch, found in groupby(by_name, key=lambda group: group.step.epoch if group.step else 0):
        saves = list(found)
        if epoch > 1 and len(saves) > 1:
            first = done(saves[0])
            if first == inf or first < done(saves[-1]):
                saves.sort(key=done, reverse=True)
        ordered += saves
    return ordered


def _launch_of(
    key: _Key, rank: int, lowest: int, named: Mapping[int, _Names], folders: Mapping[int, Location]
) -> _Key:
    """The lowest rank's key for one of a rank's launches: the one whose counters it shares."""

    def position(of_rank: int, launch: _Key, step: Step | None) -> Position | None:
        group = FileGroup(step, 0, {of_rank: named[of_rank][launch][step]}, folders)
        with suppress(FormatError, FileNotFoundError):
            return position_of(group, WeightIndexer())
        return None

    rivals = sorted(other for other in named[lowest] if other.prefix == key.prefix)
    for other in sorted(rivals, key=lambda other: other != key):
        for step in _descending(named[rank][key]):
            if step in named[lowest][other]:
                mine, theirs = position(rank, key, step), position(lowest, other, step)
                if mine and mine == theirs and (mine.is_counted or other == key):
                    return other
                if mine and theirs:
                    break
    return key


def _in_order(
    groups: Mapping[_Key, list[FileGroup]], last: FileName | None, *, has_prefixes: bool
) -> list[LaunchFiles]:
    """Order launches whose prefixes differ, by how far each had come."""
    indexer, by_position = WeightIndexer(), cmp_to_key(Position.compare)
    reached: dict[_Key, Position] = {}
    for key in sorted(groups, key=lambda key: key.restart):
        found = [position for other, position in reached.items() if other.prefix == key.prefix]
        for group in groups[key]:
            with suppress(FormatError, FileNotFoundError):
                found.append(position_of(group, indexer))
                break
        reached[key] = max(found, key=by_position, default=Position())
    final = last and last.step and _Key(last.prefix if has_prefixes else "", last.restart)

    def order(key: _Key) -> tuple[object, ...]:
        is_final = bool(final and key.prefix == final.prefix)
        return is_final, by_position(reached[key]), key.prefix is not None, key.restart

    keys = sorted(groups, key=order)
    launches = [LaunchFiles(groups[key]) for key in keys]
    before, newest = keys[-2:]
    are_rivals = before.prefix != newest.prefix and None not in (before.prefix, newest.prefix)
    if are_rivals and final not in groups and not reached[newest].compare(reached[before]):
        paths = sorted(groups[key][0].paths[0] for key in (before, newest))
        launches[-1] = LaunchFiles(groups[newest], groups[newest][0].mixed(paths))
    return launches
