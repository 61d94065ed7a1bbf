"""Pairing rules and damage that the real dumps do not show."""

import pytest

from tests.operators.support import DUMPS
from tests.support import cli

BACKWARD = 'cnode_primal_attrs: {forward_unique_id: "7"}'


def dump(*nodes, header=""):
    lines = [f"  %{number}(n) = {node}" for number, node in enumerate(nodes)]
    return "\n".join([header, "subgraph @g() {", *lines, "  Return(%0)", "}", ""])


def report(text, *flags):
    return cli("infer", "overlap", "-", "--format", "json", *flags, stdin=text).json


def pairs(text, *flags):
    return [(pair["dx"], pair["dw"]) for pair in report(text, *flags)["pairs"]]


def test_collectives_between_the_pairs_of_a_real_dump():
    found = report((DUMPS / "sharded_8.ir").read_text())["pairs"][0]["collectives"]
    assert [(x["node"], x["op"], x["ranks"], x["shape"]) for x in found] == [
        ("%18", "AllReduce", [0, 1, 2, 3], [32, 24]),
        ("%22", "ReduceScatter", [0, 4], [8, 8]),
    ]


@pytest.mark.parametrize(
    ("weight", "expected"),
    [
        ("Load(%para1_w, UMonad[U])", ("%3", "%2")),
        ("Depend($(@outer:para1_w), %0)", ("%3", "%2")),
        ("AllGather(%0) {instance name: parallel_optimizer_allgather}", ("%3", "%2")),
        ("AllGather(%0) {instance name: redistribution_op}", ("%2", "%3")),
        ("PrimFunc_Cast(%para1_w, I64(42))", ("%2", "%3")),
    ],
)
def test_the_product_that_reads_a_weight_is_dx_and_otherwise_the_first(weight, expected):
    products = (f"MatMul(%0, %0) {BACKWARD}", f"MatMul(%0, %1) {BACKWARD}")
    assert pairs(dump("ReLU(%para0_x)", weight, *products)) == [expected]


def test_a_collective_that_the_dw_needs_cannot_overlap_it():
    text = dump(
        f"MatMul(%para0_x, %para1_w) {BACKWARD}",
        "AllReduce(%0)",
        "AllGather(%para0_x)",
        "ReLU(%2)",
        f"MatMul(%3, %3) {BACKWARD}",
        "AllReduce(%4)",
    )
    [pair] = report(text)["pairs"]
    assert [(x["node"], x["independent"]) for x in pair["collectives"]] == [
        ("%1", True),
        ("%2", False),
    ]
    assert "no: one needs the other" in cli("infer", "overlap", "-", stdin=text).out


def test_a_merged_dw_takes_the_nodes_of_every_product_that_it_lists():
    text = dump(
        f"MatMul(%para0_x, %para1_w) {BACKWARD}",
        'MatMul(%0, %para2_w) cnode_primal_attrs: {forward_unique_id: "8"}',
        'MatMul(%0, %para3_w) cnode_primal_attrs: {forward_comm_node_unique_id: "8"}',
        'MatMul(%0, %1) cnode_primal_attrs: {forward_unique_id_list: ("7", "8"), '
        'forward_unique_id: "7"}',
    )
    found = [(pair["dx"], pair["dw"], pair["merged"]) for pair in report(text)["pairs"]]
    assert found == [("%0", "%3", False), ("%1", "%3", True)]


def test_under_cell_reuse_the_dw_is_the_one_that_is_accumulated():
    products = [f"MatMul(%0, %0) {BACKWARD}"] * 2
    nodes = ("ReLU(%para0_x)", *products, "Cast(%1)", "AssignAdd(%para1_sum, %3)")
    reusing = dump(*nodes, header="cell_reuse: 1")
    assert pairs(reusing) == pairs(dump(*nodes), "--lazy-inline") == [("%2", "%1")]
    assert pairs(reusing, "--no-lazy-inline") == [("%1", "%2")]


def test_constants_may_span_lines_and_hold_brackets():
    constant = 'Print("a, (b", Tensor(shape=[2, 1], dtype=Int32, value=\n[[1]\n [2]]))'
    text = dump(constant, *[f"MatMul(%0, %0) {BACKWARD}"] * 2)
    assert pairs(text) == pairs(text.replace("\n", "\r\n")) == [("%1", "%2")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (dump("ReLU(%0)")[:-2], "cut short: subgraph @g never closes"),
        (dump("ReLU(%0)", header="# Total subgraphs: 2"), "it has 1 of its 2 subgraphs"),
        (dump("ReLU(%0"), "-:3: this node's brackets do not match"),
        (dump("ReLU"), "-:3: this node has no operand list"),
        (dump("ReLU(%0)", "ReLU(%0)").replace("%1(", "%0("), "node %0 appears twice"),
    ],
    ids=range(5),
)
def test_damage_is_named(text, message):
    assert message in cli("infer", "overlap", "-", stdin=text, code=2).err
