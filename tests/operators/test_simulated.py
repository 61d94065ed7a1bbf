"""Generated graphs, run on every rank, give each rank its slice of the unsharded result."""

from collections import Counter
from dataclasses import replace
from math import prod

import numpy as np
import pytest

from stratckpt.operators import CaseError, Refused
from stratckpt.operators.cases.redistribution import read_redistribution_case
from stratckpt.operators.cases.split import read_split_case
from stratckpt.operators.cluster import Cluster
from stratckpt.operators.infer import infer, operator_graph
from stratckpt.operators.names import Naming
from stratckpt.operators.redistribution.nodes import redistribution_graph
from tests.operators.random_cases import Cases
from tests.operators.simulator import compute, run, shard
from tests.operators.support import call_of

NAMING = Naming("op", "Default/op-op0")


def slice_of(array, tensor, rank):
    layout = tensor.layout
    return shard(array, layout.mesh.sizes, layout.spelled_map, rank, layout.row_blocks)


def operands_of(case, call, numbers):
    arrays = [numbers.uniform(-2, 2, shape) for shape in call.shapes]
    if "int_inputs" in case:
        table, indices = call.shapes
        arrays[1] = numbers.integers(table[call.attrs.get("axis", 0)], size=indices)
    if rows := infer(call).inputs[0].layout.row_blocks:
        # A manual split trusts each block of columns to look up only its own rows.
        stops = np.cumsum(rows).repeat(indices[-1] // len(rows))
        arrays[1] = numbers.integers(
            stops - np.repeat(rows, len(stops) // len(rows)), stops, indices
        )
    return arrays


def simulate_operator(case, numbers):
    """Returns the operators that ran."""
    call = call_of(case)
    sharding, arrays = infer(call), operands_of(case, call, numbers)
    whole = compute(call.op, arrays, call.attrs)
    ranks = range(case["devices"])
    graphs = [operator_graph(replace(call, cluster=Cluster(len(ranks), r)), NAMING) for r in ranks]
    pairs = list(zip(arrays, sharding.inputs, strict=True))
    results = run(graphs, [[slice_of(*pair, rank) for pair in pairs] for rank in ranks])
    whole = whole if isinstance(whole, list) else [whole]
    for rank, outputs in enumerate(results):
        for found, array, tensor in zip(outputs, whole, sharding.outputs, strict=True):
            expected = slice_of(array, tensor, rank)
            assert found.shape == expected.shape, case
            assert np.allclose(found, expected, rtol=1e-9, atol=1e-9), case
    return {node.op for graph in graphs for node in graph.nodes}


@pytest.mark.parametrize(
    ("family", "options", "count", "exercised"),
    [
        ("convolution", {}, 150, {"NeighborExchangeV2", "AllReduce"}),
        ("convolution", {"transposed": True}, 120, {"NeighborExchangeV2", "AllReduce"}),
        ("convolution", {"legacy": True}, 100, {"NeighborExchange"}),
        ("convolution", {"legacy": True, "transposed": True}, 100, {"NeighborExchange"}),
        ("matmul", {}, 150, {"AllReduce", "ReduceScatter", "AllGather"}),
        ("gather", {}, 180, {"AllReduce", "ReduceScatter", "EmbeddingLookup", "Sub"}),
        ("reduce", {}, 60, {"AllReduce", "RealDiv"}),
        ("rms_norm", {}, 30, {"AllReduce", "RmsNorm"}),
        ("reshape", {}, 30, {"AllGather", "Reshape"}),
        ("layer_norm", {}, 30, {"LayerNorm"}),
        ("arithmetic", {}, 60, {"Add"}),
        ("softmax", {}, 24, {"Softmax"}),
        ("bias", {}, 12, {"BiasAdd"}),
        ("transpose", {}, 12, {"Transpose"}),
        ("unary", {}, 18, {"ReLU"}),
    ],
    ids=lambda value: "+".join(value) or "plain" if isinstance(value, dict) else None,
)
def test_operator(family, options, count, exercised):
    numbers, ran = np.random.default_rng(0), Counter()
    sources = [Cases(0, devices) for devices in (4, 8, 4, 8, 16, 24)]
    for number in range(count):
        case = sources[number % len(sources)].draw(family, **options)
        try:
            infer(call_of(case))
        except (Refused, CaseError):
            continue
        ran.update(simulate_operator(case, numbers))
    assert all(ran[op] >= 3 for op in exercised), ran


def random_layout(cases, shape):
    matrix = cases.cuts(cases.pick(1, 2, 3, 4), full=True)
    tensor_map = [-1] * len(shape)
    for axis, size in enumerate(reversed(matrix)):
        dim = cases.random.randrange(len(shape))
        if shape[dim] % size == 0:
            tensor_map[dim] = axis
    return {"dev_matrix": matrix, "tensor_map": tensor_map, "shape": shape}


@pytest.mark.parametrize("alltoall", [False, True])
@pytest.mark.parametrize("devices", [8, 24])
def test_redistribution(devices, alltoall):
    cases, seen = Cases(alltoall, devices), set()
    for _ in range(60):
        shape = [cases.pick(1, 4, 6, 8, 24, 24) for _ in range(cases.pick(1, 2, 3, 3))]
        reshaped = cases.pick(shape, shape, shape[::-1], [prod(shape[:2]), *shape[2:]])
        sides = {"from": random_layout(cases, shape), "to": random_layout(cases, reshaped)}
        plan = read_redistribution_case({**sides, "enable_alltoall": alltoall}, "the case").plan
        whole = cases.random.sample(range(prod(shape)), prod(shape))
        before, after = (
            [
                shard(np.reshape(whole, side["shape"]), side["dev_matrix"], side["tensor_map"], r)
                for r in range(devices)
            ]
            for side in sides.values()
        )
        graphs = [redistribution_graph(plan, Cluster(devices, r), NAMING) for r in range(devices)]
        results = run(graphs, [[array] for array in before])
        for [found], expected in zip(results, after, strict=True):
            assert np.array_equal(found, expected), sides
        seen |= {*plan.primitives, "unified" if plan.unified else "gathered whole"}
    assert seen >= {"Reshape", "StridedSlice", "AllGather", "Concat", "unified", "gathered whole"}
    assert ("AlltoAll" in seen) == alltoall


def simulate_split(case, unsplit, numbers):
    """Whether the split computes the unsplit result, which its report must predict."""
    split = read_split_case(case, "the case")
    arrays = [numbers.uniform(-1, 1, value.shape) for value in split.graph.inputs]
    [[found]], expected = run([split.graph], [arrays]), unsplit(*arrays)
    same = found.shape == expected.shape and np.allclose(found, expected, rtol=1e-9, atol=1e-9)
    assert same == (split.misplaced is None), case
    return same


@pytest.mark.parametrize("mode", ["N", "H", "CIN", "COUT"])
def test_ratio_split(mode):
    cases, numbers, outcomes = Cases(mode, 2), np.random.default_rng(0), Counter()
    for _ in range(40):
        channels, depthwise = cases.pick(12, 17), cases.chance(0.3)
        kernel = [cases.pick(1, 2, 3, 3, 5) for _ in "HW"]
        devices = 2 if "C" in mode else cases.pick(2, 3)
        geometry = {
            "stride": [cases.pick(1, 1, 2) for _ in "HW"],
            "pad_list": [cases.random.randrange(k) for k in kernel for _ in "fb"],
            "group": channels if depthwise else 1,
        }
        case = {
            "input_shape": [9 if mode == "N" else 1, cases.random.randint(18, 25), 16, channels],
            "weight_shape": [channels * cases.pick(1, 2), *kernel, 1 if depthwise else channels],
            "bias": cases.chance(0.7),
            "mode": mode,
            "ratio": [cases.pick(1, 2, 3) for _ in range(devices)],
            "dev_types": ["cpu", "gpu", "cpu"][:devices],
            **geometry,
        }

        def unsplit(*arrays, geometry=geometry):
            return compute("Conv2DFusion", arrays, {"pad_mode": "pad", **geometry})

        try:
            outcomes[simulate_split(case, unsplit, numbers)] += 1
        except Refused as refusal:
            assert refusal.rule == "little-work", case
    assert outcomes[True] >= 10
    # Lite's rule for H overlooks the stride, and so is sometimes wrong.
    assert bool(outcomes[False]) == (mode == "H")


def test_chain_split():
    cases, numbers, outcomes = Cases(0, 2), np.random.default_rng(0), Counter()
    for _ in range(80):
        convs = [
            {"kernel": cases.pick(1, 2, 3, 3, 5), "stride": cases.pick(1, 1, 2)}
            for _ in range(cases.pick(2, 3))
        ]
        ratio = [cases.pick(1, 2, 3) for _ in range(cases.pick(2, 3))]
        case = {"height": cases.random.randint(30, 70), "width": 6, "channels": 2}

        def unsplit(x, *weights, convs=convs):
            for conv, weight in zip(convs, weights, strict=True):
                attrs = {"pad_mode": "same", "stride": [conv["stride"]] * 2}
                x = compute("Conv2DFusion", [x, weight], attrs)
            return x

        try:
            outcomes[simulate_split(case | {"convs": convs, "ratio": ratio}, unsplit, numbers)] += 1
        except Refused as refusal:
            assert refusal.rule in ("short-dim", "piece-range"), case
    assert outcomes[True] >= 40
