"""A redistribution as one rank's nodes."""

from collections.abc import Iterable, Iterator

from stratckpt.operators.cluster import Cluster
from stratckpt.operators.graph import Graph, GraphBuilder, Value, span
from stratckpt.operators.names import Naming
from stratckpt.operators.redistribution.plan import Redistribution, Reshape
from stratckpt.operators.redistribution.steps import RedistributionStep


def redistribution_graph(plan: Redistribution, cluster: Cluster, naming: Naming) -> Graph:
    """One rank's subgraph for a redistribution.

    Its nodes are named after the node that produces the tensor, which `naming` describes.
    """
    graph = GraphBuilder(naming, cluster)
    names = (naming.redistribution(place, op) for place, op in enumerate(plan.primitives))
    return graph.finish(
        [add_moves(graph, plan, graph.input("x", plan.source.slice_shape()), names)]
    )


def add_moves(graph: GraphBuilder, plan: Redistribution, x: Value, names: Iterable[str]) -> Value:
    """Append a plan's moves to `graph`. `names` has one name for each of the plan's primitives."""
    unused = iter(names)
    for move in plan.moves:
        if isinstance(move, Reshape):
            x = graph.add("Reshape", [x], [move.shape], next(unused), shape=move.shape)
        else:
            x = _add_step(graph, move, x, unused)
    return x


def _add_step(
    graph: GraphBuilder, step: RedistributionStep, x: Value, names: Iterator[str]
) -> Value:
    if step.concat_dim is None:
        assert step.split_dim is not None
        length = x.shape[step.split_dim] // step.count
        start = length * graph.cluster.coordinate(step.mesh, step.axis)
        return graph.slice(x, span(x.shape, step.split_dim, start, start + length), next(names))
    group = graph.cluster.group(step.mesh, [step.axis])
    if step.split_dim is not None:
        dims = {"split_dim": step.split_dim, "concat_dim": step.concat_dim}
        return graph.collective("AlltoAll", x, group, next(names), split_count=step.count, **dims)
    stacked = graph.collective("AllGather", x, group, next(names))
    if step.concat_dim == 0:
        return stacked
    blocks = graph.split(stacked, step.count, next(names))
    return graph.concat([blocks], step.concat_dim, next(names))
