"""Reading the nodes of an .ir dump."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from stratckpt.findings import FormatError

_NODE_START = re.compile(r"\s+(?:(%\d+)(?:\(.*?\))? = |(?=Return\())")
_NODE_END = re.compile(r"\s*(?:#|: \(|$)")
_PUNCTUATION = re.compile(r'"[^"]*"|[][(){},]')
_FULL_NAME = re.compile(r"\s+# Fullname with scope: \((.*)\)")
_TENSOR_TYPE = re.compile(r"Tensor\[(\w+)\]\]?, \((-?\d{1,18}(?:, -?\d{1,18})*|)\)")


@dataclass
class IrNode:
    id: str
    """Such as `%17`: unique within a subgraph. Empty for `Return`."""
    op: str
    operands: list[str]
    instance_name: str
    primitive_attrs: dict[str, str]
    primal_attrs: dict[str, str]
    full_name: str = ""
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    """The shape of the node's first result."""


@dataclass
class Subgraph:
    name: str
    nodes: dict[str, IrNode] = field(default_factory=dict)
    """The numbered nodes, in topological order."""


@dataclass(frozen=True)
class Dump:
    subgraphs: list[Subgraph]
    reuses_cells: bool
    """Whether the dump shows that the network uses `lazy_inline`."""


def parse_dump(text: str, where: object = "") -> Dump:
    subgraphs, reuses_cells = [], False
    lines = enumerate(text.replace("\r\n", "\n").split("\n"), 1)
    for _, line in lines:
        reuses_cells |= line.startswith("cell_reuse:")
        if line.startswith("subgraph @"):
            name = line.removeprefix("subgraph @").partition("(")[0]
            subgraphs.append(_subgraph(name, lines, where))
    if not subgraphs:
        raise FormatError(
            "not a MindSpore graph dump: it has no subgraph",
            where=where,
            hint="run with MS_DEV_SAVE_GRAPHS=1, and pass the file NN_validate_NNNN.ir",
        )
    declared = re.search(r"^# Total subgraphs: (\d{1,9})\s", text, re.MULTILINE)
    if declared and int(declared[1]) > len(subgraphs):
        raise _cut_short(f"it has {len(subgraphs)} of its {declared[1]} subgraphs", where)
    return Dump(subgraphs, reuses_cells)


def _subgraph(name: str, lines: Iterator[tuple[int, str]], where: object) -> Subgraph:
    subgraph, node = Subgraph(name), None
    pending: list[str] = []  # A tensor's value can run over several lines.
    for number, line in lines:
        starts, closes = _NODE_START.match(line), line.rstrip() == "}"
        if pending and (starts or closes or (line and _NODE_END.match(line))):
            node = _node(" ".join(pending), f"{where}:{number - len(pending)}")
            pending = []
            if node.id in subgraph.nodes:
                raise FormatError(f"node {node.id} appears twice", where=f"{where}:{number}")
            if node.id:
                subgraph.nodes[node.id] = node
        if closes:
            return subgraph
        if starts or pending:
            pending.append(line)
        elif node and (full_name := _FULL_NAME.match(line)):
            node.full_name = full_name[1]
        elif node and line.lstrip().startswith(": ("):
            if result := _TENSOR_TYPE.search(line.partition(" -> ")[2]):
                node.dtype, node.shape = result[1], integers(result[2])
        elif not _NODE_END.match(line) and line.lstrip().startswith("%"):
            raise FormatError("cannot read this node", where=f"{where}:{number}")
    raise _cut_short(f"subgraph @{name} never closes", where)


def _node(text: str, where: str) -> IrNode:
    start = _NODE_START.match(text)
    assert start
    groups = list(_groups(text[start.end() :], where))
    # An indirect call has brackets of its own before its operands: %7[@graph](…).
    place = next((i for i, (_, bracket, _) in enumerate(groups) if bracket == "("), None)
    if place is None:
        raise FormatError("this node has no operand list", where=where)
    blocks = [(label, _attributes(items)) for label, _, items in groups[place + 1 :]]
    plain = {key: value for label, block in blocks if not label for key, value in block.items()}
    labelled = dict(blocks)
    return IrNode(
        start[1] or "",
        groups[0][0].removeprefix("PrimFunc_"),
        groups[place][2],
        plain.get("instance name", ""),
        labelled.get("primitive_attrs:", {}),
        labelled.get("cnode_primal_attrs:", {}),
    )


def _groups(text: str, where: str) -> Iterator[tuple[str, str, list[str]]]:
    """Each outermost bracket: the text before it, its kind, and its comma-separated items."""
    depth = cursor = 0
    label = bracket = ""
    items: list[str] = []
    for token in _PUNCTUATION.finditer(text):
        mark = token[0]
        opens, closes = mark in "([{", mark in ")]}"
        if opens and depth == 0:
            label, bracket, items = text[cursor : token.start()].strip(), mark, []
            cursor = token.end()
        elif depth == 1 and (closes or mark == ","):
            if item := text[cursor : token.start()].strip():
                items.append(item)
            cursor = token.end()
            if closes:
                yield label, bracket, items
        depth += opens - closes
        if depth < 0:
            break
    if depth:
        raise FormatError("this node's brackets do not match", where=where)


def _attributes(items: list[str]) -> dict[str, str]:
    pairs = (item.partition(":") for item in items)
    return {key: value.strip().strip('"') for key, _, value in pairs}


def integers(text: str) -> tuple[int, ...]:
    """
    >>> integers("(I64(0), I64(4))"), integers('("17", "-1")')
    ((0, 4), (17, -1))
    """
    return tuple(map(int, re.findall(r"(?<![\w-])-?[0-9]{1,18}\b", text)))


def _cut_short(why: str, where: object) -> FormatError:
    return FormatError(f"the dump is cut short: {why}", where=where, hint="copy or dump it again")
