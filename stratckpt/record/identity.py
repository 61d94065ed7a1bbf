"""What tells one source from another, and one plan from another, on any machine.

An identity is a set of facts, each a digest under a key. A machine states only the facts that it
can see, so two commands conflict when they state one fact differently.

A key stands for one spelling of its fact, in every release. A fact that is spelt anew gets a new
key, and then neither confirms nor contradicts what an earlier release stated.
"""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

ALL_FILES = "all files"


class Identity(NamedTuple):
    source: Mapping[str, str]
    plan: Mapping[str, str]

    def conflict(self, other: "Identity") -> str | None:
        """Describe how two identities differ, in words that can follow "with"."""
        if _differing(self.plan, other.plan):
            return "another source, step, target or options"
        if differing := _differing(self.source, other.source):
            example = next((f" ({name})" for name in differing if name != ALL_FILES), "")
            return f"another source, or source files that have changed since{example}"
        return None


class Verbatim(NamedTuple):
    """Text that `digest` takes as it is: the spelling of something that is not plain data."""

    text: str


def digest(value: object) -> str:
    """A hash of bytes, or of plain data: None, numbers, text, bytes, lists and tuples."""
    data = value if isinstance(value, bytes) else _spelt(value).encode(errors="backslashreplace")
    return hashlib.sha256(data).hexdigest()


def _spelt(value: object) -> str:
    """Plain data as a Python literal. A class's own `repr` may change, so none is used.

    >>> print(_spelt([("a",), None, (1, True), Verbatim("Step(epoch=1, step=2)")]))
    [('a',), None, (1, True), Step(epoch=1, step=2)]
    """
    if isinstance(value, Verbatim):
        return value.text
    if type(value) is list:
        return f"[{', '.join(map(_spelt, value))}]"
    if type(value) is tuple:
        return f"({', '.join(map(_spelt, value))}{',' if len(value) == 1 else ''})"
    if value is None or type(value) in (bool, int, str, bytes):
        return repr(value)
    raise TypeError(f"{type(value).__name__} has no fixed spelling")


def _differing(a: Mapping[str, str], b: Mapping[str, str]) -> list[str]:
    return [key for key, value in a.items() if b.get(key, value) != value]
