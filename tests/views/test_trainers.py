"""Between the graph and pynative trainers, and what tells the order of fused rows."""

import shutil

import numpy as np
import pytest

from tests import naive
from tests.jobs.support import SAVES, varied, yaml_of
from tests.naive import Stored
from tests.support import cli, fails

GRAPH, PYNATIVE = SAVES["graph"], SAVES["pynative8"]
ATTENTION, MOE = "decoder.layers.1.self_attention", "decoder.layers.1.mlp"
FC1 = "decoder.layers.0.mlp.linear_fc1.weight"


@pytest.fixture
def whole(tmp_path):
    def merged(run, *options):
        path = tmp_path / "whole.safetensors"
        cli("merge", "--weights", run, *options, "-o", path, "--force")
        return naive.load(path)

    return merged


def test_a_graph_save_takes_the_pynative_names_and_comes_back(whole, tmp_path):
    there, back = tmp_path / "there", tmp_path / "back"
    cli(
        "reshard",
        GRAPH,
        "--to",
        yaml_of("pynative8"),
        "--devices",
        8,
        "--dtype",
        "bfloat16",
        "-o",
        there,
    )
    found, saved = whole(there), naive.load(GRAPH / "full.safetensors")
    real = naive.load(PYNATIVE / "full.safetensors")
    for name in real.keys() - {"global_step"}:
        assert found[name][:2] == (real[name].type.replace("Float16", "BFloat16"), real[name].shape)
    for state in ("adam_m.", "adam_v."):
        parts = [saved[f"{state}{ATTENTION}.linear_{x}_down_proj.weight"].data for x in ("q", "kv")]
        assert found[f"{state}{ATTENTION}.linear_qkv.weight"].data == b"".join(parts)
    assert found[f"main_param.{MOE}.experts.weight1"].data == saved[f"{MOE}.experts.weight1"].data
    assert found[f"{MOE}.expert_bias"] == saved[f"{MOE}.router.expert_bias"]

    narrow = varied(
        "graph", tmp_path / "narrow.yaml", {"model.model_config.params_dtype": "bfloat16"}
    )
    fails(
        "reshard", there, "--to", narrow, "-o", back, saying=["float32 masters", "--dtype float32"]
    )
    cli("reshard", there, "--to", yaml_of("graph"), "-o", back)
    returned = whole(back)
    assert {n for n in saved if returned[n] != saved[n]} == {n for n in saved if "expert_load" in n}


def test_a_pynative_save_may_keep_its_16_bit_weights(whole, tmp_path):
    out, saved = tmp_path / "out", naive.load(PYNATIVE / "full.safetensors")
    cli("reshard", PYNATIVE, "--to", yaml_of("graph"), "--exclude", "main_param.*", "-o", out)
    found = whole(out)
    assert found[f"{MOE}.experts.weight2"] == Stored.of(
        saved[f"{MOE}.experts.weight2"].array.reshape(-1, 16)
    )
    assert found[f"{ATTENTION}.kv_layernorm.weight"] == saved[f"{ATTENTION}.k_layernorm.weight"]
    assert found[f"{ATTENTION}.linear_q_down_proj.weight"] == Stored.of(
        saved[f"{ATTENTION}.linear_qkv.weight"].array[:8]
    )


def test_an_order_that_is_unknown_stays_unknown_in_any_form(tmp_path):
    bare, ranks, converted = (tmp_path / name for name in ("bare", "ranks", "converted"))
    shutil.copytree(GRAPH / "checkpoint", bare / "checkpoint")
    cli("reshard", bare, "--as", "safetensors", "-o", ranks)
    cli("reshard", ranks, "--as", "checkpoint2", "-o", converted)
    for run in (bare, ranks, converted):
        said = fails("reshard", run, "--mp", 1, "-o", tmp_path / "out", saying="linear_fc1").said
        assert "shared_experts" not in said  # Neither side cuts those.


@pytest.mark.parametrize("keeps_the_key", [True, False])
def test_a_job_that_groups_rows_per_rank_has_them_moved(keeps_the_key, whole, tmp_path):
    key = {"model.model_config.use_interleaved_weight_layout_mlp": False}
    saved = varied("graph", tmp_path / "saved.yaml", key)
    target = ["--mp", 1] if keeps_the_key else ["--to", yaml_of("graph")]
    cli("reshard", GRAPH, "--config", saved, *target, "-o", tmp_path / "out")
    found = whole(tmp_path / "out")
    for name in (FC1, f"adam_v.{FC1}"):
        gate_0, up_0, gate_1, up_1 = np.split(naive.load(GRAPH / "full.safetensors")[name].array, 4)
        gate, up = np.concatenate([gate_0, gate_1]), np.concatenate([up_0, up_1])
        expected = (
            np.concatenate([gate, up]) if keeps_the_key else np.stack([gate, up], 1).reshape(-1, 16)
        )
        assert found[name] == Stored.of(expected)


def test_a_pynative_save_equals_its_export(tmp_path):
    unscaled = varied("pynative8", tmp_path / "saved.yaml", {"model.mscale": 0})
    out, job = tmp_path / "out", ("--config", unscaled)
    cli("reshard", PYNATIVE, *job, "--as", "huggingface", "-o", out)
    assert "equal" in cli("diff", "--values", out, PYNATIVE, "--names", "mindformers").out


def test_the_vocabulary_grows_on_the_way_to_the_other_trainer(whole, tmp_path):
    name, out = "embedding.word_embeddings.weight", tmp_path / "out"
    saved = naive.load(GRAPH / "full.safetensors")
    rows = 2 * saved[name].shape[0]
    job = varied("pynative8", tmp_path / "job.yaml", {"model.vocab_size": rows})
    cli("reshard", GRAPH, "--to", job, "--devices", 8, "--vocab", rows, "-o", out)
    found = whole(out)
    for table in (name, f"adam_m.{name}", "output_layer.weight"):
        assert found[table].data == saved[table].data + bytes(len(saved[table].data))
