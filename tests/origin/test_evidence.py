"""What shows the trainer, the job and the row order of a save, and what may contradict it."""

import json
import shutil

import numpy as np
import pytest

import stratckpt
from stratckpt.checkpoint.outline import Outline
from stratckpt.jobs.job import Job
from stratckpt.options import Reading
from stratckpt.origin.facts import origin_of
from stratckpt.storage.location import locate
from stratckpt.strategy.loading import load_strategy
from tests import naive
from tests.jobs.support import JOBS, SAVES, parsed, varied, yaml_of
from tests.support import RECORD, cli, fails
from tests.views.support import PAIRS, export, job, theirs

GRAPH = SAVES["graph"]
MP2 = "use_parallel: true\nload_ckpt_format: safetensors\nparallel_config: {model_parallel: 2}"
PER_RANK = {
    "use_contiguous_weight_layout_attention": True,
    "use_interleaved_weight_layout_mlp": False,
}
GATE = "model.layers.0.mlp.gate_proj.weight"


@pytest.fixture
def imported(tmp_path):
    def made(pair="qwen3", **keys):
        path = job(tmp_path, pair, MP2, **keys)
        cli("reshard", PAIRS / pair / "hf", "--to", path, "-o", tmp_path / "made/run")
        return tmp_path / "made/run"

    return made


def as_trained(run):
    """Leave only what a trainer saves. Returns the job, which no longer lies with the run."""
    shutil.rmtree(run / RECORD)
    return shutil.move(run / "job.yaml", run.parent.parent / "launched.yaml")


@pytest.mark.parametrize("keys", [{}, PER_RANK])
@pytest.mark.parametrize("pair", ["qwen3", "qwen3_moe"])
def test_a_job_is_evidence_enough_for_an_export(pair, keys, imported, tmp_path):
    run, out = imported(pair, **keys), tmp_path / "out"
    launched = as_trained(run)
    fails(*export(run, pair, out), saying="--config")
    cli(*export(run, pair, out, "--config", launched))
    assert naive.load(out / "model.safetensors") == theirs(pair)


@pytest.mark.parametrize(("cuts", "ratio"), [([], ()), ([[2, 1], [1, 2]], None)])
def test_operators_with_cuts_may_be_of_a_release_with_another_order(cuts, ratio, tmp_path):
    folder = JOBS["deepseek_dp2_mp2_ep4_opt"]
    document = json.loads(next((folder / "strategy_json").iterdir()).read_text())
    for operator in document["parallel_strategy_item"].values():
        operator["parallel_strategy"] = cuts
    (path := tmp_path / "strategy.json").write_text(json.dumps(document))
    saved = Job.read(locate(folder / "job.yaml"))
    origin = origin_of(Outline(load_strategy(locate(path))), Reading(), saved)
    assert {order.ratio for order in origin.rows.orders.values()} == {ratio}


def test_job_yaml_states_an_order_that_it_would_not_show(imported):
    keys = parsed((imported("deepseek_v3") / "job.yaml").read_text())["model"]["model_config"]
    assert keys["use_interleaved_weight_layout_mlp"] is True


def test_an_option_against_the_record_leaves_the_order_unknown(imported, tmp_path):
    run = imported(**PER_RANK)
    said = ["its record has it grouped per rank", "leave out --fused-fixed"]
    fails(*export(run, "qwen3", tmp_path / "out", "--fused-fixed", "*"), saying=said)


def test_options_describe_the_source_and_the_job_the_output(imported, tmp_path):
    run, out = imported(), tmp_path / "out"
    as_trained(run)
    cli(
        "reshard",
        run,
        "--fused-fixed",
        "*",
        "--to",
        job(tmp_path, "qwen3", MP2, **PER_RANK),
        "-o",
        out,
    )
    first = naive.load(next(out.glob("checkpoint/rank_0/*.safetensors")))
    gate = np.split(first["decoder.layers.0.mlp.linear_fc1.weight"].array, 2)[0]
    assert np.array_equal(gate, np.split(theirs("qwen3")[GATE].array, 2)[0])


@pytest.mark.parametrize("suffixes", [["safetensors"], ["ckpt"], ["safetensors", "ckpt"]])
def test_a_merged_file_remembers_its_order(suffixes, imported, tmp_path):
    paths = [tmp_path / f"whole.{suffix}" for suffix in suffixes]
    cli("merge", "--weights", imported(**PER_RANK), "-o", paths[0])
    for path in paths[1:]:
        cli("convert", paths[0], "-o", path)
    cli(*export(paths[-1], "qwen3", tmp_path / "out"))
    assert naive.load(tmp_path / "out/model.safetensors") == theirs("qwen3")


def test_values_are_not_compared_in_an_order_that_only_an_option_vouched_for(imported, tmp_path):
    run, out = imported(**PER_RANK), tmp_path / "out"
    launched = as_trained(run)
    cli("reshard", run, "--fused-fixed", "*", "--mp", 1, "-o", out)
    fails("diff", "--values", run, out, saying="row order")
    assert "rows grouped" in cli("diff", "--values", run, out, "--config", launched, code=1).said


def test_a_yaml_that_lies_with_a_run_is_its_job_unless_the_layouts_contradict_it(tmp_path):
    run = shutil.copytree(GRAPH, tmp_path / "run", copy_function=shutil.copyfile)
    assert stratckpt.reshard(run, tmp_path / "a", stratckpt.Degrees(ep=4)).job
    varied("graph", run / "job.yaml", {"parallel_config.data_parallel": 4})
    outcome = cli("reshard", run, "--ep", 4, "-o", tmp_path / "b")
    assert "passing over" in outcome.err
    assert not (tmp_path / "b/job.yaml").exists()


def test_float32_masters_show_the_pynative_trainer(tmp_path):
    source = SAVES["pynative8"] / "full.safetensors"
    words = "reshard", source, "--config", yaml_of("graph"), "--mp", 1, "--dry-run"
    fails(*words, saying="not the pynative one")
