from xml.etree import ElementTree

import pytest

import stratckpt
from stratckpt.core.box import Box
from tests import naive
from tests.support import (
    HOSTILE,
    PUBLIC_STRATEGIES,
    ROOT,
    RUNS,
    assert_golden,
    cli,
    fails,
    layout,
    report,
    strategy,
)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("llama", ["llama/dp2_mp2_pp2_opt/strategy_json"]),
        ("rank", ["dp1_mp2_pp4", "--rank", 7]),
        ("nested", ["dp2_mp4_nested", "--param", "layers.*.w2"]),
        ("shapeless", ["dp4_mp2_opt2_dedup/strategy", "--param", "layers.0.[bw][1o]"]),
        ("manual", ["special/manual_split_rank_0.json", "--param", "*"]),
        ("operators", ["special/operator_strategies.json"]),
    ],
)
def test_output_at_80_columns(name, arguments, monkeypatch):
    monkeypatch.chdir(ROOT / "tests" / "data" / "runs")
    outcome = cli("show", *arguments)
    assert_golden(f"show.{name}.txt", outcome.out)
    assert not outcome.err
    report("show", "show", *arguments)


@pytest.mark.parametrize("name", ["dp2_mp2_pp2_opt", "dp2_mp4_nested"])
def test_a_rank_holds_what_mindspore_saved_for_it(name):
    whole = naive.load(RUNS["single"] / "full.ckpt")
    for rank, held in enumerate(naive.load_run(RUNS[name])):
        summary = stratckpt.describe(RUNS[name], rank=rank)
        assert {one.name for one in summary.parameters} | set(summary.without_layout) == set(held)
        assert summary.stages[0].bytes_per_rank == sum(
            len(t.data) for n, t in held.items() if "." in n
        )
        for one in (one for one in summary.parameters if one.name in whole):
            [shard] = one.shards
            index = Box(shard.start, shard.stop).slices_in(Box.whole(one.shape))
            assert whole[one.name].array[index].tobytes() == held[one.name].data


@pytest.mark.parametrize("path", PUBLIC_STRATEGIES)
def test_a_large_models_summary_is_one_screen(path):
    assert len(cli("show", path).out.splitlines()) <= 32


def test_the_drawing_is_svg_in_which_names_stay_text(tmp_path):
    path = strategy(tmp_path, {HOSTILE: layout()})
    outcome = cli("show", path, "--param", "*", "--svg", tmp_path / "w.svg")
    texts = [node.text for node in ElementTree.parse(tmp_path / "w.svg").iterfind("{*}text")]
    assert texts[0] == outcome.out.splitlines()[0] == r"[bold]w\x1b[2J\n::error::<&>%"
    assert [text for text in texts if "ranks" in text] == [f"ranks {n}, {n + 4}" for n in range(4)]


def test_what_is_not_there_is_an_error():
    fails("show", RUNS["dp2_mp4"], "--rank", 8, saying="ranks 0-7")
    fails("show", RUNS["dp2_mp4"], "--param", "nothing", saying="matches no tensor")
