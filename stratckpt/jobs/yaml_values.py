"""Values of a job's YAML, and how to spell them. This needs no parser, which is slow to import."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stratckpt.findings import Problem, ProblemError

Steps = Sequence[str | int]
"""The way to a value: keys of mappings, and positions in lists."""
_PLAIN_WORD = re.compile(r"safetensors|ckpt|auto")


class JobError(ProblemError):
    """A fault in a job's YAML. The message names the line."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.line:
            self.where += f":{problem.line}"


def value_at(values: Any, steps: Steps) -> Any:
    """None where there is none."""
    for step in steps:
        if isinstance(values, list) and isinstance(step, int) and step < len(values):
            values = values[step]
        else:
            values = values.get(step) if isinstance(values, dict) else None
    return values


def same(a: object, b: object) -> bool:
    """In Python, True equals 1."""
    return a == b and isinstance(a, bool) == isinstance(b, bool)


def spelled(value: object) -> str:
    """
    >>> spelled({"offset": [1, -1], "on": True, "path": "a: b"})
    '{offset: [1, -1], on: True, path: "a: b"}'
    """
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(spelled, value)) + "]"
    if isinstance(value, str):
        is_plain = _PLAIN_WORD.fullmatch(value)
        return value if is_plain else json.dumps(value, ensure_ascii=not value.isprintable())
    return "null" if value is None else str(value)


def block_lines(values: Mapping[Any, object]) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield f"{key}:"
            yield from (f"  {line}" for line in block_lines(value))
        else:
            yield f"{key}: {spelled(value)}"
