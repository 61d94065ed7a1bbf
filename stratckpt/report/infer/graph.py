"""A generated subgraph as JSON, as text and for Graphviz."""

import sys

from stratckpt.operators.graph import Argument, Graph, Node, Value
from stratckpt.report.console import say, say_paragraph
from stratckpt.text import printable, ranges


def document(graph: Graph) -> dict[str, object]:
    return {
        "inputs": [{"id": value.label, "shape": value.shape} for value in graph.inputs],
        "nodes": [
            {
                "id": node.label,
                "op": node.op,
                "instance_name": node.name or None,
                "operands": list(map(_reference, node.operands)),
                "attrs": dict(node.attrs),
                "shapes": node.shapes,
            }
            for node in graph.nodes
        ],
        "outputs": [value.label for value in graph.outputs],
    }


def show(graph: Graph) -> None:
    for value in graph.inputs:
        say(("input ", "bold"), f"{value.label}: {_shapes(value)}")
    for node in graph.nodes:
        operands = ", ".join(str(_reference(operand)) for operand in node.operands)
        say(f"{node.label} = ", (node.op, "bold"), f"({operands}): {_shapes(node)}")
        if details := [f"name={node.name}"] * bool(node.name) + _attributes(node):
            say_paragraph(" ".join(details), " " * 5)
    say(("return ", "bold"), ", ".join(value.label for value in graph.outputs))


def show_dot(graph: Graph) -> None:
    lines = ["digraph {", '  node [shape=box, fontname="monospace", fontsize=10]']
    for value in graph.inputs:
        label = _quoted(value.label, _shapes(value))
        lines.append(f"  {_quoted(value.label)} [label={label}, shape=ellipse]")
    for node in graph.nodes:
        constants = [str(operand) for operand in node.operands if not isinstance(operand, Value)]
        label = _quoted(node.op, node.name, *constants, *_attributes(node), _shapes(node))
        # A collective's group is a name. A convolution's group is a number.
        communicates = isinstance(node.attrs.get("group"), str)
        fill = ", style=filled, fillcolor=lightblue" if communicates else ""
        lines.append(f"  {_quoted(node.label)} [label={label}{fill}]")
        lines += [
            f"  {_quoted(operand.label)} -> {_quoted(node.label)}"
            for operand in node.operands
            if isinstance(operand, Value)
        ]
    lines += [f"  {_quoted(value.label)} [peripheries=2]" for value in graph.outputs]
    sys.stdout.write("\n".join([*lines, "}\n"]))


def _reference(operand: Argument) -> str | float:
    return operand.label if isinstance(operand, Value) else operand


def _shapes(value: Value) -> str:
    if len(value.shapes) > 1 and len(set(value.shapes)) == 1:
        return f"{len(value.shapes)} × {list(value.shapes[0])}"
    return ", ".join(str(list(shape)) for shape in value.shapes)


def _attributes(node: Node) -> list[str]:
    return [f"{key}={_attribute(key, value)}" for key, value in node.attrs.items()]


def _attribute(key: str, value: object) -> str:
    if not isinstance(value, tuple | list):
        return str(value)
    if key == "group_rank_ids":
        return f"[{ranges(value).replace(', ', ',')}]"
    return f"[{','.join(_attribute('', item) for item in value)}]"


def _quoted(*lines: str) -> str:
    """A DOT string. Graphviz reads backslash escapes and HTML entities even in plain labels."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines if line) + '"'
