"""Pairing the two products in a MatMul's gradient: dx for the activation, dw for the weight.

Nothing waits for a dw until the optimizer, so it can run during the collectives that follow dx.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from stratckpt.operators.dumps.parser import Dump, IrNode, Subgraph, integers

MATMULS = {"MatMul", "BatchMatMul", "MatMulExt", "BatchMatMulExt", "GroupedMatmul"}
COLLECTIVES = {
    *("AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Send", "Receive"),
    *("AllGatherV", "ReduceScatterV", "AlltoAll", "AllToAll", "AlltoAllV", "AllToAllv"),
    *("AlltoAllVC", "NeighborExchange", "NeighborExchangeV2"),
}
_PASS_TO_ACCUMULATOR = {"Load", "Cast", "Depend", "Reshape", "TupleGetItem"}
_PARAMETER = re.compile(r"%para|\$\(@.*:para")
_FORWARD_ID = "forward_unique_id"


@dataclass(frozen=True)
class Between:
    collective: IrNode
    independent: bool
    """Neither this collective nor the dw needs the other's result, so they can overlap."""

    @property
    def ranks(self) -> tuple[int, ...]:
        attrs = self.collective.primitive_attrs
        return integers(attrs.get("group_rank_ids") or attrs.get("rank_list", ""))


@dataclass(frozen=True)
class Pair:
    subgraph: str
    dx: IrNode
    dw: IrNode
    merged: bool
    """Whether the dw computes this node's weight gradient along with others'."""
    between: list[Between]

    @property
    def forward_unique_id(self) -> str:
        return self.dx.primal_attrs[_FORWARD_ID]


@dataclass(frozen=True)
class Pairing:
    nodes: int
    lazy_inline: bool
    pairs: list[Pair]
    dx_matmuls: list[IrNode]
    """Backward products with a parameter among their operands."""
    unpaired: list[tuple[str, IrNode]]


def pair_gradients(dump: Dump, *, lazy_inline: bool | None = None) -> Pairing:
    lazy_inline = dump.reuses_cells if lazy_inline is None else lazy_inline
    pairs, dx_matmuls, unpaired = [], [], []
    for graph in dump.subgraphs:
        by_forward_id = defaultdict(list)
        for node in graph.nodes.values():
            if _FORWARD_ID in node.primal_attrs:
                by_forward_id[node.primal_attrs[_FORWARD_ID]].append(node)
        products = [
            n for n in graph.nodes.values() if n.op in MATMULS and _FORWARD_ID in n.primal_attrs
        ]
        reading = {node.id for node in products if _reads_parameter(graph, node)}
        dws = _accumulated(graph) if lazy_inline else {node.id for node in products} - reading
        direct = _direct_pairs(by_forward_id.values(), dws.__contains__)
        merged = {
            node.id: dw
            for dw in direct.values()
            for forward_id in _merged_ids(graph.nodes[dw])
            for node in by_forward_id.get(forward_id, ())
            if node.id != dw
        }
        dw_of = direct | merged
        schedule = _Schedule(graph, set(dw_of.values()))
        pairs += [
            Pair(graph.name, node, graph.nodes[dw], dw != direct.get(dx), schedule.between(dx, dw))
            for dx, node in graph.nodes.items()
            if (dw := dw_of.get(dx))
        ]
        paired = {*dw_of, *dw_of.values()}
        dx_matmuls += [node for node in products if node.id in reading]
        unpaired += [(graph.name, node) for node in products if node.id not in paired]
    nodes = sum(len(graph.nodes) for graph in dump.subgraphs)
    return Pairing(nodes, lazy_inline, pairs, dx_matmuls, unpaired)


def _direct_pairs(groups: Iterable[list[IrNode]], is_dw: Callable[[str], bool]) -> dict[str, str]:
    dw_of = {}
    for group in groups:
        match [node.id for node in group if node.op in MATMULS]:
            case [first, second] if is_dw(second):
                dw_of[first] = second
            case [first, second] if is_dw(first):
                dw_of[second] = first
    return dw_of


def _merged_ids(dw: IrNode) -> list[str]:
    return re.findall(r"(?<!\w)\d+", dw.primal_attrs.get("forward_unique_id_list", ""))


def _reads_parameter(graph: Subgraph, product: IrNode) -> bool:
    """Whether a product has a parameter among its operands.

    Like the compiler, this does not look through Cast, so it misses a weight that is cast.
    """
    for operand in product.operands:
        seen = set()
        while (
            (node := graph.nodes.get(operand)) and node.op in ("Load", "Depend") and node.operands
        ):
            if operand in seen:  # Only a damaged dump has a cycle.
                break
            seen.add(operand)
            operand = node.operands[0]
        gathers_weight = (
            node and node.op == "AllGather" and "parallel_optimizer" in node.instance_name
        )
        if gathers_weight or _PARAMETER.match(operand):
            return True
    return False


def _accumulated(graph: Subgraph) -> set[str]:
    """The nodes whose results reach an AssignAdd unchanged."""
    found: set[str] = set()
    for node in reversed(graph.nodes.values()):
        if node.op == "AssignAdd" or (node.id in found and node.op in _PASS_TO_ACCUMULATOR):
            found.update(node.operands)
    return found


class _Schedule:
    """The order of a subgraph's collectives, and how they and its dw nodes depend on each other."""

    def __init__(self, graph: Subgraph, dws: set[str]) -> None:
        self.place = {key: place for place, key in enumerate(graph.nodes)}
        self.collectives = [node for node in graph.nodes.values() if node.op in COLLECTIVES]
        self.places = [self.place[node.id] for node in self.collectives]
        tracked = [*dws, *(node.id for node in self.collectives)]
        self.bit = {key: 1 << number for number, key in enumerate(tracked)}
        # One pass gives every node the set of tracked nodes upstream of it, as a bit mask.
        self.upstream: dict[str, int] = {}
        for key, node in graph.nodes.items():
            mask = self.bit.get(key, 0)
            for operand in node.operands:
                mask |= self.upstream.get(operand, 0)
            self.upstream[key] = mask

    def between(self, dx: str, dw: str) -> list[Between]:
        first, last = sorted((self.place[dx], self.place[dw]))
        inside = self.collectives[bisect_right(self.places, first) : bisect_left(self.places, last)]
        return [
            Between(node, not (self._needs(dw, node.id) or self._needs(node.id, dw)))
            for node in inside
        ]

    def _needs(self, consumer: str, producer: str) -> bool:
        return bool(self.upstream[consumer] & self.bit[producer])
