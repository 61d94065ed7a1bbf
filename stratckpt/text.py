"""The notations that messages and reports share."""

from collections.abc import Iterable, Sequence
from itertools import groupby


def printable(text: str) -> str:
    r"""`text` with control and other invisible characters spelled out.

    >>> print(printable("权重\x1b[2J\n"))
    权重\x1b[2J\n
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def spans(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers, in ascending order."""
    runs = groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0])
    return [(run[0][1], run[-1][1]) for run in (list(pairs) for _, pairs in runs)]


def ranges(numbers: Iterable[int], limit: int = 12) -> str:
    """
    >>> ranges([7, 0, 1, 2, 3])
    '0-3, 7'
    >>> ranges(range(0, 20, 2), limit=3)
    '0, 2, 4 and 7 more'
    """
    runs = spans(numbers)
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:limit])
    hidden = sum(b - a + 1 for a, b in runs[limit:])
    return f"{text} and {hidden} more" if hidden else text


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """
    >>> numbered("rank", [3]), numbered("stage", [0, 1])
    ('rank 3', 'stages 0-1')
    """
    distinct = set(numbers)
    return f"{noun}{'' if len(distinct) == 1 else 's'} {ranges(distinct)}"


def counted(count: int, noun: str) -> str:
    """
    >>> counted(1, "stage"), counted(1551, "layout")
    ('1 stage', '1,551 layouts')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], limit: int = 3) -> str:
    """
    >>> some(["a", "b", "c", "d", "e"])
    'a, b, c and 2 more'
    """
    text = ", ".join(names[:limit])
    return f"{text} and {len(names) - limit:,} more" if len(names) > limit else text


def dims(sizes: Sequence[int]) -> str:
    """
    >>> dims((96, 24)), dims(())
    ('96×24', 'scalar')
    """
    return "×".join(map(str, sizes)) or "scalar"


def sharding(cuts: Sequence[int], optimizer_shards: int) -> str:
    """
    >>> sharding((4, 1), 2), sharding((1, 1), 1)
    ('4×1 opt 2', 'whole')
    """
    text = dims(cuts) if max(cuts, default=1) > 1 else "whole"
    return f"{text} opt {optimizer_shards}" if optimizer_shards > 1 else text


def byte_size(count: float) -> str:
    """
    >>> byte_size(420), byte_size(3 << 29)
    ('420 B', '1.5 GiB')
    """
    if count < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):
        count /= 1024
        if count < 1024 or unit == "PiB":
            break
    return f"{count:.1f} {unit}"
