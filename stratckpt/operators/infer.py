"""From a strategy to layouts and subgraphs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from math import lcm

from stratckpt.core.cuts import OperatorCuts
from stratckpt.core.devices import CLUSTER_SIZES, is_cluster_size
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import LayoutError
from stratckpt.operators.call import Call, as_strategy
from stratckpt.operators.cluster import Cluster
from stratckpt.operators.errors import CaseError, Refused
from stratckpt.operators.family import REPEATS_LAST, OperatorFamily, check_arity, families
from stratckpt.operators.graph import Graph, GraphBuilder
from stratckpt.operators.names import Naming
from stratckpt.operators.sharding import OperatorSharding

_NEVER_SAVED = {"Reshape"}
"""Operators whose layouts come from their neighbours, so that a strategy alone tells nothing."""


def family_of(op: str) -> type[OperatorFamily]:
    if op not in families():
        raise CaseError(f"no rule for operator {op!r}", hint=suggestion(op, families()))
    return families()[op]


def infer(call: Call) -> OperatorSharding:
    """The layouts that the compiler gives `call`. Raises `Refused` if it would give none."""
    return _checked(call).shard()


def operator_graph(call: Call, naming: Naming) -> Graph:
    """The subgraph that replaces the operator on the call's rank."""
    family = _checked(call)
    sharding = family.shard()
    graph = GraphBuilder(naming, call.cluster)
    inputs = list(map(graph.input, family.inputs, sharding.input_slices))
    return graph.finish(family.build(graph, sharding, inputs))


def possible_input_layouts(
    op: str, strategy: Sequence[Sequence[int]], devices: int
) -> list[tuple[Layout, ...]] | None:
    """The input layouts that a strategy can give, since its file has no shapes or attributes.

    Those of the most usual attributes come first. Layouts that a file would store alike appear
    once, and a manual split has no row counts. `devices` is the size of one stage. The result is
    None for an unknown operator, and for an empty strategy, which `shard(Layout)` leaves.
    Raises `Refused` only if no shapes and attributes make the strategy valid.

    >>> [x.spelled_map for x in possible_input_layouts("MatMul", [[2, 1], [4, 1]], 8)[0]]
    [[2, 1], [0, 1]]
    """
    if op not in families() or op in _NEVER_SAVED or not strategy:
        return None
    outcome = _possibilities(op, as_strategy(strategy), devices)
    if isinstance(outcome, Refused):
        raise Refused(outcome.rule, outcome.reason)
    return list(outcome) or None


def check_cluster(cluster: Cluster) -> None:
    if not is_cluster_size(cluster.devices):
        raise Refused(
            "cluster-size",
            f"the cluster has {cluster.devices} devices; expected {CLUSTER_SIZES}",
        )


def suggestion(word: str, known: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in sorted(known, reverse=True)}
    if close := get_close_matches(word.lower(), by_lower_case, n=1):
        return f"did you mean {by_lower_case[close[0]]}?"
    return f"expected one of: {', '.join(sorted(by_lower_case.values()))}"


def _checked(call: Call) -> OperatorFamily:
    family = family_of(call.op)(call)
    check_cluster(call.cluster)
    _check_cuts(call.strategy + (call.out_strategy or ()), call.cluster.devices)
    return family


def _check_cuts(strategy: OperatorCuts, cluster_devices: int | None = None) -> None:
    binary = cluster_devices is not None and cluster_devices.bit_count() == 1
    for parts in (parts for cuts in strategy for parts in cuts):
        if parts < 1:
            raise Refused("positive-cuts", f"a dim is cut into {parts} parts; expected at least 1")
        if binary and parts.bit_count() != 1:
            raise Refused(
                "power-of-two",
                f"a dim is cut into {parts} parts; on {cluster_devices} devices, "
                "every cut must be a power of two",
            )


@lru_cache(maxsize=4096)
def _possibilities(
    op: str, strategy: OperatorCuts, devices: int
) -> tuple[tuple[Layout, ...], ...] | Refused:
    """Each set of input layouts that a strategy can give.

    A refusal is returned and not raised, so that the cache keeps it too.
    """
    family = families()[op]
    try:
        _check_cuts(strategy)
        check_arity(op, strategy, family.inputs)
    except Refused as refusal:
        return refusal
    length = 2 * lcm(*(parts for cuts in strategy for parts in cuts))
    shapes = tuple((length,) * len(cuts) for cuts in strategy)
    usual = list(family.variants(Call(op, shapes, strategy, Cluster(devices))))
    rare = [replace(call, attrs={**call.attrs, REPEATS_LAST: False}) for call in usual]
    outcomes: dict[tuple[Layout, ...], tuple[Layout, ...]] = {}
    refusals = []
    for call in usual + rare:
        try:
            layouts = tuple(replace(x.layout, row_blocks=()) for x in family(call).shard().inputs)
        except Refused as refusal:
            refusals.append(refusal)
        except LayoutError:  # Too large for stratckpt, though the compiler may accept it.
            return ()
        else:
            outcomes.setdefault(tuple(layout.squeezed() for layout in layouts), layouts)
    return tuple(outcomes.values()) or refusals[0]
