"""The one builder behind every generated subgraph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stratckpt.core.box import Box, Shape
from stratckpt.operators.cluster import Cluster
from stratckpt.operators.names import Naming


@dataclass(frozen=True)
class Value:
    """An input of the graph, or the result of a node, which may be a tuple of tensors."""

    label: str
    shapes: tuple[Shape, ...]

    @property
    def shape(self) -> Shape:
        [shape] = self.shapes
        return shape


Argument = Value | int | float


@dataclass(frozen=True)
class Node(Value):
    op: str
    name: str
    """The instance name. Helper nodes such as TupleGetItem have none."""
    operands: tuple[Argument, ...]
    attrs: Mapping[str, object]


@dataclass(frozen=True)
class Graph:
    """Nodes in an order in which they can run."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]


class GraphBuilder:
    """Builds one rank's graph, and numbers its primitives as MindSpore's GenerateGraph does."""

    def __init__(self, naming: Naming, cluster: Cluster) -> None:
        self.naming = naming
        self.cluster = cluster
        self._inputs: list[Value] = []
        self._nodes: list[Node] = []
        self._primitives = 0

    def input(self, label: str, shape: Shape) -> Value:
        self._inputs.append(Value(label, (shape,)))
        return self._inputs[-1]

    def add(
        self,
        op: str,
        operands: Sequence[Argument],
        shapes: Sequence[Shape],
        name: str | None = None,
        /,
        **attrs: object,
    ) -> Node:
        """Append a node. Without a `name`, it takes the next number."""
        name = self.next_name() if name is None else name
        label = f"%{len(self._nodes)}"
        self._nodes.append(Node(label, tuple(shapes), op, name, tuple(operands), attrs))
        return self._nodes[-1]

    def next_name(self, op: str = "") -> str:
        """The next numbered name. Give `op` if the primitive has attributes, as MindSpore does."""
        self._primitives += 1
        return self.naming.replacement(self._primitives, op)

    def skip(self, count: int) -> None:
        """Leave numbers unused, for primitives that MindSpore makes and this graph omits."""
        self._primitives += count

    def finish(self, outputs: Sequence[Value]) -> Graph:
        return Graph(tuple(self._inputs), tuple(self._nodes), tuple(outputs))

    # Primitives whose shapes follow from their operands'.

    def pointwise(self, op: str, first: Value, *others: Argument, name: str | None = None) -> Node:
        return self.add(op, [first, *others], [first.shape], name)

    def item(self, values: Value, index: int) -> Node:
        return self.add("TupleGetItem", [values], [values.shapes[index]], "", index=index)

    def slice(self, value: Value, box: Box, name: str | None = None) -> Node:
        bounds = {"begin": box.start, "end": box.stop, "strides": (1,) * len(box.start)}
        return self.add("StridedSlice", [value], [box.shape], name, **bounds)

    def split(self, value: Value, count: int, name: str | None = None) -> Node:
        piece = resized(value.shape, 0, value.shape[0] // count)
        return self.add("Split", [value], [piece] * count, name, axis=0, output_num=count)

    def concat(self, values: Sequence[Value], dim: int, name: str | None = None) -> Node:
        """Append a Concat. A tuple among `values` stands for all its tensors."""
        shapes = [shape for value in values for shape in value.shapes]
        joined = resized(shapes[0], dim, sum(shape[dim] for shape in shapes))
        return self.add("Concat", values, [joined], name, axis=dim)

    def collective(
        self, op: str, value: Value, group: tuple[int, ...], name: str, **attrs: int | str
    ) -> Node:
        shape = list(value.shape)
        if op in ("AllGather", "AlltoAll"):
            shape[int(attrs.get("concat_dim", 0))] *= len(group)
        if op in ("ReduceScatter", "AlltoAll"):
            shape[int(attrs.get("split_dim", 0))] //= len(group)
        members = {"group": self.cluster.name_of(group), "group_rank_ids": group}
        return self.add(op, [value], [tuple(shape)], name, **attrs, **members)


def resized(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def span(shape: Shape, dim: int, start: int, stop: int) -> Box:
    """All of `shape`, except on `dim`."""
    return Box.whole(shape).with_span(dim, start, stop)
