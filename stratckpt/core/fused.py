"""Fused weights, whose rows are segments (q, k, v, or gate and up) dealt out to groups."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from stratckpt.core.box import Box


@dataclass(frozen=True, slots=True)
class Regrouping:
    """A change in the number of groups. Each group holds an equal share of every segment.

    Two groups of `qq k` become one of `qqqq kk`:

    >>> list(Regrouping((4, 2), before=2, after=1).runs(0, 6))
    [(0, 2, 0), (2, 4, 3), (4, 5, 2), (5, 6, 5)]
    """

    segments: tuple[int, ...]
    """The rows in each. Both group counts divide them all."""
    before: int
    after: int

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """New rows `start` to `stop`, as (first, stop, old first) for each run that stays whole."""
        old, new = ([rows // n for rows in self.segments] for n in (self.before, self.after))
        old_starts, new_starts = ([0, *accumulate(shares)] for shares in (old, new))
        while start < stop:
            group, within = divmod(start, new_starts[-1])
            segment = next(j for j in range(len(new)) if within < new_starts[j + 1])
            within -= new_starts[segment]
            old_group, old_within = divmod(group * new[segment] + within, old[segment])
            length = min(stop - start, new[segment] - within, old[segment] - old_within)
            yield (
                start,
                start + length,
                old_group * old_starts[-1] + old_starts[segment] + old_within,
            )
            start += length


def origins(box: Box, regrouping: Regrouping | None) -> Iterator[tuple[Box, int]]:
    """`box` in parts, each with how many rows further on it lay before the regrouping."""
    if regrouping is None:
        yield box, 0
        return
    for start, stop, old_start in regrouping.runs(box.start[0], box.stop[0]):
        yield box.with_rows(start, stop), old_start - start
