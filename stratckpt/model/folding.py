"""Many names as few: `layers.{8..15}.*` for every tensor of eight layers."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from stratckpt.model.names import natural_order, split_layer
from stratckpt.text import spans

_Place = tuple[str, int | None]
"""The text before a layer's number, and the number."""


def fold(names: Iterable[str], among: Collection[str] = ()) -> list[str]:
    """Patterns that spell exactly `names`. A `*` stands for all of `among` that starts so.

    >>> fold(["l.0.w", "l.1.w", "l.2.w", "l.0.b", "l.1.b", "l.2.b", "head"])
    ['head', 'l.{0..2}.{b,w}']
    >>> fold(["l.0.w", "l.0.b", "l.5.w"], among=["l.0.w", "l.0.b", "l.5.w", "l.5.b"])
    ['l.0.*', 'l.5.w']
    """
    everything = _by_place(among)
    layers: dict[tuple[str, str], list[int | None]] = defaultdict(list)
    for place, tails in _by_place(names).items():
        for tail in _braced(_starred(tails, everything.get(place, set()))):
            layers[place[0], tail].append(place[1])
    patterns = (f"{head}{_numbers(numbers)}{tail}" for (head, tail), numbers in layers.items())
    return sorted(patterns, key=lambda pattern: natural_order(pattern.replace("{", "")))


def _by_place(names: Iterable[str]) -> dict[_Place, set[str]]:
    places: dict[_Place, set[str]] = defaultdict(set)
    for name in names:
        head, number, tail = split_layer(name) or ("", None, name)
        if number is not None and name != f"{head}{number}{tail}":  # It has leading zeros.
            head, number, tail = "", None, name
        places[head, number].add(tail)
    return places


def _starred(tails: set[str], everything: set[str]) -> set[str]:
    """With `prefix.*` for the shortest prefixes whose every name is among `tails`."""
    if not everything:
        return tails
    spoiled = {prefix for other in everything - tails for prefix in _prefixes(other)}
    groups: dict[str, list[str]] = defaultdict(list)
    for tail in tails:
        groups[next((p + "*" for p in _prefixes(tail) if p not in spoiled), tail)].append(tail)
    return {pattern if len(members) > 1 else members[0] for pattern, members in groups.items()}


def _prefixes(tail: str) -> Iterator[str]:
    return (tail[: at + 1] for at, character in enumerate(tail) if character == ".")


def _braced(tails: set[str]) -> Iterator[str]:
    leaves: dict[str, list[str]] = defaultdict(list)
    for tail in sorted(tails):
        stem, dot, leaf = tail.rpartition(".")
        if dot and leaf != "*":
            leaves[stem].append(leaf)
        else:
            yield tail
    for stem, names in leaves.items():
        yield f"{stem}.{names[0]}" if len(names) == 1 else f"{stem}.{{{','.join(names)}}}"


def _numbers(numbers: list[int | None]) -> str:
    runs = spans(number for number in numbers if number is not None)
    text = ",".join(str(a) if a == b else f"{a}..{b}" for a, b in runs)
    return f"{{{text}}}" if len(numbers) > 1 else text
