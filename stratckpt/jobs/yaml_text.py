"""One YAML file: its values, and where each is written. PyYAML reads it, as in MindFormers."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import yaml

from stratckpt.findings import Problem
from stratckpt.jobs.yaml_values import JobError, Steps
from stratckpt.storage.documents import read_document
from stratckpt.storage.location import Location

MAX_BYTES = 256 << 10
MAX_VALUES = 50_000
"""With every alias expanded."""
MAX_DEPTH = 32
_LOOKALIKE = re.compile(r"""[^#'"]*?([\u00a0\u3000\uff1a])""")
"""Spaces and a colon that web pages and input methods bring in, and that YAML takes for letters."""
_MERGE_TAG, _TEXT_TAG = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:str"
_PARSER_ERRORS = yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, OverflowError


@dataclass(eq=False)
class Node:
    """A value as it is written. Unlike in PyYAML's own nodes, an alias has a place of its own."""

    event: Any
    composed: Any = None
    """PyYAML's node."""
    end: int = 0
    parts: list["Node"] = field(default_factory=list)
    """A list's items, or a mapping's keys and values by turns."""
    key: "Node | None" = None
    referent: "Node | None" = None
    """For an alias."""
    size: int = 1
    """How many values it stands for."""
    depth: int = 0
    """How many levels are nested in it."""

    @property
    def start(self) -> int:
        return int(self.event.start_mark.index)

    @property
    def line(self) -> int:
        """The line on which it starts, counted from 0."""
        return int(self.event.start_mark.line)

    @property
    def is_empty(self) -> bool:
        """Whether nothing is written, as after a key that has no value."""
        return self.start == self.event.end_mark.index and not self.parts

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.event, yaml.MappingStartEvent)

    @property
    def is_list(self) -> bool:
        return isinstance(self.event, yaml.SequenceStartEvent)

    @property
    def is_block(self) -> bool:
        return (self.is_mapping or self.is_list) and not self.event.flow_style

    @property
    def value(self) -> Any:
        return yaml.constructor.SafeConstructor().construct_document(self.composed)

    @cached_property
    def children(self) -> dict[Any, "Node"]:
        """The values that are written in it, by key or position. Of equal keys, the last."""
        if not self.is_mapping:
            return dict(enumerate(self.parts))
        return {
            key.composed.value if key.composed.tag == _TEXT_TAG else key.value: child
            for key, child in self._entries
            if key.composed.tag != _MERGE_TAG
        }

    @cached_property
    def all_children(self) -> dict[Any, "Node"]:
        """The children, with those that an alias or a `<<` key brings in."""
        if self.referent:
            return self.referent.all_children
        merged: dict[Any, Node] = {}
        for key, child in self._entries:
            if key.composed.tag == _MERGE_TAG:
                source = child.referent or child
                for mapping in reversed(source.parts) if source.is_list else [source]:
                    merged |= mapping.all_children
        return merged | self.children

    def written(self) -> Iterator["Node"]:
        """It, and every node in its text."""
        yield self
        for part in self.parts:
            yield from part.written()

    @property
    def _entries(self) -> Iterator[tuple["Node", "Node"]]:
        parts = self.parts if self.is_mapping else []
        return zip(parts[::2], parts[1::2], strict=True)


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
    def root(self) -> Node:
        """The document's node. The limits are checked here, before any value is built."""
        try:
            composer = _Composer(self)
            composer.get_single_node()
        except _PARSER_ERRORS as error:
            raise self._invalid(error) from None
        if not composer.document.parts:
            raise self.error("not a MindFormers job: it has only comments", 0)
        return composer.document.parts[0]

    @cached_property
    def values(self) -> dict[Any, Any]:
        if not self.root.is_mapping:
            odd = self.lookalike(self.root.line)
            raise odd or self.error("not a MindFormers job: expected keys with values", 0)
        try:
            return dict(self.root.value)
        except _PARSER_ERRORS as error:
            raise self._invalid(error) from None

    def line_of(self, steps: Steps) -> tuple[int, int | None]:
        """How many of the steps this file has, and the line of the last of those."""
        node, taken = self.root, 0
        while taken < len(steps) and (child := node.all_children.get(steps[taken])):
            node, taken = child, taken + 1
        return taken, (node.key or node).line + 1 if taken else None

    def aliases_of(self, steps: Steps) -> list[Steps]:
        """The other places where aliases show the value that is written at `steps`."""
        node, taken = self.root, 0
        while taken < len(steps) and (child := node.children.get(steps[taken])):
            node, taken = child, taken + 1
        return [(*way, *steps[taken:]) for way in self._ways.get(node, ()) if way != steps[:taken]]

    def lookalike(self, line_from_0: int) -> JobError | None:
        """The error for a line with a character that only looks like a space or a colon."""
        if not (found := _LOOKALIKE.match(self._lines.get(line_from_0, ""))):
            return None
        name = unicodedata.name(found[1]).lower()
        return self.error(f"YAML reads the {name} here as a letter; type a plain one", line_from_0)

    def error(self, message: str, line_from_0: int) -> JobError:
        return JobError(Problem(message, self.path, line=line_from_0 + 1))

    @cached_property
    def _ways(self) -> dict[Node, list[Steps]]:
        """Every way to each node that is no alias."""
        ways: dict[Node, list[Steps]] = defaultdict(list)
        waiting: list[tuple[Node, Steps]] = [(self.root, ())]
        while waiting:
            node, steps = waiting.pop()
            ways[node.referent or node].append(steps)
            waiting += [(child, (*steps, step)) for step, child in node.all_children.items()]
        return ways

    def _invalid(self, error: Exception) -> JobError:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else self.text.count("\n", 0, getattr(error, "position", 0))
        # The parser may notice one only on the line after it.
        if mark and (odd := self.lookalike(line - 1) or self.lookalike(line)):
            return odd
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        return self.error(f"not valid YAML: {cause}", line)

    @cached_property
    def _lines(self) -> dict[int, str]:
        return dict(enumerate(self.text.split("\n")))


class _Composer(yaml.SafeLoader):
    """Builds a `Node` beside each of PyYAML's, and stops at the limits."""

    def __init__(self, file: YamlText) -> None:
        super().__init__(file.text)
        self.file = file
        self.document = Node(None)
        self._open = [self.document]
        self._anchored: dict[str, Node] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        node = Node(self.peek_event())  # type: ignore[no-untyped-call]
        anchor = node.event.anchor
        if isinstance(node.event, yaml.AliasEvent):
            if not (referent := self._anchored.get(anchor)):
                raise self.file.error(f"*{anchor} has no anchor before it in this file", node.line)
            node.referent, node.size, node.depth = referent, referent.size, referent.depth
        elif anchor in self.anchors:
            raise self.file.error(f"the anchor &{anchor} is defined twice", node.line)
        if len(self._open) + node.depth > MAX_DEPTH + 1:
            raise self.file.error(f"it is nested deeper than the limit of {MAX_DEPTH}", node.line)
        self._open.append(node)
        node.composed = super().compose_node(parent, index)
        self._open.pop()
        node.end = self._end(node)
        if anchor and not node.referent:
            self._anchored[anchor] = node
        self._add(node, self._open[-1])
        return node.composed

    def _end(self, node: Node) -> int:
        if node.is_block:
            return node.parts[-1].end
        end = int((node.event if node.referent else node.composed).end_mark.index)
        if getattr(node.event, "style", None) in ("|", ">"):  # These take in the breaks after them.
            while self.file.text[end - 1].isspace():
                end -= 1
        return end

    def _add(self, node: Node, holder: Node) -> None:
        is_key = holder.is_mapping and len(holder.parts) % 2 == 0
        # Such a key looks indented, but lies outside its section.
        looks_indented = is_key and getattr(node.event, "value", "")[:1].isspace()
        if looks_indented and (odd := self.file.lookalike(node.line)):
            raise odd
        if holder.is_mapping and not is_key:
            node.key = holder.parts[-1]
        holder.parts.append(node)
        holder.size += node.size - is_key
        holder.depth = max(holder.depth, node.depth + 1)
        if holder.size > MAX_VALUES:
            message = f"with its aliases expanded, it is past the limit of {MAX_VALUES:,} values"
            raise self.file.error(message, node.line)
