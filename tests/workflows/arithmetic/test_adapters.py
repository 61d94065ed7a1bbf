"""Real LoRA runs and PEFT adapters: merged, exported and resharded."""

import json
import shutil

import numpy as np
import pytest

from tests import naive
from tests.support import cli, fails
from tests.workflows.arithmetic.support import (
    LORA,
    altered_adapter,
    altered_job,
    arrays,
    assert_close,
    assert_same,
    base,
    exported,
    v4_with_adapters,
    without_job,
)

RUNS = {
    "qwen3": ("qwen3", "qwen3"),
    "qwen3_dp2_mp2_opt": ("qwen3", "qwen3"),
    "qwen3_head_norms": ("qwen3", "qwen3_head_norms"),
    "llama_concat": ("llama_concat", "llama_concat"),
}
"""Each run's base, and the sample that has its right answers."""
PEFT = {
    "qwen3": "qwen3",
    "qwen3_patterns": "qwen3",
    "qwen3_tied_bfloat16": "qwen3_tied",
    "qwen3_tied_dora": "qwen3_tied",
    "qwen3_moe_experts": "qwen3_moe",
}
SHARDED, PYNATIVE = LORA / "qwen3_dp2_mp2_opt", LORA / "pynative"
PREFIX = "base_model.model."
Q_A = f"{PREFIX}model.layers.0.self_attn.q_proj.lora_A.weight"
DEFAULT_ORDER = "--fused-fixed", "*"


def job_of(name):
    return "--config", LORA / name / "job.yaml"


def config_in(folder, name="adapter_config.json"):
    return json.loads((folder / name).read_text())


def merging(pair, adapter, folder, *options):
    return (
        "reshard",
        base(pair),
        "--adapter",
        adapter,
        "--as",
        "huggingface",
        "-o",
        folder / "out",
        *options,
    )


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_its_merged_model_and_its_adapter(name, tmp_path):
    pair, truth = RUNS[name]
    run, options = LORA / name / "output", (*job_of(name), "--model", base(pair))
    assert_close(exported(run, tmp_path / "m", *options), arrays(LORA / truth / "merged"))
    adapter = exported(run, tmp_path / "a", *options, form="peft")
    assert_same(adapter, arrays(LORA / truth / "adapter"))
    ours, theirs = config_in(tmp_path / "a"), config_in(LORA / truth / "adapter")
    for key in "r", "lora_alpha", "peft_type":
        assert ours[key] == theirs[key]
    for key in "target_modules", "modules_to_save":
        assert sorted(ours[key] or []) == sorted(theirs[key] or [])


@pytest.mark.parametrize("name", PEFT)
def test_a_peft_adapter_merges_as_peft_does(name, tmp_path):
    cli(*merging(PEFT[name], LORA / "peft" / name / "adapter", tmp_path))
    assert_close(arrays(tmp_path / "out"), arrays(LORA / "peft" / name / "merged"))


@pytest.mark.parametrize("name", ["qwen3_patterns", "qwen3_moe_experts", "qwen3_tied_dora"])
def test_a_peft_adapter_merges_into_a_sharded_run(name, tmp_path):
    model = base(PEFT[name])
    cli("reshard", model, "--names", "mindformers", "--mp", 2, "-o", tmp_path / "run")
    adapter = "--adapter", LORA / "peft" / name / "adapter"
    cli("reshard", tmp_path / "run", *adapter, "--mp", 1, "-o", tmp_path / "merged")
    found = exported(tmp_path / "merged", tmp_path / "out", "--model", model)
    assert_close(found, arrays(LORA / "peft" / name / "merged"))


@pytest.mark.parametrize(
    "source", [base("qwen3"), base("qwen3").parent / "mindformers.safetensors"]
)
def test_a_save_of_adapters_alone_merges_into_either_form_of_its_base(source, tmp_path):
    adapter = "--adapter", SHARDED / "output" / "checkpoint_trainable", *job_of(SHARDED.name)
    found = exported(source, tmp_path / "out", *adapter, "--model", base("qwen3"))
    assert_close(found, arrays(LORA / "qwen3" / "merged"))


def test_pynative_adapters_merge_with_the_alpha_of_their_manifest(tmp_path):
    save = shutil.copytree(PYNATIVE / "checkpoint", tmp_path / "checkpoint")
    cli(*merging("deepseek_v3_concat", save, tmp_path))
    assert_close(arrays(tmp_path / "out"), arrays(PYNATIVE / "merged"))


@pytest.mark.parametrize("job", [job_of("pynative"), ()], ids=["stated", "beside the save"])
def test_a_job_gives_the_merged_model_its_own_arithmetic(job, tmp_path):
    """This one multiplies attention scores by 1.59, which its base's config.json does not."""
    save, name = PYNATIVE / "checkpoint", "model.layers.0.self_attn.q_b_proj.weight"
    cli(*merging("deepseek_v3_concat", save, tmp_path, *job))
    expected = arrays(PYNATIVE / "merged")[name] * (0.1 * 0.707 * np.log(40) + 1) ** 2
    assert np.allclose(arrays(tmp_path / "out")[name], expected, rtol=1e-5, atol=1e-6)
    words = "reshard", save, "--as", "peft", "--model", base("deepseek_v3_concat")
    fails(*words, *job, "-o", tmp_path / "a", saying="compute something else")


def test_routed_experts_come_back_from_a_peft_folder(tmp_path):
    model = "--model", base("deepseek_v3_concat"), "--accept", "FIT003"
    exported(PYNATIVE / "checkpoint", tmp_path / "a", *job_of("pynative"), *model, form="peft")
    cli(*merging("deepseek_v3_concat", tmp_path / "a", tmp_path))
    assert_close(arrays(tmp_path / "out"), arrays(PYNATIVE / "merged"))


def test_a_merged_run_starts_a_job_without_adapters(tmp_path):
    out = tmp_path / "run"
    cli("reshard", SHARDED / "output", *job_of(SHARDED.name), "--merge-lora", "--mp", 1, "-o", out)
    assert not [name for name in naive.load_run(out)[0] if "lora" in name or "adam" in name]
    assert "pet_config: null" in (out / "job.yaml").read_text()
    assert not (out / "adapter_config.json").exists()
    found = exported(out, tmp_path / "out", "--model", base("qwen3"))
    assert_close(found, arrays(LORA / "qwen3" / "merged"))


def test_adapters_reshard_with_their_config_and_their_alpha(tmp_path):
    name, out = "qwen3_head_norms", tmp_path / "run"
    cli("reshard", LORA / name / "output", *job_of(name), "--as", "safetensors", "-o", out)
    assert config_in(out)["lora_alpha"] == 5.5
    assert "lora_alpha: 5.5" in (out / "job.yaml").read_text()
    (out / "job.yaml").unlink()  # The record has it too.
    found = exported(out, tmp_path / "a", "--model", base("qwen3"), form="peft")
    assert_same(found, arrays(LORA / name / "adapter"))


def test_a_truncated_alpha_is_only_a_cross_check(tmp_path):
    name = "qwen3_head_norms"
    run = without_job(name, tmp_path)
    words = "reshard", run, "--as", "huggingface", "--model", base("qwen3"), "-o", tmp_path / "out"
    fails(*words, saying=["drops any fraction", "--lora-alpha"])
    fails(*words, "--lora-alpha", 16, saying=["16 by --lora-alpha, but 5 by", "--accept FIT005"])
    cli(*words, "--lora-alpha", 5.5, *DEFAULT_ORDER)
    assert_close(arrays(tmp_path / "out"), arrays(LORA / name / "merged"))


def test_trained_norms_are_found_without_a_job(tmp_path):
    name = "qwen3_head_norms"
    options = without_job(name, tmp_path), "--as", "peft", "--lora-alpha", 5.5, *DEFAULT_ORDER
    sizes_alone = "--model", base("qwen3") / "config.json"
    cli("reshard", *options, *sizes_alone, "-o", tmp_path / "by_state")
    assert_same(arrays(tmp_path / "by_state"), arrays(LORA / name / "adapter"))

    weights = next(options[0].rglob("*-model-*"))
    options = shutil.copyfile(weights, tmp_path / "weights.safetensors"), *options[1:]
    fails("reshard", *options, *sizes_alone, "-o", tmp_path / "a", saying="nothing shows whether")
    cli("reshard", *options, "--model", base("qwen3"), "-o", tmp_path / "a")
    assert_same(arrays(tmp_path / "a"), arrays(LORA / name / "adapter"))


@pytest.mark.parametrize(
    ("old", "new", "saying"),
    [
        ("lora_rank: 4", "lora_rank: 8", "set lora_rank: 4"),
        ("lora_alpha: 12", "lora_alpha: 16", "set lora_alpha: 12"),
        ("|.*linear_fc2", "", "does not adapt 2 weights"),
        ("|.*linear_fc2", "|.*linear_fc2|output_layer", "adapts 1 weight"),
        ("pet_config:", "unused:", "--merge-lora"),
    ],
)
def test_a_job_with_other_adapters_is_refused(old, new, saying, tmp_path):
    job = altered_job(SHARDED.name, tmp_path, old, new)
    words = "reshard", SHARDED / "output", *job_of(SHARDED.name), "--to", job
    fails(*words, "-o", tmp_path / "out", saying=saying)
    assert not (tmp_path / "out").exists()


def test_adapters_without_their_base_get_no_job_and_no_model(tmp_path):
    words = "reshard", SHARDED / "output" / "checkpoint_trainable", "-o", tmp_path / "out"
    fails(*words, "--to", SHARDED / "job.yaml", *DEFAULT_ORDER, saying="random base")
    fails(*words, "--as", "huggingface", *job_of(SHARDED.name), saying="BASE --adapter")


def test_a_base_goes_to_a_job_that_starts_fresh_adapters(tmp_path):
    cli("reshard", base("qwen3"), "--to", SHARDED / "job.yaml", "-o", tmp_path / "run")
    assert "lora_rank: 4" in (tmp_path / "run" / "job.yaml").read_text()
    ours, theirs = (naive.load_run(run)[3] for run in (tmp_path / "run", SHARDED / "output"))
    assert ours == {name: theirs[name] for name in ours} and len(ours) > 10
    cli("validate", tmp_path / "run")
    cli("reshard", tmp_path / "run", "--mp", 1, "-o", tmp_path / "smaller")
    assert_same(exported(tmp_path / "smaller", tmp_path / "back"), arrays(base("qwen3")))


def test_a_yaml_that_lacks_the_keys_of_the_launched_one_is_not_taken_for_it(tmp_path):
    text = (LORA / "qwen3" / "job.yaml").read_text()
    (job := tmp_path / "lora.yaml").write_text(text.replace("rope_theta", "#"))
    cli("reshard", base("qwen3"), "--to", job, "-o", tmp_path / "start")
    run = shutil.copytree(LORA / "qwen3" / "output", tmp_path / "output")
    launched = "--config", tmp_path / "start" / "job.yaml"
    for config in (), ("--config", job):
        words = "reshard", run, *config, "--as", "huggingface", "-o", tmp_path / "out"
        fails(*words, saying=["rope_theta 50000, not 10000", str(launched[1])])
    exported(run, tmp_path / "out", *launched)
    assert config_in(tmp_path / "out", "config.json")["rope_theta"] == 50000


def test_no_adapter_is_added_twice_or_dropped(tmp_path):
    adapter, out = ("--adapter", LORA / "qwen3" / "adapter"), ("-o", tmp_path / "out")
    fails("reshard", LORA / "qwen3" / "output", *adapter, *out, saying="--merge-lora")
    fails("reshard", base("qwen3"), *adapter, *adapter, *out, saying="twice")


def test_a_merge_for_degrees_is_for_the_adapters_job(tmp_path):
    model, run = base("deepseek_v3_concat"), tmp_path / "run"
    said = cli("reshard", model, "--adapter", PYNATIVE / "checkpoint", "--mp", 2, "-o", run).out
    assert "rotary_scaling_factor: 40" in said and "tensor_parallel: 2" in said
    cli(*merging("deepseek_v3_concat", PYNATIVE / "checkpoint", tmp_path))
    assert_same(exported(run, tmp_path / "back", "--model", model), arrays(tmp_path / "out"))


def test_an_adapter_that_no_config_json_serves_is_refused_without_a_base(tmp_path):
    words = "reshard", PYNATIVE / "checkpoint", "--as", "peft", "-o", tmp_path / "a"
    fails(*words, saying="attention scale")


def test_deepseek_v4s_adapters_have_the_names_of_transformers_modules(tmp_path):
    model, adapter, run = base("deepseek_v4"), tmp_path / "adapter", v4_with_adapters(tmp_path)
    names = exported(run, adapter, "--model", model, form="peft")
    assert f"{PREFIX}model.layers.2.self_attn.o_b_proj.lora_A.weight" in names
    cli(*merging("deepseek_v4", adapter, tmp_path))
    merged = exported(run, tmp_path / "merged", "--model", model)
    assert_same(arrays(tmp_path / "out"), merged)
    assert merged.keys() == arrays(model).keys()


@pytest.mark.parametrize("module", ["lm_head", "model.embed_tokens"])
def test_an_adapter_on_one_end_of_a_tied_model_unties_it(module, tmp_path):
    plain = arrays(base("qwen3_tied"))["model.embed_tokens.weight"]
    left, right = np.ones((len(plain), 4), "f4"), np.full((4, plain.shape[1]), 0.5, "f4")
    factors = {"lora_A.weight": right, "lora_B.weight": left}
    if module != "lm_head":
        factors = {"lora_embedding_A": left.T, "lora_embedding_B": right.T}
    added = {f"{PREFIX}{module}.{name}": one for name, one in factors.items()}
    adapter = altered_adapter("qwen3", tmp_path, lambda held: held.clear() or held.update(added))
    cli(*merging("qwen3_tied", adapter, tmp_path))
    found = arrays(tmp_path / "out")
    [other] = {"lm_head", "model.embed_tokens"} - {module}
    assert found[f"{other}.weight"].tobytes() == plain.tobytes()
    assert (
        found[f"{module}.weight"].tobytes()
        == (plain.astype("f4") + 4).astype(plain.dtype).tobytes()
    )
    assert config_in(tmp_path / "out", "config.json")["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("keys", "saying"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"fan_in_fan_out": True}, "fan_in_fan_out"),
        ({"use_what_comes_next": True}, "use_what_comes_next"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"r": 8}, "factors have rank 4"),
        ({"lora_alpha": "8"}, "expected a positive number"),
        ({"lora_alpha": None}, "--lora-alpha"),
        ({"alpha_pattern": {"(": 1}}, "regular expressions"),
    ],
)
def test_a_config_that_is_not_handled_is_refused_by_name(keys, saying, tmp_path):
    fails(*merging("qwen3", altered_adapter("qwen3", tmp_path, **keys), tmp_path), saying=saying)


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        (lambda held: held.pop(Q_A), "its config calls for"),
        (lambda held: held.update({Q_A: held[Q_A][:, :8]}), "the base's is"),
        (lambda held: held.update({Q_A: held[Q_A][:2]}), "not the factors of one adapter"),
        (lambda held: held.update({Q_A: held[Q_A] * np.nan}), f"{Q_A} has a NaN"),
        (lambda held: held.update({f"{PREFIX}score.weight": held[Q_A]}), "lacks: score.weight"),
    ],
)
def test_tensors_that_do_not_fit_the_base_are_refused(change, saying, tmp_path):
    fails(*merging("qwen3", altered_adapter("qwen3", tmp_path, change), tmp_path), saying=saying)
    assert not list(tmp_path.glob("out/*.safetensors"))


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (["--merge-lora"], "no LoRA adapters to merge"),
        (["--as", "peft"], "no MindFormers LoRA adapters"),
        (["--mp", 2, "--lora-alpha", 4], "has no effect"),
        (["--adapter", base("qwen3_tied")], "takes a PEFT folder"),
        (["--adapter", LORA / "qwen3" / "output"], "has its own base"),
        (["--as", "peft", "--average-with", base("qwen3")], "no adapter of the same rank"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, saying, tmp_path):
    fails("reshard", base("qwen3"), *options, "-o", tmp_path / "out", saying=saying)
