"""Targets from degrees, against the strategies that the compiler saved."""

import itertools
import json
import re

import pytest

from tests import naive
from tests.support import RUNS, SHARED, cli, fails, needs_shared, report

TINY = {
    name: RUNS[name]
    for name in sorted(RUNS)
    if name.startswith("dp") and "nested" not in name and "tied" not in name
}
TIED = {name: path for name, path in RUNS.items() if "tied" in name}
LLAMA = {path.name: path / "strategy_json" for path in sorted(RUNS["llama"].glob("dp*"))}
EXEMPT = "--opt-exclude", "*tok_embeddings*"


def degrees_of(name):
    numbers = {"pp": "1", **dict(re.findall(r"(dp|mp|pp)([0-9]+)", name))}
    sharding = "2" if "opt2" in name else "full" if "opt" in name else "off"
    return [*itertools.chain(*((f"--{k}", n) for k, n in numbers.items())), "--opt-shard", sharding]


def layouts(strategy, tmp_path):
    cli("merge", strategy, "-o", tmp_path / "merged.json", "--force")
    items = json.loads((tmp_path / "merged.json").read_text())["parallel_layout_item"]
    return {name: {**item, "tensor_shape": None} for name, item in items.items()}


def assert_derives(source, target, name, tmp_path, *options):
    cli("reshard", source, *degrees_of(name), *options, "-o", tmp_path / "derived.json")
    assert layouts(tmp_path / "derived.json", tmp_path) == layouts(target, tmp_path)
    changes = report("diff", "diff", tmp_path / "derived.json", target, code=None)["changes"]
    assert not [c for c in changes if not c["name"].startswith(("Send", "Receive"))]


@pytest.mark.parametrize(
    ("source", "target"), [*itertools.permutations(TINY, 2), *itertools.permutations(TIED, 2)]
)
def test_the_tiny_models_strategies_derive_from_each_other(source, target, tmp_path):
    # These runs have a threshold of 0, which only a source with optimizer sharding shows.
    options = () if "opt" in source else ("--opt-threshold", 0)
    assert_derives(RUNS[source] / "strategy_json", RUNS[target], target, tmp_path, *options)


@pytest.mark.parametrize(
    ("source", "target"),
    [(a, b) for a, b in itertools.permutations(LLAMA, 2) if "vocab" not in a + b or "mp1" in a + b],
)
def test_llamas_strategies_derive_from_each_other(source, target, tmp_path):
    options = () if "opt" in source else EXEMPT
    if "mp1" in source:
        options = "--like", LLAMA[target if "vocab" in target else "dp2_mp4"]
    assert_derives(LLAMA[source], LLAMA[target], target, tmp_path, *options)


@pytest.mark.parametrize("target", ["dp2_mp4", "dp4_mp2_opt", "dp2_mp2_pp2_opt"])
def test_llama_needs_no_example_of_its_cuts(target, tmp_path):
    cli("reshard", LLAMA["dp8_mp1_opt"], *degrees_of(target), "-o", tmp_path / "derived.json")
    assert layouts(tmp_path / "derived.json", tmp_path) == layouts(LLAMA[target], tmp_path)


@needs_shared
@pytest.mark.parametrize(("source", "target"), [(4, 8), (8, 4)])
def test_the_gpt2_pair_derives(source, target, tmp_path):
    old, new = (SHARED / f"public/mindformers/strategy_{n}_npus.ckpt" for n in (source, target))
    assert_derives(old, new, f"dp{target // 4}_mp2_pp2", tmp_path)


def test_a_run_reshards_by_degrees_and_says_what_it_understood(tmp_path):
    outcome = cli("reshard", RUNS["dp2_mp4_opt"], "--mp", 2, "--pp", 2, "-o", tmp_path)
    assert "source: dp 2, mp 4, pp 1" in outcome.out
    assert "head.weight: in the last stage" in outcome.said
    assert naive.load_run(tmp_path) == naive.load_run(RUNS["dp2_mp2_pp2_opt"], accumulators=False)


def test_nested_maps_keep_their_axes_roles(tmp_path):
    nested = RUNS["dp2_mp4_nested"]
    cli("reshard", nested, "--dp", 4, "--mp", 2, "-o", tmp_path)
    full = naive.load(RUNS["single"] / "full.ckpt")["layers.1.w2"].array
    expected = naive.slices({"w": full}, {"w": naive.Cut((4, 2), (-1, (0, 1)))})
    assert [held["layers.1.w2"] for held in naive.load_run(tmp_path)] == [x["w"] for x in expected]


def test_stage_layers_deal_the_layers(tmp_path):
    cli("reshard", RUNS["dp2_mp4"], "--stage-layers", "1,3", "-o", tmp_path)
    first, last = (set(naive.load(naive.rank_file(tmp_path, rank))) for rank in (0, 8))
    assert {"embedding.table", "layers.0.wq"} <= first - last
    assert {"layers.1.wq", "layers.3.wq", "head.weight"} <= last - first
    fails(
        "reshard", RUNS["dp2_mp4"], "--stage-layers", "1,2", "-o", tmp_path, saying="adds up to 3"
    )


def test_a_parameter_at_both_ends_stays_at_both(tmp_path):
    cut = naive.Cut((2,), (0, -1))
    stages = [dict.fromkeys(["table", f"l.{n}.w", f"l.{n + 1}.w"], cut) for n in (0, 2)]
    source = naive.save_strategy(tmp_path / "s.ckpt", *stages)
    cli("reshard", source, "--pp", 4, "-o", tmp_path / "t.ckpt")
    assert [name for name in layouts(tmp_path / "t.ckpt", tmp_path) if "table" in name] == [
        "0-table",
        "3-table",
    ]


def test_what_the_source_cannot_tell_is_never_guessed(tmp_path):
    output = "-o", tmp_path / "t.json"
    fails("reshard", RUNS["single"] / "full.ckpt", "--mp", 4, *output, saying="--like")
    shapeless = RUNS["dp2_mp4"] / "strategy"
    fails("reshard", shapeless, "--opt-shard", "full", *output, saying="size is unknown")
    fails(
        "reshard", RUNS["dp2_mp4"], "--mp", 5, *output, saying=["does not divide", "infer degrees"]
    )
    outcome = cli("reshard", LLAMA["dp2_mp4"], "--opt-shard", "full", *output)
    assert "threshold of 64.0 KiB" in outcome.said
    assert "--opt-exclude" in outcome.said


def test_one_whole_file_is_cut_like_another_strategy(tmp_path):
    like = "--like", RUNS["dp2_mp2_pp2_opt"] / "strategy"
    cli("reshard", RUNS["single"] / "full.ckpt", *degrees_of("dp2_mp4_opt"), *like, "-o", tmp_path)
    assert naive.load_run(tmp_path) == naive.load_run(RUNS["dp2_mp4_opt"])
