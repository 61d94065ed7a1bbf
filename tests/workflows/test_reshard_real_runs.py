"""Against what MindSpore itself cut and saved."""

import itertools
import json

import pytest

from tests import naive
from tests.support import RUNS, SHARED, cli, fails, needs_shared, report, snapshot

SAVED = sorted(name for name in RUNS if name.startswith("dp"))
PAIRS = [(a, b) for a, b in itertools.product(SAVED, SAVED) if ("tied" in a) == ("tied" in b)]


def assert_same_weights(output, name):
    expected = naive.load_run(RUNS[name], accumulators=False)
    found = naive.load_run(output, accumulators=False)
    if "dedup" in name:  # Each rank gets all its tensors, though MindSpore saved only some.
        assert len({frozenset(held) for held in found}) == 1
        found = [{n: held[n] for n in saved} for held, saved in zip(found, expected, strict=True)]
    assert found == expected


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_every_run_reshards_into_every_other(source, target, tmp_path):
    cli("reshard", RUNS[source], "--to", RUNS[target] / "strategy", "-o", tmp_path)
    assert_same_weights(tmp_path, target)


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("strategy", ["strategy", "strategy_json"])
def test_one_whole_file_is_a_source_and_a_result(name, strategy, tmp_path):
    whole = RUNS["single"] / ("tied.safetensors" if "tied" in name else "full.ckpt")
    cli("reshard", whole, "--to", RUNS[name] / strategy, "-o", tmp_path / "run")
    assert_same_weights(tmp_path / "run", name)
    cli("diff", tmp_path / "run", RUNS[name])
    merged = tmp_path / "whole.safetensors"
    cli("merge", "--weights", RUNS[name], "--strategy", RUNS[name] / strategy, "-o", merged)
    assert naive.load(merged) == naive.load(whole)


def test_accumulators_go_from_pipeline_to_pipeline(tmp_path):
    cli("reshard", RUNS["dp1_mp2_pp4"], "--to", RUNS["dp2_mp2_pp2_opt"], "-o", tmp_path)
    assert naive.load_run(tmp_path) == naive.load_run(RUNS["dp2_mp2_pp2_opt"])


def test_the_output_is_a_complete_run(tmp_path):
    source = RUNS["dp2_mp2_pp2_opt"]
    before = snapshot(source)
    result = report("reshard", "reshard", source, "--to", RUNS["dp2_mp4"], "-o", tmp_path)
    assert snapshot(source) == before
    assert set(snapshot(tmp_path)) == {
        name
        for n in range(8)
        for name in (
            f"checkpoint/rank_{n}/tiny_rank_{n}-3_120.ckpt",
            f"checkpoint/rank_{n}/meta.json",
            f"strategy/ckpt_strategy_rank_{n}.ckpt",
        )
    }
    meta = json.loads((tmp_path / "checkpoint/rank_5/meta.json").read_text())
    assert meta == {"last_epoch": 3, "last_step": 120, "last_ckpt_file": "tiny_rank_5-3_120.ckpt"}
    assert result["bytes"] == sum(naive.rank_file(tmp_path, n).stat().st_size for n in range(8))
    assert naive.rank_file(tmp_path, 0).read_bytes()[-17:-10] == b"crc_num"
    cli("validate", tmp_path, "--deep", "--strict", "--devices", 8)


def test_a_dry_run_names_the_sources_and_writes_nothing(tmp_path):
    arguments = "reshard", RUNS["dp2_mp4"], "--mp", 2, "--dp", 1, "-o", tmp_path / "out"
    plan = report("reshard", *arguments, "--dry-run")
    assert [rank["source_ranks"] for rank in plan["ranks"]] == [[0, 1], [2, 3]]
    assert "free disk" in cli(*arguments, "--dry-run").out
    assert not list(tmp_path.iterdir())


def test_no_optimizer_leaves_only_the_weights(tmp_path):
    cli("merge", "--weights", RUNS["dp2_mp4_opt"], "--no-optimizer", "-o", tmp_path / "w.ckpt")
    expected = naive.load(RUNS["single"] / "full.ckpt")
    assert naive.load(tmp_path / "w.ckpt") == {n: t for n, t in expected.items() if "adam" not in n}


@needs_shared
def test_a_strategy_from_another_run_shows_in_the_replicas(tmp_path):
    folder = SHARED / "public" / "golden-stick"
    arguments = "merge", "--weights", folder / "llama2-13b-fp16", "-o", tmp_path / "whole.ckpt"
    arguments += "--strategy", folder / "ckpt_strategy_rank_0.ckpt"
    fails(*arguments, saying=["351 parameters", "--allow-missing"])
    fails(*arguments, "--allow-missing", saying=["lm_head.weight", "rank 0 and rank 1"])
    assert not list(tmp_path.iterdir())
