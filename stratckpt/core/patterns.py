"""Folding names into patterns: `layers.{8..15}.*` for every tensor of eight layers."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from stratckpt.core.names import natural_order, split_layer
from stratckpt.text import spans

_Place = tuple[str, int | None]
"""The text before a layer's number, and the number."""

_MAX_CHOICES = 6


def fold(names: Iterable[str], among: Collection[str] = ()) -> list[str]:
    """Patterns that spell exactly `names`. A `*` stands for all of `among` that starts so.

    >>> fold(["l.0.w", "l.1.w", "l.2.w", "l.0.b", "l.1.b", "l.2.b", "head"])
    ['head', 'l.{0..2}.{b,w}']
    >>> fold(["l.0.w", "l.0.b", "l.5.w"], among=["l.0.w", "l.0.b", "l.5.w", "l.5.b"])
    ['l.0.*', 'l.5.w']
    """
    names = set(names)
    others = set(among) - names
    # Layer numbers say more than a star, so one that comes right before them is not used.
    stacks = {head for head, _ in _by_place(names)}
    others_by_place = _by_place(others)
    layers: dict[tuple[str, str], list[int | None]] = defaultdict(list)
    for place, tails in _by_place(_starred(names, others | stacks) if among else names).items():
        if among and place[1] is not None:
            tails = _starred(tails, others_by_place.get(place, set()))
        for tail in _braced(tails):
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


def _starred(texts: set[str], others: set[str]) -> set[str]:
    """Fold `texts` into `prefix.*`, with the shortest prefixes that none of `others` has."""
    spoiled = {prefix for other in others for prefix in _prefixes(other)}
    groups: dict[str, list[str]] = defaultdict(list)
    for text in texts:
        groups[next((p + "*" for p in _prefixes(text) if p not in spoiled), text)].append(text)
    return {pattern if len(members) > 1 else members[0] for pattern, members in groups.items()}


def _prefixes(text: str) -> Iterator[str]:
    return (text[: at + 1] for at, character in enumerate(text) if character == ".")


def _braced(tails: set[str]) -> set[str]:
    """Join names that differ in only one of their last few words."""
    split = [tuple(tail.split(".")) for tail in tails]
    for back in (1, 2, 3):
        choices: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = defaultdict(list)
        kept = []
        for words in sorted(split):
            at = len(words) - back
            if at < 1 or words[at] == "*":
                kept.append(words)
            else:
                choices[words[:at], words[at + 1 :]].append(words[at])
        split = kept + [
            (*before, word, *after)
            for (before, after), found in choices.items()
            for word in _alternatives(found)
        ]
    return {".".join(words) for words in split}


def _alternatives(words: list[str]) -> Iterator[str]:
    if all(word.isascii() and word.isdecimal() and word == str(int(word[:9])) for word in words):
        yield _numbers(list(map(int, words)))
        return
    for start in range(0, len(words), _MAX_CHOICES):
        some = words[start : start + _MAX_CHOICES]
        yield some[0] if len(some) == 1 else f"{{{','.join(some)}}}"


def _numbers(numbers: list[int | None]) -> str:
    runs = spans(number for number in numbers if number is not None)
    text = ",".join(str(a) if a == b else f"{a}..{b}" for a, b in runs)
    return f"{{{text}}}" if len(numbers) > 1 else text
