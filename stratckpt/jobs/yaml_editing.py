"""Editing a YAML's text until it has the wanted values. Comments, anchors and layout stay.

Each round replaces what differs, and reads the text again. Values go first where they are written
out, so that their aliases follow. An alias that still differs is written out in a later round.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from stratckpt.errors import StratckptError
from stratckpt.jobs.yaml_text import Node, YamlText
from stratckpt.jobs.yaml_values import JobError, block_lines, same, spelled

_MAX_ROUNDS = 8
_REST_OF_LINE = re.compile(r"[^\r\n]*")


class _Edit(NamedTuple):
    start: int
    end: int
    text: str
    replaced: Node | None = None
    can_wait: bool = False
    """Whether the value comes through an alias, so that an edit of its anchor may mend it."""


def with_values(file: YamlText, wanted: dict[Any, Any]) -> str:
    for _ in range(_MAX_ROUNDS):
        try:
            if same(file.values, wanted):
                return file.text
        except JobError:  # Of an edit's making, so its message would mislead.
            break
        edits = list(_edits(file.text, file.root, file.values, wanted))
        edits = [edit for edit in edits if not edit.can_wait] or edits
        file = YamlText(file.path, _applied(file.text, [*_orphans(file.root, edits), *edits]))
    raise StratckptError(
        "its YAML is written in a way that cannot be edited",
        where=file.path,
        hint="write its settings as plain `key: value` lines, without tags or `?` keys",
    )


def _edits(text: str, node: Node, found: Any, wanted: Any) -> Iterator[_Edit]:
    if same(found, wanted):
        return
    if node.is_mapping and isinstance(found, dict) and isinstance(wanted, dict):
        added, merged = {}, {}
        for key, value in ({key: None for key in found if key not in wanted} | wanted).items():
            if key in node.children:
                yield from _edits(text, node.children[key], found[key], value)
            elif key not in found:
                added[key] = value
            elif not same(found[key], value):
                merged[key] = value
        if added or merged:
            yield _addition(text, node, added or merged)._replace(can_wait=not added)
    elif node.is_list and isinstance(wanted, list) and len(wanted) == len(node.parts):
        for part, old, new in zip(node.parts, found, wanted, strict=True):
            yield from _edits(text, part, old, new)
    else:
        yield _replacement(text, node, wanted)


def _replacement(text: str, node: Node, value: object) -> _Edit:
    anchor = f"&{node.event.anchor} " if node.event.anchor and not node.referent else ""
    new = anchor + spelled(value)
    if not (node.is_block and node.key):
        can_wait = node.referent is not None
        return _Edit(node.start, node.end, " " * node.is_empty + new, node, can_wait)
    # The old lines stay, as comments.
    start, end = text.index(":", node.key.end) + 1, node.end
    first, newline, rest = text[start:end].partition("\n")
    remark = first[first.index(" #") :] if " #" in first else "\r" * first.endswith("\r")
    rest = re.sub(r"(?m)^( *)(?=[^\s#])", r"\1# ", rest)
    return _Edit(start, end, f" {new}{remark}{newline}{rest}", node)


def _addition(text: str, mapping: Node, entries: dict[Any, Any]) -> _Edit:
    if not mapping.is_block:
        at = mapping.parts[-1].end if mapping.parts else mapping.end - 1
        return _Edit(at, at, ", " * bool(mapping.parts) + spelled(entries)[1:-1])
    newline = "\r\n" if "\r\n" in text else "\n"
    indent = " " * mapping.parts[-2].event.start_mark.column
    rest = _REST_OF_LINE.match(text, mapping.end)
    at = rest.end() if rest else mapping.end
    return _Edit(at, at, "".join(newline + indent + line for line in block_lines(entries)))


def _orphans(root: Node, edits: list[_Edit]) -> Iterator[_Edit]:
    """Write out the aliases whose anchors are in text that the edits remove."""
    replaced = [edit.replaced for edit in edits if edit.replaced]
    gone = {node for top in replaced for node in top.written()}
    anchors = gone.difference(replaced)
    for node in root.written():
        if node.referent in anchors and node not in gone:
            yield _Edit(node.start, node.end, spelled(node.value))


def _applied(text: str, edits: list[_Edit]) -> str:
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: edit.start):  # Stable: inner entries come first.
        pieces += [text[done : edit.start], edit.text]
        done = edit.end
    return "".join(pieces) + text[done:]
