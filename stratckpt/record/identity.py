"""What tells one source from another, and one plan from another, on any machine.

An identity is a set of facts, each a digest under a key. A machine states only the facts that it
can see, so two commands conflict when they state one fact differently.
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


def digest(value: object) -> str:
    data = value if isinstance(value, bytes) else repr(value).encode(errors="backslashreplace")
    return hashlib.sha256(data).hexdigest()


def _differing(a: Mapping[str, str], b: Mapping[str, str]) -> list[str]:
    return [key for key, value in a.items() if b.get(key, value) != value]
