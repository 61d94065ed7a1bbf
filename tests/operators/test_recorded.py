"""Answers recorded from MindSpore's compiler and unit tests, or worked out from Lite's source."""

import json
import re

import pytest

from stratckpt.core.mesh import Mesh
from stratckpt.operators.names import string_hash
from tests.operators.support import DUMPS, RECORDED, ask, restricted
from tests.support import cli

COMMANDS = {
    **dict.fromkeys(("operator", "conv_halo", "conv_strategies"), "op"),
    **dict.fromkeys(("lite_ranges", "lite_conv", "lite_chain"), "split"),
    "redistribution": "redistribute",
}

RULES = {
    "broadcast-cuts": "batch splits|does not broadcast",
    "channel-cuts": "channel splits",
    "cin-ratios": "CIN ratios",
    "contraction-cuts": "contraction",
    "device-count": "device count",
    "device-type": "device type",
    "embedding-target": "primitive_target",
    "gather-mode": "indices are both split",
    "gather-repeats": "repeated calculation",
    "grouped-weight": "grouped",
    "halo-negative": "halo is negative",
    "halo-too-wide": "halo is wider",
    "indivisible": "dimension is not divisible",
    "kernel-cut": "kernel dimension",
    "little-work": "little work",
    "manual-split": "manual split",
    "normalised-dim": "normalised",
    "one-mode": "more than one axis",
    "out-strategy": "output strategy",
    "output-indivisible": "output size",
    "pad-negative": "pad is negative",
    "parameter-cuts": "gamma",
    "positive-cuts": "below 1",
    "power-of-two": "power of two",
    "ratio-zero": "mixes zero",
    "small-kernel": "within the stride",
    "softmax-axis": "softmax",
    "split-dim": "W is split",
    "strategy-shape": "strategy length",
    "valid-mode": "valid mode",
}
"""How the recorded cases describe each rule, so that none is refused for another reason."""


def recorded(*kinds):
    cases = [case for case in RECORDED if case["kind"] in kinds]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["id"])


def test_no_kind_is_left_out():
    assert {case["kind"] for case in RECORDED} == {*COMMANDS, "groups", "hash"}


@recorded(*COMMANDS)
def test_report(case):
    command, expected = COMMANDS[case["kind"]], dict(case["expect"])
    refused = "refused" in expected
    report = ask(command, case["input"], "--format", "json", code=int(refused)).json
    if refused:
        assert re.search(RULES[report["rule"]], expected["refused"])
        return
    expected.pop("graph_primitives", None)  # From after an optimisation that is not modelled.
    if "ranks" in expected:  # Large grids were recorded on some ranks only.
        report["ranks"] = [report["ranks"][local["rank"]] for local in expected["ranks"]]
    assert restricted(report, expected) == expected


@recorded("groups")
def test_groups(case):
    mesh, rank = Mesh(tuple(case["input"]["dev_matrix"])), case["input"]["rank"]
    assert [list(mesh.group(rank, [axis])) for axis in mesh.axes] == case["expect"]["groups"]


@recorded("hash")
def test_hash(case):
    assert str(string_hash(case["input"]["text"])) == case["expect"]["hash"]


@pytest.mark.parametrize("name", ["mlp.ir", "dense_fp16.ir", "sharded_8.ir"])
def test_dump(name):
    expected = json.loads((DUMPS / "expected.json").read_text())[name]
    report = cli("infer", "overlap", DUMPS / name, "--format", "json").json
    assert restricted(report, expected) == expected
