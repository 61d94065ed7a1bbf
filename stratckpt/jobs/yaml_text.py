"""One YAML file: its values, where each is written, and edits that leave the other text alone."""

import re
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from stratckpt.findings import Problem
from stratckpt.jobs.yaml_values import JobError, Steps, block_lines, same, spelled, value_at
from stratckpt.storage.documents import read_document
from stratckpt.storage.location import Location

MAX_BYTES = 256 << 10
MAX_VALUES = 50_000
"""With every alias expanded."""
MAX_DEPTH = 32
_LOOKALIKE = re.compile(r"""[^#'"]*?([\u00a0\u3000\uff1a])""")
"""Spaces and a colon that web pages and input methods bring in, and that YAML takes for letters."""


@dataclass
class _Node:
    event: Any
    end: int
    size: int = 1
    """How many values it stands for."""
    children: dict[str | int, "_Node"] = field(default_factory=dict)
    key: "_Node | None" = None
    referent: "_Node | None" = None
    """For an alias."""

    @property
    def start(self) -> int:
        return int(self.event.start_mark.index)

    @property
    def is_empty(self) -> bool:
        """As after a key that has no value."""
        return self.start == self.event.end_mark.index and not self.children

    @property
    def is_block(self) -> bool:
        return isinstance(self.event, events.CollectionStartEvent) and not self.event.flow_style


class _LastKeyWins(SafeConstructor):
    """As in PyYAML, which MindFormers reads with."""

    def check_mapping_key(self, *_: object) -> bool:
        return True


@dataclass(frozen=True)
class YamlText:
    path: Location
    text: str

    @classmethod
    def read(cls, path: Location) -> "YamlText":
        data = read_document(path, MAX_BYTES)
        try:
            return cls(path, data.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            hint = "save it as UTF-8, the only encoding that MindFormers reads"
            raise JobError(Problem("not UTF-8 text", path, hint=hint, line=line)) from None

    @cached_property
    def values(self) -> dict[Any, Any]:
        if not isinstance(self._root.event, events.MappingStartEvent):
            odd = self._lookalike(self._root.event.start_mark.line)
            raise odd or self._error("not a MindFormers job: expected keys with values", 0)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Advice on how to spell numbers.
                return dict(_loader().load(self.text))
        except (YAMLError, ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            raise self._invalid(error) from None

    def line_of(self, steps: Steps) -> tuple[int, int | None]:
        """How many of the steps this file has, and the line of the last of those."""
        nodes = self._along(steps)[1:]
        if not nodes:
            return 0, None
        return len(nodes), (nodes[-1].key or nodes[-1]).event.start_mark.line + 1

    def with_value(self, steps: Steps, value: object) -> "YamlText":
        """An anchored value keeps its anchor, so that its aliases follow it."""
        nodes = self._along(steps)
        node, missing = nodes[-1], steps[len(nodes) - 1 :]
        for step in reversed(missing):
            value = {step: value}
        holder = node.referent or node
        if missing and isinstance(holder.event, events.MappingStartEvent):
            return self._with_entry(holder, missing[0], value[missing[0]])  # type: ignore[index]
        is_list = isinstance(node.event, events.SequenceStartEvent)
        if is_list and isinstance(value, list) and len(value) == len(node.children):
            edited = self
            for place, item in enumerate(value):
                if not same(value_at(edited.values, [*steps, place]), item):
                    edited = edited.with_value([*steps, place], item)
            return edited
        return self._with_replaced(node, value)

    def _with_replaced(self, node: _Node, value: object) -> "YamlText":
        anchor = f"&{node.event.anchor} " if node.event.anchor and not node.referent else ""
        new = anchor + spelled(value)
        if node.key and node.is_empty:
            colon = self.text.index(":", node.key.end) + 1
            return self._spliced(colon, colon, f" {new}")
        if not (node.is_block and node.key):
            return self._spliced(node.start, node.end, new)
        # The old lines stay, as comments.
        colon = self.text.index(":", node.key.end) + 1
        old = self.text[colon : node.end]
        first, newline, rest = old.partition("\n")
        remark = first[first.index(" #") :] if " #" in first else "\r" * first.endswith("\r")
        rest = re.sub(r"(?m)^( *)(?=[^\s#])", r"\1# ", rest)
        return self._spliced(colon, node.end, f" {new}{remark}{newline}{rest}")

    def _with_entry(self, mapping: _Node, key: str | int, value: object) -> "YamlText":
        last = max(mapping.children.values(), key=lambda child: child.end, default=None)
        if not mapping.is_block or not last or not last.key:
            at = last.end if last else mapping.end - 1
            return self._spliced(at, at, f"{', ' if last else ''}{key}: {spelled(value)}")
        newline = "\r\n" if "\r\n" in self.text else "\n"
        indent = " " * last.key.event.start_mark.column
        lines = "".join(newline + indent + line for line in block_lines({key: value}))
        at = last.end + len(re.split(r"[\r\n]", self.text[last.end :], maxsplit=1)[0])
        return self._spliced(at, at, lines)

    def _spliced(self, start: int, end: int, new: str) -> "YamlText":
        return YamlText(self.path, self.text[:start] + new + self.text[end:])

    def _along(self, steps: Steps) -> list[_Node]:
        """The root, and the node of each step as far as they exist."""
        nodes = [self._root]
        for step in steps:
            if not (child := (nodes[-1].referent or nodes[-1]).children.get(step)):
                break
            nodes.append(child)
        return nodes

    @cached_property
    def _root(self) -> _Node:
        """Checks the limits, so it comes before any value is built."""
        stream = _loader().parse(self.text)
        try:
            for event in stream:
                if isinstance(event, events.NodeEvent):
                    return self._node(event, stream, {}, 0)
        except (YAMLError, ValueError, AssertionError) as error:
            raise self._invalid(error) from None
        raise self._error("not a MindFormers job: it has only comments", 0)

    def _node(
        self, event: Any, stream: Iterator[Any], anchors: dict[str, _Node], depth: int
    ) -> _Node:
        line, end = event.start_mark.line, event.end_mark.index
        if isinstance(event, events.AliasEvent):
            if not (referent := anchors.get(event.anchor)):
                raise self._error(f"*{event.anchor} has no anchor before it in this file", line)
            return _Node(event, end, referent.size, referent=referent)
        if depth > MAX_DEPTH:
            raise self._error(f"it is nested deeper than the limit of {MAX_DEPTH}", line)
        node = _Node(event, end)
        if isinstance(event, events.CollectionStartEvent):
            self._fill(node, stream, anchors, depth)
        elif event.style in ("|", ">"):  # These take in the line breaks after them.
            node.end = len(self.text[:end].rstrip())
        if event.anchor and anchors.setdefault(event.anchor, node) is not node:
            raise self._error(f"the anchor &{event.anchor} is defined twice", line)
        return node

    def _fill(
        self, node: _Node, stream: Iterator[Any], anchors: dict[str, _Node], depth: int
    ) -> None:
        while not isinstance(event := next(stream), events.CollectionEndEvent):
            child = self._node(event, stream, anchors, depth + 1)
            step: str | int = len(node.children)
            if isinstance(node.event, events.MappingStartEvent):
                key, child = child, self._node(next(stream), stream, anchors, depth + 1)
                child.key, step = key, getattr(key.event, "value", "")
                # Such a key looks indented, but lies outside its section.
                if str(step)[:1].isspace() and (odd := self._lookalike(key.event.start_mark.line)):
                    raise odd
                node.size += key.size - 1
                if child.is_empty:
                    child.end = key.end + 1
            node.children[step], node.end = child, child.end
            node.size += child.size
            if node.size > MAX_VALUES:
                message = (
                    f"with its aliases expanded, it is past the limit of {MAX_VALUES:,} values"
                )
                raise self._error(message, event.start_mark.line)
        if not node.is_block:
            node.end = event.end_mark.index

    def _invalid(self, error: Exception) -> JobError:
        mark = getattr(error, "problem_mark", None)
        # The parser may notice one only on the line after it.
        if mark and (odd := self._lookalike(mark.line - 1) or self._lookalike(mark.line)):
            return odd
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        return self._error(f"not valid YAML: {cause}", mark.line if mark else 0)

    @cached_property
    def _lines(self) -> dict[int, str]:
        return dict(enumerate(self.text.split("\n")))

    def _lookalike(self, line_from_0: int) -> JobError | None:
        if not (found := _LOOKALIKE.match(self._lines.get(line_from_0, ""))):
            return None
        name = unicodedata.name(found[1]).lower()
        return self._error(f"YAML reads the {name} here as a letter; type a plain one", line_from_0)

    def _error(self, message: str, line_from_0: int) -> JobError:
        return JobError(Problem(message, self.path, line=line_from_0 + 1))


def _loader() -> YAML:
    loader = YAML(typ="safe", pure=True)
    loader.version = (1, 1)
    loader.Constructor = _LastKeyWins
    return loader
