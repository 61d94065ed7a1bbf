"""Which saves lead up to where training now stands, and in what order.

A rollback forks a run. Here launch 2 went back to step 200, so 300 and 400 are abandoned:

    launch 1   100 - 200 - 300 - 400
    launch 2             \\ 250 - 300

`resume` records what each launch loaded, so its launches are followed back from the last. Launches
made by hand leave only their order. One that has overtaken those before it is the line; one that is
still behind may be a rollback or a false start, and the user must say which.

All is lazy: taking the newest save reads none of an earlier recorded launch.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, cmp_to_key
from itertools import dropwhile
from typing import NamedTuple

from stratckpt.forms.launches import Launch, SaveId, launch_number
from stratckpt.forms.places import PLACE_MARK, Chain, Place, RunFolder, Save
from stratckpt.forms.stored import Position, Series
from stratckpt.storage.location import Location


class Fork(NamedTuple):
    """A launch made by hand that has not caught up with an earlier one."""

    behind: Save
    """The later launch's newest save."""
    ahead: Save


class _Limit(NamedTuple):
    """The save that a later launch went on from. None if it began afresh."""

    save: SaveId | None


class Lineage:
    """The current line through the saves of one history, which several places may mirror."""

    def __init__(
        self, places: Sequence[Place], is_whole: Callable[[Save], bool], limit: _Limit | None = None
    ) -> None:
        """`limit` is that of a later history, which went on from this one."""
        self.places: list[Place] = []
        self._others: list[Place] = []
        for place in places:
            is_own = all(map(place.mirrors, self.places))
            (self.places if is_own else self._others).append(place)
        self._is_whole, self._outer_limit = is_whole, limit
        found = {n: record for place in self.places for n, record in place.launches.items()}
        self.launches = dict(sorted(found.items()))

    def saves(self) -> Iterator[Save]:
        """The saves on the line, whole or not, the newest first. A copy follows its original."""
        lines = [self._launched()]
        lines += [self._in_folder(place.by_hand, self._limit) for place in self.places]
        lines += [earlier.saves() for earlier in self._earlier]
        return _merged([*lines, self._copies()])

    def forks(self) -> Iterator[Fork]:
        for place in self.places:
            for chain in place.by_hand.chains:
                if chain.series[1:] and (fork := self._fork_in(chain)):
                    yield fork
        for earlier in self._earlier:
            yield from earlier.forks()

    def doubtful(self) -> Iterator[Save]:
        """The saves of launches made by hand that a form will not vouch for."""
        if not self._limit:  # Else the user has picked one.
            saves = (save for place in self.places for save in place.by_hand.saves)
            yield from (save for save in saves if save.series.doubt)
        for earlier in self._earlier:
            yield from earlier.doubtful()

    @cached_property
    def _earlier(self) -> list["Lineage"]:
        """The other places, which this history may have gone on from."""
        return [Lineage([place], self._is_whole, self._limit) for place in self._others]

    @cached_property
    def _rolled_back_line(self) -> tuple[list[int], _Limit | None]:
        """The launches on the line as the records alone show it, and the limit on older saves."""
        numbers, limit = [], self._outer_limit
        for number, launch in reversed(self.launches.items()):
            if self._reaches(limit, number):
                numbers.append(number)
                limit = self._limit_after(launch, limit, has_saved=False)
        return numbers, limit

    @property
    def _limit(self) -> _Limit | None:
        return self._rolled_back_line[1]

    def _launched(self) -> Iterator[Save]:
        limit = self._outer_limit
        for number, launch in reversed(self.launches.items()):
            if self._reaches(limit, number):
                folders = [p.launched[number] for p in self.places if number in p.launched]
                saves = []
                for save in _merged([self._in_folder(folder, limit) for folder in folders]):
                    saves.append(save)
                    yield save
                has_saved = not limit and any(map(self._is_whole, saves))
                limit = self._limit_after(launch, limit, has_saved=has_saved)

    def _copies(self) -> Iterator[Save]:
        loaded = {self.launches[number].loaded for number in self._rolled_back_line[0]}
        outer = self._outer_limit and self._outer_limit.save
        for number, launch in reversed(self.launches.items()):
            starts = [place.copies[number] for place in self.places if number in place.copies]
            for start in starts if launch.loaded in loaded else ():
                yield from (
                    x for x in start.saves if not outer or not _is_past(x, _place_of(outer))
                )

    def _limit_after(
        self, launch: Launch, limit: _Limit | None, *, has_saved: bool
    ) -> _Limit | None:
        """The limit on what came before a launch.

        One that has neither rolled back nor saved sets none: the launch before it may have been
        finishing a save.
        """
        if limit and limit.save and self._own_name(limit.save) is None:
            # It is not one of this history's, so only its position can count.
            return limit if not launch.is_rollback else _nearer(limit, _Limit(launch.loaded))
        return _Limit(launch.loaded) if limit or launch.is_rollback or has_saved else None

    def _reaches(self, limit: _Limit | None, number: int) -> bool:
        """Whether the line goes through a launch, and does not jump back over it."""
        if not limit or not limit.save:
            return not limit
        if (name := self._own_name(limit.save)) is None:
            return limit is self._outer_limit
        return (launch_number(Location() / name.partition("/")[0]) or 0) >= number

    def _own_name(self, save: SaveId) -> str | None:
        """A save's name within its place, if that is one of this history's."""
        place, mark, name = save.text.rpartition(PLACE_MARK)
        if mark:
            return name if any(place + mark == own.mark for own in self.places) else None
        is_outer = self._outer_limit and save is self._outer_limit.save
        return None if is_outer else name

    def _in_folder(self, folder: RunFolder, limit: _Limit | None) -> Iterator[Save]:
        lines = []
        for chain in reversed(folder.chains):
            launches = self._within(chain, limit)
            # A recorded launch that was started again repeats itself, so it has no forks.
            lines += launches if folder.launch else [_overtaking(launches)]
        return _merged(lines)

    def _within(self, chain: Chain, limit: _Limit | None) -> list[Iterator[Save]]:
        """Each launch's saves up to the limit, the last launch first."""

        def finished(series: Series) -> Iterator[Save]:
            return map(chain.saves.__getitem__, series.finished())

        if not limit:
            return [finished(series) for series in reversed(chain.series)]
        if not limit.save:
            return []
        name, reached = self._own_name(limit.save), _place_of(limit.save)
        loaded = next((x for x in chain.saves.values() if x.name_in_place == name), None)
        lines = []
        for series in chain.series:
            if loaded and series is loaded.series:
                lines.append(_from(loaded, chain))
                break
            lines.append(dropwhile(lambda save: _is_past(save, reached), finished(series)))
        return lines[::-1]

    def _fork_in(self, chain: Chain) -> Fork | None:
        launches = self._within(chain, self._limit)
        heads = (next((save for save in saves if save.position), None) for saves in launches)
        if not (found := [head for head in heads if head]):
            return None
        furthest = max(found, key=BY_POSITION)
        return None if furthest is found[0] else Fork(found[0], furthest)


def _compare(a: Save, b: Save) -> int:
    """Order two saves by position.

    A save too damaged to tell counts as the newest, so that it is tried and passed over.
    """
    if a.position and b.position:
        return a.position.compare(b.position)
    return (a.position is None) - (b.position is None)


BY_POSITION = cmp_to_key(_compare)


def _merged(lines: Iterable[Iterator[Save]]) -> Iterator[Save]:
    """One line from several. Of saves that are level, the earlier line's comes first."""
    return heapq.merge(*lines, key=BY_POSITION, reverse=True)


def _overtaking(launches: Sequence[Iterator[Save]]) -> Iterator[Save]:
    """The line through launches made by hand: each went on from before its own oldest save."""
    oldest: Position | None = None
    for launch in launches:
        floor = oldest
        for save in launch:
            position = save.position if floor else None
            if floor and (not position or (position.is_counted and position.compare(floor) >= 0)):
                continue
            floor = None
            yield save
            if save.position and save.position.is_counted:
                oldest = save.position


def _from(loaded: Save, chain: Chain) -> Iterator[Save]:
    """A save that a launch loaded, and those before it in its series."""
    yield loaded
    finished = list(loaded.series.finished())
    saves = finished if loaded.stored in finished else loaded.series.saves
    yield from map(chain.saves.__getitem__, saves[saves.index(loaded.stored) + 1 :])


def _place_of(save: SaveId) -> Position:
    return Position(save.global_step, save.samples)


def _is_past(save: Save, reached: Position) -> bool:
    return not save.position or save.position.compare(reached) > 0


def _nearer(a: _Limit, b: _Limit) -> _Limit:
    if not (a.save and b.save):
        return _Limit(None)
    return a if _place_of(a.save).compare(_place_of(b.save)) < 0 else b
