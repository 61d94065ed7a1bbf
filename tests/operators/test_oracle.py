"""Random cases of every family, compiled by real MindSpore.

The two must agree on refusals, on saved layouts, and on the nodes that replace the operator.
STRATCKPT_ORACLE_SEED draws other cases.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from stratckpt.operators import CaseError, Refused
from stratckpt.operators.cases.operator import read_operator_case
from stratckpt.operators.cluster import Cluster
from stratckpt.operators.dumps.parser import integers, parse_dump
from stratckpt.operators.family import families
from stratckpt.operators.infer import infer, operator_graph
from stratckpt.operators.names import Naming
from stratckpt.operators.redistribution.nodes import redistribution_graph
from stratckpt.operators.redistribution.plan import redistribute
from tests.operators.random_cases import Cases, ops_of
from tests.operators.support import call_of
from tests.support import ORACLE

pytestmark = pytest.mark.oracle

SEED = os.environ.get("STRATCKPT_ORACLE_SEED", "0")
PLUMBING = {"Load", "Depend", "UpdateState", "MakeTuple", "TupleGetItem", "DType", "DtypeToEnum"}
EXCHANGE_LISTS = ("send_rank_ids", "send_lens", "recv_rank_ids", "recv_lens")
NOT_COMPILED = {"Gelu", "FastGelu", "TensorAdd", "OnesLike", "ZerosLike"}
"""Old names that strategy files still hold, and operators that fold into constants."""


def draw_cases(devices, rank):
    cases = Cases(SEED, devices)
    unary, binary = (sorted(set(ops_of(op)) - NOT_COMPILED) for op in ("ReLU", "Add"))
    draws = [
        *[("matmul", {})] * 4,
        *[("gather", {})] * 6,
        *[("convolution", {}), ("convolution", {"transposed": True})] * 4,
        *[("unary", {"ops": unary}), ("arithmetic", {"ops": binary}), ("reduce", {})] * 2,
        ("unary", {"ops": ["Dropout"]}),
        *((family, {}) for family in ("softmax", "bias", "batch_norm", "layer_norm", "rms_norm")),
        *((family, {}) for family in ("transpose", "reshape")),
    ]
    return [{**cases.draw(family, **options), "rank": rank} for family, options in draws * 8]


def inferred(case):
    """What the compiler should say, or None where it is not expected to agree."""
    try:
        asked = read_operator_case(case, "the case", hashed=False)
        sharding, graph = infer(asked.call), operator_graph(asked.call, asked.naming)
    except CaseError:
        return "refused"
    except Refused as refusal:
        culprit = re.match(r"rank (\d+)", refusal.reason)
        elsewhere = culprit and int(culprit[1]) != case["rank"]
        return None if elsewhere or refusal.rule == "miscompiled" else "refused"
    layouts = [
        {"dev_matrix": [*saved.mesh.sizes], "tensor_map": saved.spelled_map, "slice_shape": [*cut]}
        for tensor, cut in zip(sharding.inputs, sharding.input_slices, strict=True)
        for saved in [tensor.layout.squeezed()]
    ]
    if case["op"] == "Reshape":
        return layouts, _inferred_reach(graph)
    return layouts, _described(map(_inferred_node, graph.nodes))


def compiled(case, folder, number):
    outcome = json.loads((folder / f"{number}.json").read_text())
    if "refused" in outcome:
        return "refused"
    [graph] = parse_dump((folder / f"{number}.ir").read_text()).subgraphs
    if case["op"] == "Reshape" or "consumer" in case:
        return outcome["inputs"], _compiled_reach(graph.nodes.values(), case["devices"])
    return outcome["inputs"], _described(map(_compiled_node, graph.nodes.values()))


def _described(nodes):
    # Node numbers carry over from a refused case to the next one.
    return sorted(
        (op, re.sub(r"-op\d+", "", name), figures)
        for op, name, figures in nodes
        if op not in PLUMBING
    )


def _reach(nodes, members):
    """The rank distances that each kind of collective spans, when all its steps are combined.

    An optimisation that is not modelled reorders and merges a redistribution's steps.
    """
    reach = {"AllGather": [0], "AlltoAll": [0]}
    for node in nodes:
        if node.op in reach:
            ranks = members(node)
            reach[node.op] = sorted(x + rank - ranks[0] for x in reach[node.op] for rank in ranks)
    return reach


def _inferred_reach(graph):
    return _reach(graph.nodes, lambda node: node.attrs["group_rank_ids"])


def _compiled_reach(nodes, devices):
    def members(node):
        return integers(node.primitive_attrs["group_ranks"].replace("-", " ")) or range(devices)

    return _reach(nodes, members)


def _inferred_node(node):
    attrs, figures = node.attrs, []
    if isinstance(attrs.get("group"), str):
        figures += [attrs["group"], attrs.get("reduce", "")]
    if node.op == "NeighborExchangeV2":
        figures += [attrs[key] for key in EXCHANGE_LISTS]
    if node.op.startswith("Conv2D"):
        pads = attrs["pad_list"] if attrs["pad_mode"] == "pad" else None
        figures += [pads, attrs["out_channel"], attrs.get("output_shape", ())]
    if node.op == "EmbeddingLookup":
        figures.append(attrs["offset"])
    figures += [x for x in node.operands if isinstance(x, int | float)]
    return node.op, node.name, figures


def _compiled_node(node):
    attrs, figures = node.primitive_attrs, []
    if attrs.get("group", "").endswith("world_group") or "-" in attrs.get("group", ""):
        figures += [attrs["group"], attrs.get("op", "")]
    if node.op == "NeighborExchangeV2":
        figures += [integers(attrs[key]) for key in EXCHANGE_LISTS]
    if node.op.startswith("Conv2D"):
        pads = integers(attrs["pad"]) if attrs["pad_mode"] == "I64(0)" else None
        figures += [pads, *integers(attrs["out_channel"]), integers("".join(node.operands[2:]))]
    if node.op == "EmbeddingLookup":
        figures += integers(node.operands[2])
    figures += map(float, re.findall(r"value=([^)]+)\)", " ".join(node.operands)))
    return node.op, node.instance_name, figures


def compile_all(cases, devices, rank, folder):
    (folder / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("compile_cases.py")
    command = [ORACLE, script, str(devices), str(rank), folder]
    subprocess.run(command, cwd=folder, check=True, timeout=900)


@pytest.mark.parametrize(("devices", "rank"), [(4, 0), (8, 5), (16, 15), (24, 10)])
def test_operators(devices, rank, tmp_path):
    cases = draw_cases(devices, rank)
    compile_all(cases, devices, rank, tmp_path)
    compared = [
        (case, ours, compiled(case, tmp_path, number))
        for number, case in enumerate(cases)
        if (ours := inferred(case))
    ]
    assert [(case, ours, theirs) for case, ours, theirs in compared if ours != theirs] == []
    refused = sum(ours == "refused" for _, ours, _ in compared)
    print(f"compared {len(compared)} of {len(cases)} cases; both refused {refused}")
    accepted = {families()[case["op"]] for case, ours, _ in compared if ours != "refused"}
    # Cast has no layout of its own in semi-automatic mode.
    assert set(families().values()) - accepted == {families()["Cast"]}


@pytest.mark.parametrize(("devices", "rank"), [(16, 6), (24, 17)])
def test_redistribution(devices, rank, tmp_path):
    source, cases, expected = Cases(SEED, devices), [], []
    for number in range(60):
        ndim, alltoall = source.pick(1, 2, 3), bool(number % 2)
        case = {"op": "ReLU", "shapes": [[devices] * ndim], "devices": devices, "rank": rank}
        case["context"] = {"enable_alltoall": alltoall}
        before, after = ([source.cuts(ndim)] for _ in range(2))
        cases.append({**case, "strategy": before, "consumer": after})
        [old], [new] = (infer(call_of({**case, "strategy": x})).inputs for x in (before, after))
        plan = redistribute(old, new, alltoall=alltoall)
        graph = redistribution_graph(plan, Cluster(devices, rank), Naming("", ""))
        expected.append(_inferred_reach(graph))
    compile_all(cases, devices, rank, tmp_path)
    found = [compiled(case, tmp_path, n)[1] for n, case in enumerate(cases)]
    assert [row for row in zip(cases, expected, found, strict=True) if row[1] != row[2]] == []
