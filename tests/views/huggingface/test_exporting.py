"""Exporting: the tensors, the folder, and a model that computes what the job did."""

import json
import math
import shutil

import numpy as np
import pytest

from tests import naive
from tests.naive import Stored, counting
from tests.support import RUNS, cli, fails, snapshot
from tests.views.support import (
    ABSENT,
    BOTH_WAYS,
    DEFAULT_ORDER,
    PAIRS,
    altered,
    config_in,
    export,
    in_folder,
    job,
    options_of,
    ours,
    theirs,
)

UNSCALED = {
    "qwen3_moe": ("--model-option", "routed_scaling_factor=1"),
    "deepseek_v3": ("--model-option", "rotary_scaling_factor=1"),
}
ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


@pytest.mark.parametrize("pair", BOTH_WAYS)
def test_an_export_is_the_original(pair, out):
    cli(
        *export(
            PAIRS / pair / "mindformers.safetensors",
            pair,
            out,
            *DEFAULT_ORDER,
            *UNSCALED.get(pair[:11], ()),
        )
    )
    assert in_folder(out) == theirs(pair)
    assert config_in(out) == config_in(PAIRS / pair / "hf") | (
        ROUTING if "deepseek" in pair else {}
    )
    assert snapshot(out).keys() == {"config.json", "model.safetensors"}
    assert b'"format":"pt"' in (out / "model.safetensors").read_bytes()[:100]


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ([], "--fused-fixed"),
        ([*DEFAULT_ORDER, "--exclude", "*.1.mlp.*"], "lacks 2 tensors"),
        ([*DEFAULT_ORDER, "--rename", "final_layernorm=norm"], "decoder.final_layernorm.weight"),
    ],
)
def test_an_export_that_transformers_would_misread_is_refused(options, saying, out):
    fails(*export(PAIRS / "qwen3/mindformers.safetensors", "qwen3", out, *options), saying=saying)
    assert not out.exists()


def test_an_export_needs_a_known_model_and_no_stray_tensor(out, tmp_path):
    fails("reshard", RUNS["dp2_mp4"], "--as", "huggingface", "-o", out, saying="give --model")
    fails(*export(RUNS["dp2_mp4"], "qwen3", out), saying="any known family")
    source = naive.save(tmp_path / "m.ckpt", ours("qwen3") | {"value_head.weight": counting(1, 32)})
    fails(*export(source, "qwen3", out, *DEFAULT_ORDER), saying="no mapping")
    fails(*export(source, "qwen3_tied", out, *DEFAULT_ORDER), saying="has shape")


def test_an_export_drops_state_and_states_its_edits(out, tmp_path):
    weights = ours("deepseek_v3")
    extra = {f"adam_m.{name}": one for name, one in weights.items()} | {"step_num": np.array(3)}
    extra["decoder.layers.1.mlp.router.expert_load"] = counting(4)
    source = naive.save(tmp_path / "m.ckpt", weights | extra)
    edits = "--dtype", "float16", "--vocab", 128, "--exclude", "mtp.*"
    cli(*export(source, "deepseek_v3", out, *DEFAULT_ORDER, *UNSCALED["deepseek_v3"], *edits))
    found, config = in_folder(out), config_in(out)
    assert found.keys() == {name for name in theirs("deepseek_v3") if ".layers.2." not in name}
    assert [n for n, one in found.items() if one.type != "Float16"] == [
        "model.layers.1.mlp.gate.e_score_correction_bias"
    ]
    assert [config[key] for key in ("dtype", "vocab_size", "num_nextn_predict_layers")] == [
        "float16",
        128,
        0,
    ]
    assert found["lm_head.weight"].shape[0] == 128


def test_parts_replace_a_single_file_and_take_the_tokenizer_along(out, tmp_path):
    model = altered("qwen3", tmp_path, auto_map={"AutoConfig": "own.Config"})
    for name in ("tokenizer.json", "chat_template.jinja", "own.py", "README.md"):
        (model / name).write_text(name)
    words = (
        "reshard",
        PAIRS / "qwen3/mindformers.safetensors",
        "--as",
        "huggingface",
        *DEFAULT_ORDER,
    )
    out.mkdir()
    shutil.copyfile(model / "model.safetensors", out / "model.safetensors")
    words += "--part-size", "50kB", "--model", model
    fails(*words, "-o", model, "--force", saying="--model")
    fails(*words, "-o", out, saying="model.safetensors")
    cli(*words, "-o", out, "--force")
    parts = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    copied = ["tokenizer.json", "chat_template.jinja", "own.py", "config.json"]
    assert snapshot(out).keys() == {*parts, *copied, "model.safetensors.index.json"}
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(len(t.data) for t in theirs("qwen3").values())
    assert {n: naive.load(out / part)[n] for n, part in index["weight_map"].items()} == theirs(
        "qwen3"
    )


def test_a_job_stands_in_for_the_model(out, tmp_path):
    path = job(tmp_path, "deepseek_v3", rope_theta=777.0)
    source = PAIRS / "deepseek_v3/mindformers.safetensors"
    cli("reshard", source, "--config", path, "--as", "huggingface", *DEFAULT_ORDER, "-o", out)
    assert in_folder(out) == theirs("deepseek_v3") and not (out / "job.yaml").exists()
    config = config_in(out)
    assert [config[k] for k in ("model_type", "n_routed_experts", "rope_theta")] == [
        "deepseek_v3",
        4,
        777,
    ]
    cli(*export(source, "deepseek_v3", tmp_path / "both", "--config", path, *DEFAULT_ORDER))
    assert config_in(tmp_path / "both")["rope_parameters"]["rope_theta"] == 777


def test_fp8_becomes_bfloat16_only_when_asked(out, imported):
    words = "reshard", PAIRS / "deepseek_v3_fp8/hf", "--as", "huggingface", "-o", out
    fails(*words, saying="--dtype")
    cli(*words, "--dtype", "bfloat16")
    assert "quantization_config" not in config_in(out)
    assert imported(out, *options_of("deepseek_v3_fp8"))[0] == ours("deepseek_v3_fp8")


def test_a_file_that_an_import_wrote_needs_no_options_to_go_back(imported, out, tmp_path):
    imported(PAIRS / "qwen3/hf")
    cli("reshard", tmp_path / "imported.safetensors", "--as", "huggingface", "-o", out)
    assert in_folder(out) == theirs("qwen3")


def test_an_export_without_a_tokenizer_says_so(out):
    words = export(PAIRS / "qwen3/mindformers.safetensors", "qwen3", out, *DEFAULT_ORDER)
    assert "has no tokenizer files" in cli(*words).said


@pytest.fixture
def trained(out, tmp_path):
    """The command that exports a pair's weights, as trained by a job with some keys."""

    def words(pair, text="", **keys):
        path = job(tmp_path, pair, text, **keys)
        source = PAIRS / pair / "mindformers.safetensors"
        return "reshard", source, "--config", path, *DEFAULT_ORDER, "--as", "huggingface", "-o", out

    return words


@pytest.mark.parametrize(
    ("pair", "keys", "scaled", "factor"),
    [
        ("deepseek_v3", {"rotary_scaling_factor": ABSENT}, "q_b_proj", 1.58962617),
        ("qwen3_moe", {"routed_scaling_factor": 1.5}, "down_proj", 1.5),
    ],
)
def test_a_factor_that_config_json_lacks_goes_into_the_weights(
    pair, keys, scaled, factor, trained, out
):
    assert f"{scaled}.weight is multiplied by {factor:.4g}" in cli(*trained(pair, **keys)).err
    found = in_folder(out)
    assert found.keys() == theirs(pair).keys()
    for name, one in theirs(pair).items():
        if scaled in name:
            np.testing.assert_allclose(found[name].array, one.array * factor, rtol=3e-7)
        else:
            assert found[name] == one


@pytest.mark.parametrize("pair", UNSCALED)
def test_a_factor_that_only_the_job_shows_is_not_assumed(pair, out):
    words = export(PAIRS / pair / "mindformers.safetensors", pair, out, *DEFAULT_ORDER)
    fails(*words, saying=" ".join(UNSCALED[pair]))
    assert not out.exists()


def test_an_option_may_not_contradict_the_job(trained):
    words = trained("qwen3_moe", routed_scaling_factor=2.0)
    fails(*words, *UNSCALED["qwen3_moe"], saying="contradicts the job")


def test_the_jobs_yarn_replaces_the_models(trained, out, tmp_path):
    scaling = {"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 16}
    model = altered("deepseek_v3", tmp_path, rope_parameters=scaling | {"rope_theta": 1.0})
    words = trained("deepseek_v3", position_embedding_type="yarn", rotary_scaling_factor=4)
    cli(*words, "--model", model)
    expected = {"factor": 4, "original_max_position_embeddings": 64, "mscale_all_dim": 0.707}
    config = config_in(out)
    assert config["rope_scaling"].items() >= expected.items()
    assert config["rope_parameters"] == config["rope_scaling"] | {"rope_theta": 50000}
    assert in_folder(out) == theirs("deepseek_v3")


@pytest.mark.parametrize(
    ("pair", "keys", "saying"),
    [
        ("qwen3", {"apply_residual_connection_post_layernorm": True}, "post_layernorm True"),
        ("qwen3", {"a_new_feature": 1}, "a_new_feature"),
        ("qwen3", {"architectures": ["MyOwnForCausalLM"]}, "MyOwnForCausalLM"),
        ("qwen3", {"model_type": "glm4"}, "glm4"),
        ("qwen3_moe", {"moe_router_score_function": "sigmoid"}, "sigmoid"),
        ("deepseek_v3", {"num_experts_per_tok": 1}, "topk_group"),
    ],
)
def test_what_config_json_cannot_state_is_refused_until_accepted(pair, keys, saying, trained, out):
    words = *trained(pair, **keys), "--model", PAIRS / pair / "hf"
    fails(*words, saying=saying)
    assert not out.exists()
    cli(*words, "--accept", "LOS001")


def test_what_the_job_cannot_be_exported_with_stays_in_the_record(trained, out, tmp_path):
    source = trained("qwen3", nope_layer_interval=2)[1:6]
    cli("merge", "--weights", *source, "-o", merged := tmp_path / "away" / "merged.safetensors")
    fails(*export(merged, "qwen3", out), saying="nope_layer_interval")


def test_a_missing_model_folder_needs_a_copy(trained, out, tmp_path):
    words = trained("qwen3", "pretrained_model_dir: on/the/cluster", rope_theta=ABSENT)
    fails(*words, saying="rope_theta, rope_scaling from its pretrained_model_dir")
    fails(*words, "--model", PAIRS / "qwen3/hf", saying="would misread it as 10000")
    cli(*words, "--model", altered("qwen3", tmp_path, rope_parameters=None, rope_theta=7.0))
    assert config_in(out)["rope_theta"] == 7


def test_the_jobs_own_model_folder_gives_the_tokenizer(trained, out, tmp_path):
    odd = {"time_step_limit": [0.0, math.inf], "seed": 10**30}
    model = altered("qwen3", tmp_path, **odd)
    files = {"tiktoken.model", "additional_chat_templates/tools.jinja"}
    for name in files:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    cli(*trained("qwen3", f"pretrained_model_dir: {model}"))
    assert snapshot(out).keys() >= files and config_in(out).items() >= odd.items()


def test_a_router_without_a_bias_gets_one_of_zeros(out, tmp_path):
    kept = {name: one for name, one in ours("deepseek_v3").items() if "expert_bias" not in name}
    path = job(tmp_path, "deepseek_v3", moe_router_enable_expert_bias=False)
    source = naive.save(tmp_path / "m.safetensors", kept)
    cli(*export(source, "deepseek_v3", out, "--config", path, *DEFAULT_ORDER))
    bias = in_folder(out)["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert bias == Stored.of(np.zeros(4, np.float32))


def test_muons_statistics_are_left_out(out, tmp_path):
    logits = {"decoder.layers.0.self_attention.core_attention.max_logits_val": counting(8)}
    source = naive.save(tmp_path / "m.safetensors", ours("qwen3") | logits)
    cli(*export(source, "qwen3", out, *DEFAULT_ORDER))
    assert in_folder(out) == theirs("qwen3")


def test_only_rows_beyond_the_tokenizer_are_trimmed(trained, out, tmp_path):
    tokens = config_in(PAIRS / "qwen3/hf")["vocab_size"] - 8
    words = *trained("qwen3"), "--model", altered("qwen3", tmp_path, vocab_size=tokens)
    fails(*words, "--vocab", tokens - 1, saying="--accept LOS002")
    cli(*words, "--vocab", tokens)
    assert in_folder(out)["lm_head.weight"].shape[0] == config_in(out)["vocab_size"] == tokens


def test_a_tokenizer_with_more_tokens_than_rows_is_refused(trained, tmp_path):
    model = altered("qwen3", tmp_path, vocab_size=1000)
    fails(*trained("qwen3"), "--model", model, saying="--vocab 1000")
