"""Values of a job's YAML, and how to spell them. This needs no parser, which is slow to import."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from stratckpt.findings import Problem, ProblemError

Steps = tuple[Any, ...]
"""The way to a value: keys of mappings, and positions in lists."""
_PLAIN_WORD = re.compile(r"safetensors|ckpt|auto|1f1b")
_PLAIN_KEY = re.compile(r"(?!(?:yes|no|on|off|true|false|null)$)[a-z_]\w*", re.I | re.A)


class JobError(ProblemError):
    """A fault in a job's YAML. The message names the line."""

    def __init__(self, problem: Problem, *others: Problem) -> None:
        super().__init__(problem, *others)
        if problem.line:
            self.where += f":{problem.line}"


def value_at(values: Any, steps: Steps) -> Any:
    """The value that the steps lead to, or None."""
    for step in steps:
        if isinstance(values, dict):
            values = values.get(step)
        elif isinstance(values, list) and isinstance(step, int) and step < len(values):
            values = values[step]
        else:
            return None
    return values


def with_value(values: Any, steps: Steps, value: object) -> Any:
    """A copy with one value set. It shares all that is off the way there.

    >>> with_value({"a": [1, 2], "b": 3}, ("a", 0), 5)
    {'a': [5, 2], 'b': 3}
    """
    if not steps:
        return value
    inner = with_value(value_at(values, steps[:1]), steps[1:], value)
    if isinstance(values, list) and isinstance(steps[0], int):
        return [inner if place == steps[0] else item for place, item in enumerate(values)]
    return {**(values if isinstance(values, dict) else {}), steps[0]: inner}


def same(found: object, wanted: object) -> bool:
    """Whether a value is the wanted one. True is not 1, and further keys may be there if null."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        has_all = all(key in found and same(found[key], item) for key, item in wanted.items())
        return has_all and all(found[key] is None for key in found.keys() - wanted.keys())
    if isinstance(found, list) and isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(same, found, wanted))
    is_nan = found != found and wanted != wanted
    return is_nan or (found == wanted and isinstance(found, bool) == isinstance(wanted, bool))


def spelled(value: object) -> str:
    """A value on one line, as PyYAML reads it back.

    >>> spelled({"offset": [1, -1], "on": True, "path": "a: b", "rate": 1e-05})
    '{offset: [1, -1], "on": True, path: "a: b", rate: 1.0e-05}'
    """
    if isinstance(value, Mapping):
        entries = (f"{spelled_key(key)}: {spelled(item)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(spelled, value)) + "]"
    if isinstance(value, str):
        return value if _PLAIN_WORD.fullmatch(value) else _quoted(value)
    if isinstance(value, float):  # Without a point, PyYAML takes it for text.
        return re.sub(r"^(-?\d+)(?=e)", r"\1.0", re.sub("(?=inf|nan)", ".", repr(value)))
    return "null" if value is None else str(value)


def spelled_key(key: object) -> str:
    return key if isinstance(key, str) and _PLAIN_KEY.fullmatch(key) else spelled(key)


def block_lines(values: Mapping[Any, object]) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield f"{spelled_key(key)}:"
            yield from (f"  {line}" for line in block_lines(value))
        else:
            yield f"{spelled_key(key)}: {spelled(value)}"


def _quoted(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped) + '"'
