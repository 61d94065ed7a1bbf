"""The strategies that the compiler's search considers for a convolution, and their costs."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from math import prod

from stratckpt.core.box import Shape
from stratckpt.core.cuts import OperandCuts, OperatorCuts
from stratckpt.operators.call import Call
from stratckpt.operators.errors import CaseError, Refused
from stratckpt.operators.families.convolution import Conv2D
from stratckpt.operators.graph import resized
from stratckpt.operators.infer import check_cluster, family_of
from stratckpt.operators.sharding import OperatorSharding

_WHOLE = (1, 1, 1, 1)
_BACKWARD_WEIGHT = 0.001


@dataclass(frozen=True)
class Search:
    mode: str = "sharding_propagation"
    fully_use_devices: bool = False
    weights: Collection[int] = (1,)
    """The inputs that are parameters, and so have gradients to sum."""
    element_size: int = 4


@dataclass(frozen=True)
class SearchCandidate:
    """A strategy that the search considers, with its costs in bytes.

    The compiler charges nothing for halos or the forward AllReduce.
    """

    strategy: OperatorCuts
    computation: int
    backward_communication: int
    weighted_communication: float
    halo_refusal: Refused | None
    """Why the compiler would fail later, if its search chose this one."""


def data_parallel(call: Call) -> OperatorCuts:
    """The default strategy of a convolution: only the batch is cut."""
    _convolution(call)
    return ((call.cluster.stage_devices, 1, 1, 1), _WHOLE)


def candidates(call: Call, search: Search) -> list[SearchCandidate]:
    """The valid strategies, in the compiler's order. `call.strategy` is ignored."""
    convolution = _convolution(call)
    check_cluster(call.cluster)
    if call.op == "Conv2DBackpropInput":
        raise Refused(
            "no-search",
            "the compiler cannot enumerate strategies for Conv2DBackpropInput",
            hint="give a strategy, or ask about Conv2DTranspose, which shards alike",
        )
    strategies = [data_parallel(call)]
    if search.mode == "sharding_propagation" and not call.legacy:
        channels = 0 if convolution.transposed else 1
        cuts = _input_cuts(call.shapes[0], call.cluster.stage_devices, search.fully_use_devices)
        strategies = [(x, resized(_WHOLE, channels, x[1])) for x in cuts]
    found, refusals = [], []
    for strategy in strategies:
        try:
            sharding = _convolution(replace(call, strategy=strategy)).shard_unchecked()
        except Refused as refusal:
            refusals.append(refusal)
        else:
            found.append(_priced(sharding, search))
    if not found:
        raise refusals[0]
    return found


def _convolution(call: Call) -> Conv2D:
    family = family_of(call.op)
    if not issubclass(family, Conv2D):
        raise CaseError(
            f"{call.op} needs a strategy; only convolutions can do without",
            hint='add "strategy" to the case, or one --cut per input',
        )
    return family(call)


def _input_cuts(shape: Shape, devices: int, fully_used: bool) -> list[OperandCuts]:
    binary = devices & -devices
    listed = [x for x in _binary_cuts(shape, binary) if not fully_used or prod(x) in (1, binary)]
    if (odd := devices // binary) == 1:
        return listed
    widened = [
        resized(cuts, dim, parts * odd)
        for cuts in listed
        for dim, parts in enumerate(cuts)
        if shape[dim] % (parts * odd) == 0
    ]
    return [*widened, _WHOLE]


def _binary_cuts(shape: Shape, budget: int) -> Iterator[OperandCuts]:
    """Powers of two that divide their dims and multiply to at most `budget`."""
    if not shape:
        yield ()
        return
    parts = 1
    while parts <= budget and shape[0] % parts == 0:
        yield from ((parts, *rest) for rest in _binary_cuts(shape[1:], budget // parts))
        parts *= 2


def _priced(sharding: OperatorSharding, search: Search) -> SearchCandidate:
    strategy, devices = sharding.call.strategy, sharding.mesh.devices
    sizes = [prod(shape) * search.element_size for shape in sharding.input_slices]
    backward = sum(sizes[index] for index in search.weights if prod(strategy[index]) < devices)
    tie_break = strategy[0][0] == devices  # The compiler favours data parallelism.
    halo_refusal = None
    try:
        assert sharding.halos
        sharding.halos.check()
    except Refused as refusal:
        halo_refusal = refusal
    return SearchCandidate(
        strategy,
        sum(sizes) - tie_break,
        backward - (tie_break and backward > 1),
        round(_BACKWARD_WEIGHT * backward, 3),
        halo_refusal,
    )
