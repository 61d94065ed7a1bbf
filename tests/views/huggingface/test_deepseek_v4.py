"""DeepSeek-V4, whose samples have a job of the pynative trainer."""

import numpy as np
import pytest
import yaml

from stratckpt.models.families.deepseek_v4 import FAMILY
from tests import naive
from tests.support import cli, fails
from tests.views.support import PAIRS, config_in, in_folder, ours, theirs

V4, FP4 = PAIRS / "deepseek_v4", PAIRS / "deepseek_v4_fp4"


def test_an_import_is_mindformers_own(imported):
    tables = {name: one for name, one in ours("deepseek_v4").items() if name.endswith("tid2eid")}
    narrow = {name: naive.Stored.of(one.array.astype(np.int32)) for name, one in tables.items()}
    assert imported(V4 / "hf")[0] == ours("deepseek_v4") | narrow


@pytest.mark.parametrize("folder", ["resaved", "resaved_in_memory_names"])
def test_what_transformers_saves_is_the_release_without_mtp(folder, imported):
    expected = {n: one for n, one in imported(V4 / "hf")[0].items() if not n.startswith("mtp.")}
    assert imported(V4 / folder)[0] == expected


def test_it_comes_back_through_stages_experts_and_mp(out, tmp_path):
    start, cut = tmp_path / "start", tmp_path / "cut"
    cli("reshard", V4 / "hf", "--to", V4 / "job.yaml", "--devices", 8, "-o", start)
    cli("reshard", start, "--dp", 1, "--mp", 2, "--ep", 2, "--pp", 2, "-o", cut)
    cli("merge", "--weights", cut, "-o", merged := tmp_path / "merged.safetensors")
    assert (naive.load(merged)["decoder.layers.3.ffn_hc.rms_weight"].array == 1).all()
    cli("reshard", cut, "--as", "huggingface", "--model", V4 / "hf", "-o", out)
    assert in_folder(out) == theirs("deepseek_v4")
    assert config_in(out) == config_in(V4 / "hf")


def test_without_a_job_it_is_cut_for_the_only_trainer_that_has_it(out, tmp_path):
    words = "reshard", V4 / "hf", "--dp", 2, "--ep", 2, "-o", tmp_path / "start"
    fails(*words, "--trainer", "graph", saying="--trainer pynative")
    assert "expert_parallel: 2" in cli(*words).out
    cli("reshard", tmp_path / "start", "--as", "huggingface", "--model", V4 / "hf", "-o", out)
    assert in_folder(out) == theirs("deepseek_v4")


def test_fp4_and_fp8_come_back_as_transformers_dequantizes_them(out, tmp_path):
    cli("reshard", FP4 / "hf", "--to", FP4 / "job.yaml", "--devices", 4, "-o", tmp_path / "start")
    cli("reshard", tmp_path / "start", "--as", "huggingface", "--model", FP4 / "hf", "-o", out)
    assert in_folder(out) == in_folder(FP4 / "dequantized")
    assert config_in(out) == config_in(FP4 / "dequantized")


def test_a_cast_leaves_what_the_release_has_in_float32(out):
    cli("reshard", FP4 / "dequantized", "--as", "huggingface", "--dtype", "bfloat16", "-o", out)
    assert in_folder(out) == in_folder(FP4 / "dequantized")


def test_a_job_gets_the_clamp_and_the_original_length_that_config_json_does_not_give_it(
    out, tmp_path
):
    job = yaml.safe_load((V4 / "job.yaml").read_text())
    for key in "hidden_act", "original_max_position_embeddings", "v_head_dim":
        job["model"].pop(key)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    cli("reshard", V4 / "hf", "--to", tmp_path / "job.yaml", "--devices", 8, "-o", out)
    found = yaml.safe_load((out / "job.yaml").read_text())["model"]
    assert found.items() >= yaml.safe_load((V4 / "job.yaml").read_text())["model"].items()


def test_an_average_keeps_its_vectors_whole_and_its_lone_scale(tmp_path):
    mean = tmp_path / "mean.safetensors"
    cli("merge", "--weights", V4 / "hf", "--average-with", V4 / "hf", "-o", mean)
    assert naive.load(mean) == theirs("deepseek_v4")


def test_module_names_are_those_that_transformers_has_in_memory():
    modules = {
        name for name in in_folder(V4 / "resaved_in_memory_names") if ".experts." not in name
    }
    assert {FAMILY.hub.module_name(FAMILY.hub.released_name(name)) for name in modules} == modules
