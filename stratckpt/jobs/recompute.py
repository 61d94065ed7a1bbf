"""The graph trainer's lists of how many layers each stage recomputes.

A flat list has a count for each stage. A nested one has a row for each round of interleaving.
"""

from collections.abc import Iterator
from typing import Any

from stratckpt.jobs import keys
from stratckpt.jobs.config import Config
from stratckpt.jobs.parallelism import Parallelism

_NAMES = """recompute select_recompute select_comm_recompute select_recompute_exclude
    select_comm_recompute_exclude""".split()


def settings(config: Config) -> Iterator[tuple[str, Any]]:
    """The keys that may count layers, with their values. Under swapping they number them."""
    section = config.section(keys.RECOMPUTE)
    if section and not config.get("swap_config.swap"):
        yield from ((f"{keys.RECOMPUTE}.{x}", section[x]) for x in _NAMES if section.get(x))


def count_lists(value: Any) -> list[list[Any]]:
    """The lists of counts in a setting, which may have one for each pattern of operators."""
    return [one for one in (value.values() if isinstance(value, dict) else [value]) if _counts(one)]


def misfit(counts: list[Any], degrees: Parallelism) -> str | None:
    """Why a list does not suit the stages, if it does not.

    >>> misfit([1, 1, 1], Parallelism(pp=2))
    'it has 3 counts, one for each stage, but pp is 2'
    """
    pp, rounds = degrees.pp, degrees.interleave
    if is_flat(counts):
        if degrees.folds_back:
            return "zero_bubble_v needs a row of counts for each of its 2 rounds"
        too_many = f"it has {len(counts)} counts, one for each stage, but pp is {pp}"
        return too_many if len(counts) > pp else None
    fits = len(counts) == rounds and all(
        isinstance(row, bool) or (isinstance(row, list) and len(row) == pp and is_flat(row))
        for row in counts
    )
    return None if fits else f"expected {rounds} × {pp} counts: a row of stages for each round"


def is_flat(counts: list[Any]) -> bool:
    return all(isinstance(count, int) for count in counts)


def redealt(value: Any, old: Parallelism, new: Parallelism) -> Any:
    """A setting for other stages, with as many layers recomputed as before, in the same places.

    Where the old or the new stages are unknown, a list becomes True: that needs no more memory.

    >>> two, one = Parallelism(pp=2, chunks=((3, 3),)), Parallelism(chunks=((6,),))
    >>> redealt([2, 1], two, one), redealt({"mlp": [4]}, one, two)
    ([3], {'mlp': [3, 1]})
    """
    if isinstance(value, dict):
        return {pattern: redealt(counts, old, new) for pattern, counts in value.items()}
    if not _counts(value):
        return value
    if misfit(value, old) or not 0 < len(old.layer_stages) == len(new.layer_stages):
        return any(any(row) if isinstance(row, list) else row for row in value)
    rows = _rows(value, old)
    chosen = {n for turn, stage, layers in _chunks(old) for n in layers[: rows[turn][stage]]}
    counts = [[0] * new.pp for _ in new.chunks]
    for turn, stage, layers in _chunks(new):
        counts[turn][stage] = len(chosen.intersection(layers))
    return counts[0] if new.interleave == 1 else counts


def _counts(value: object) -> bool:
    """Whether it is a list of counts, and not one of patterns."""
    return isinstance(value, list) and not all(isinstance(item, str) for item in value)


def _rows(counts: list[Any], degrees: Parallelism) -> list[list[int]]:
    """A count for each chunk. A stage's count is dealt to its chunks in turn."""
    every = len(degrees.layer_stages)
    if not is_flat(counts):
        given: list[Any] = [[x] * degrees.pp if isinstance(x, bool) else x for x in counts]
        return [[every if count is True else max(count, 0) for count in row] for row in given]
    rows = [[0] * degrees.pp for _ in degrees.chunks]
    for stage, count in enumerate(counts):
        sizes = [row[stage] for row in degrees.chunks]
        turns = [turn for n in range(max(sizes)) for turn, size in enumerate(sizes) if n < size]
        for turn in turns[: every if count is True else max(count, 0)]:
            rows[turn][stage] += 1
    return rows


def _chunks(degrees: Parallelism) -> Iterator[tuple[int, int, range]]:
    """Each chunk's round, stage and layers."""
    first = 0
    for turn, sizes in enumerate(degrees.chunks):
        for stage in sorted(range(len(sizes)), reverse=degrees.folds_back and turn == 1):
            yield turn, stage, range(first, first := first + sizes[stage])
