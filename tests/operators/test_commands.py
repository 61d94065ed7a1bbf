"""`infer op`, `redistribute`, `graph` and `split`, as a user meets them."""

import json
import shlex
import time
from functools import cache

import pytest
from jsonschema import Draft202012Validator
from referencing import Registry, Resource

from tests.operators.support import DUMPS, RECORDED, ask
from tests.support import ROOT, cli

EXAMPLES = ROOT / "examples" / "cases"
MATMUL = "--op MatMul --shape 16,32 --shape 32,64 --devices 8"
CONV = "--op Conv2D --shape 8,4,16,16 --shape 8,4,3,3 --attr pad_mode=same --devices 8"
LEGACY = f"{CONV} --mindspore 1.5"
LITE = "--input 1,56,56,32 --weight 64,3,3,32 --pad 1"


def infer(line, code=0):
    return cli("infer", *shlex.split(line.replace("@", f"{EXAMPLES}/")), code=code)


@cache
def validator(name):
    schemas = {p.name: json.loads(p.read_text()) for p in ROOT.glob("schemas/infer-*")}
    registry = Registry().with_resources((k, Resource.from_contents(v)) for k, v in schemas.items())
    return Draft202012Validator(schemas[f"infer-{name}.schema.json"], registry=registry)


def faults(name, document):
    return [error.message for error in validator(name).iter_errors(document)]


@pytest.mark.parametrize(
    ("command", "name", "flags"),
    [
        ("op", "matmul", f"{MATMUL} --cut 2,2 --cut 2x1 --rank 3"),
        ("op", "conv", f"{CONV} --cut 1,1,2,4 --cut 1,1,1,1 --rank 1"),
        ("op", "conv-search", f"{CONV} --devices 4"),
        ("graph", "conv", f"{CONV} --cut 1,1,2,4 --cut 1,1,1,1 --rank 1"),
        ("graph", "redistribute", "--shape 16,32 --from 8:0,-1 --to 2,4:1,0"),
        ("redistribute", "redistribute", "--shape 16,32 --from 8:0,-1 --to 2,4:1,0"),
        ("split", "split", f"{LITE} --mode h --ratio 1:2"),
    ],
)
def test_flags_say_what_a_case_file_does(command, name, flags):
    text = infer(f"{command} @{name}.json")
    assert text == infer(f"{command} {flags}")
    assert max(map(len, text.out.splitlines())) <= 80
    assert faults(command, json.loads((EXAMPLES / f"{name}.json").read_text())) == []


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("op @matmul.json", 0),
        ("op @matmul.json --out-cut 4,1", 0),
        ("op @matmul.json --cut 2,4 --cut 2,4", 0),
        ("op @matmul.json --cut 3,1 --cut 1,1", 1),
        ("op @conv.json", 0),
        ("op @conv.json --cut 1,1,1,4 --cut 1,1,1,1 --mindspore 1.5", 0),
        ("op @conv-search.json --shape 8,4,8,8 --shape 8,4,7,7", 0),
        ("op --op Gather --shape 8,4 --shape 4 --cut 2,1 --cut 2 --devices 2 "
         "--attr manual_split=3,5", 0),
        ("op --op BatchNorm --shape 8,4 --cut 2,1 --devices 2 --attr is_training=true"
         + " --shape 4 --cut 1" * 4, 0),
        ("redistribute @redistribute.json --alltoall", 0),
        ("redistribute --shape 24,24 --from 3,8:1,0 --to 8,3:1,0", 0),
        ("redistribute @redistribute.json --shape 12,32", 1),
        ("graph @conv.json --cut 1,1,1,4 --cut 1,1,1,1 --mindspore 1.5", 0),
        ("graph @conv-search.json", 0),
        ("graph @redistribute.json --rank 5", 0),
        ("graph @conv.json --mindspore 1.5", 1),
        ("split @split.json", 0),
        ("split @split.json --mode CIN", 0),
        ("split --height 224 --conv 3/2 --conv 3 --ratio 1:30", 0),
        ("split @split.json --mode N", 1),
        *((f"overlap {dump}", 0) for dump in sorted(DUMPS.glob("*.ir"))),
    ],
    ids=lambda value: str(value).replace(str(DUMPS), ""),
)  # fmt: skip
def test_reports_follow_their_schemas(line, code):
    assert faults(f"{line.split()[0]}-report", infer(f"{line} --format json", code).json) == []
    assert infer(line, code).out.startswith("refused: ") == bool(code)


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        (f"op {MATMUL} --cut 2,2 --cut 1,2", "contraction-cuts"),
        (f"graph {MATMUL} --cut 2,2", "strategy-shape"),
        (f"op {MATMUL} --cut 2,1 --cut 1,1 --devices 6", "cluster-size"),
        ("op --op MatMul --shape 4 --shape 4,4 --cut 1 --cut 1,1 --devices 1", "input-dims"),
        (f"op {CONV} --attr data_format=NHWC", "data-format"),
        (f"op {LEGACY} --cut 1,1,2,1 --cut 1,1,1,1", "1.5-height"),
        (f"op {LEGACY} --cut 1,1,1,2 --cut 1,1,1,1 --attr stride=2", "1.5-width"),
        (f"op {LEGACY} --cut 1,1,1,2 --cut 1,1,1,1 --attr dilation=2", "1.5-attributes"),
        (f"op {LEGACY} --cut 1,1,1,2 --cut 1,1,1,1 --attr pad_mode=pad --attr pad=1",
         "1.5-pad-mode"),
        ("op --op Gather --shape 8,8 --shape 8 --attr axis=1 --cut 1,4 --cut 2 --devices 8",
         "miscompiled"),
        ("op --op Gather --shape 9,4 --shape 4 --attr manual_split=4,5 --cut 2,1 --cut 2 "
         "--devices 2", "indivisible"),
        ("op --op Conv2DBackpropInput --shape 1,1,4,4 --shape 1,1,1,1 --attr output_shape=1,1,4,4 "
         "--devices 4", "no-search"),
        ("op --op MatMulExt --shape 4,2 --shape 2,2,2 --cut 2,1 --cut 1,1,1 --out-cut 1,2,1 "
         "--devices 8", "out-strategy"),
        ("op --op BatchMatMulExt --shape 2,2 --shape 2,2 --cut 1,1 --cut 1,1 --devices 1",
         "input-dims"),
        ("op --op Gather --shape 8,8 --shape 8 --attr axis=1 --attr manual_split=4,4 --cut 2,1 "
         "--cut 1 --devices 8", "manual-split"),
        ("redistribute --shape 6 --from 4:0 --to 4:-1", "indivisible"),
        ("split --height 8 --conv 3 --ratio 1:1", "chain-length"),
        (f"split {LITE} --mode N --ratio 1:1", "short-dim"),
    ],
)  # fmt: skip
def test_refusals_exit_1_and_name_the_rule(line, rule):
    text = infer(line, code=1)
    assert text.out.startswith(f"refused: {rule}: ")
    assert text.err == ""
    assert max(map(len, text.out.splitlines())) <= 80
    assert infer(f"{line} --format json", code=1).json["rule"] == rule


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("op --op MatMul", "error: missing --devices, --shape\n"),
        (f"op {MATMUL}", "MatMul needs a strategy"),
        (f"op {MATMUL} --op matmul", "did you mean MatMul?"),
        (f"op {MATMUL} --cut two", "'two' is not a list of integers"),
        (f"op {MATMUL} --attr transpose_b", "expected KEY=VALUE"),
        (f"op {MATMUL} --attr transpose_b=2", "--attr transpose_b: 2 is not of type 'boolean'"),
        (f"op {MATMUL} --attr transpose=true", "MatMul has no attribute 'transpose'"),
        ("op @matmul.json --attr transpose_b=true", "matmul.json: x contracts a dim of length 32"),
        ("""graph --op ReLU --shape 2 --devices 1 --attr 'a=["b"]'""", "--attr a: 'b' is not"),
        ("op --op Softmax --shape 2 --cut 1 --devices 1 --attr axis=[]", "axis is empty"),
        ("op @matmul.json --rank 8", "there is no rank 8"),
        ("op @redistribute.json", "see schemas/infer-op.schema.json"),
        ("op @absent.json", "absent.json: No such file"),
        ("op @conv.json --attr pad=1", 'set pad_mode to "pad"'),
        ("op --op LayerNorm --shape 2,2,2 --cut 1,1,1 --attr begin_norm_axis=-2 --devices 1"
         + " --shape 2 --cut 1" * 2, "the only negative axis allowed is -1"),
        ("redistribute --from 8:0 --to 8:-1", "error: missing --shape\n"),
        ("redistribute --shape 8 --from 8:0 --to 0:-1", "error: --to: 0 is less than"),
        ("redistribute --shape 8 --from 8 --to 8:-1", "is not a device matrix and a tensor map"),
        ("redistribute --shape 8 --from 8:0 --to 4:0", "span 8 and 4 devices"),
        ("redistribute --shape 8 --from 8:1 --to 8:0", "has no axis 1"),
        ("redistribute --shape 8 --shape 16 --from 8:0 --to 8:0", "element counts"),
        ("graph --shape 8 --from 8:0 --to 8:-1 --devices 8", "--devices does not go with"),
        ("split --ratio 1:2", "error: missing --input, --mode, --weight\n"),
        ("split --height 8 --conv 3/1/1 --ratio 1:1", "expected KERNEL or KERNEL/STRIDE"),
        ("overlap @matmul.json", "not a MindSpore graph dump"),
    ],
)  # fmt: skip
def test_malformed_cases_exit_2_with_a_message(line, message):
    outcome = infer(line, code=2)
    assert message in outcome.err
    assert outcome.out == ""


@pytest.mark.parametrize(
    "line",
    [
        f"op {MATMUL} --devices {1 << 40}",
        f"op @matmul.json --shape {1 << 70},32 --shape 32,64",
        f"op --op ReLU --shape {f'{1 << 40},' * 16} --cut {'1,' * 16} --devices 8",
        f"redistribute --shape 8,8 --from {1 << 20},{1 << 20}:-1,-1 --to 8:-1,-1",
        f"split --height {1 << 40} --conv 3 --conv 3 --ratio 1:1",
    ],
    ids=range(5),
)
def test_huge_cases_are_turned_away_at_once(line):
    start = time.process_time()
    outcome = infer(line, code=2)
    assert "limit" in outcome.err or "maximum" in outcome.err
    assert time.process_time() - start < 1


def test_a_weights_layout_in_a_later_stage():
    case = {"op": "MatMul", "attrs": {"transpose_b": True}, "shapes": [[16, 32], [64, 32]]}
    case |= {"weights": [1], "strategy": [[2, 1], [4, 1]], "devices": 16, "rank": 9}
    case |= {"context": {"pipeline_stages": 2, "gradients_mean": True}, "save": "s.ckpt"}
    outcome = ask("op", case, "--format", "json")
    weight = outcome.json["inputs"][1]
    assert (weight["dev_matrix"], weight["tensor_map"]) == ([2, 1, 4], [0, 1])
    assert (weight["slice_shape"], weight["mirror_group"]) == ([16, 32], [9, 13])
    assert "no strategy file is written" in outcome.err


@pytest.mark.parametrize(
    "setting", [{"context": {"enable_parallel_optimizer": True}}, {"prim_attrs": {"own": 1}}]
)
def test_a_setting_that_is_not_modelled_is_refused(setting):
    case = {"op": "MatMul", "shapes": [[16, 32], [32, 64]], "strategy": [[2, 1], [1, 4]]}
    assert "is not modelled" in ask("op", case | {"devices": 8} | setting, code=2).said


def test_every_recorded_operator_has_a_text_report_that_fits():
    cases = [case for case in RECORDED if case["kind"] in ("operator", "conv_halo")]
    for case in cases:
        lines = ask("op", case["input"], code=int("refused" in case["expect"])).out.splitlines()
        assert max(map(len, lines)) <= 80, case["id"]


@pytest.mark.parametrize(
    ("setting", "base"),
    [(None, "11847825557956913410"), ("on", "11847825557956913410"), ("off", "op")],
)
def test_instance_names_follow_using_hash_name(setting, base, monkeypatch):
    monkeypatch.delenv("USING_HASH_NAME", raising=False)
    if setting:
        monkeypatch.setenv("USING_HASH_NAME", setting)
    nodes = infer("graph @conv.json --format json").json["nodes"]
    assert [x["instance_name"] for x in nodes] == [f"{base}NeighborExchangeV21", f"{base}Conv2D2"]


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        (
            "--op Reshape --shape 2,3 --cut 2,1 --attr shape=3,2",
            ["redistribution_op_5686525931788805770", "redistribution_op_752210797613105516"],
        ),
        (
            "--op ReduceMean --shape 16 --cut 8",
            ["op", "forward_op_13251250042118057080", "forward_op_17559283157207772859"],
        ),
        ("--op Dropout --shape 8 --cut 2", ["redistribution_op_4923682883541221009"]),
        ("--op Dropout --shape 8 --cut 8", ["op"]),
    ],
)
def test_instance_names_as_the_compiler_gave_them(flags, names, monkeypatch):
    monkeypatch.delenv("USING_HASH_NAME", raising=False)
    nodes = infer(f"graph {flags} --devices 8 --format json").json["nodes"]
    assert [x["instance_name"] for x in nodes if x["instance_name"]] == names


def test_graphviz_output_has_every_edge_and_escapes_names():
    case = json.loads((EXAMPLES / "split.json").read_text()) | {"name": 'a"b'}
    nodes = ask("split", case, "--format", "json").json["graph"]["nodes"]
    dot = ask("split", case, "--format", "dot").out
    edges = [line.strip() for line in dot.splitlines() if "->" in line]
    assert edges == [f'"{x}" -> "{node["id"]}"' for node in nodes for x in node["operands"]]
    assert r"Concat_a\"b_parallel" in dot


def test_a_split_that_changes_the_result_draws_a_warning():
    outcome = infer("split @split.json --stride 2 --ratio 1:1 --format json")
    assert outcome.json["equivalent"] is False
    assert "this split changes the result" in outcome.err


def test_a_split_takes_a_strategy_or_its_short_form_but_not_both():
    case = next(case["input"] for case in RECORDED if case["id"] == "lite-h")
    assert "has a strategy, and also" in ask("split", case, "--ratio", "1:3", code=2).err


def test_a_large_halo_grid_is_drawn_around_the_chosen_rank():
    flags = "--shape 1,1,64,64 --shape 1,1,3,3 --cut 1,1,16,16 --cut 1,1,1,1"
    text = infer(f"op @conv.json {flags} --devices 256 --rank 100").out
    drawn = {word for word in text.split() if word[0] == "r" and word[1:].isdigit()}
    assert drawn == {f"r{16 * row + column}" for row in (0, 6, 15) for column in (0, 4, 15)}
