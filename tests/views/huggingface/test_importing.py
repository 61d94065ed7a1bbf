"""Importing. The pairs in tests/data/huggingface hold one model under both sets of names."""

import json
import math
import shutil
from itertools import cycle

import numpy as np
import pytest
import yaml

from tests import naive
from tests.naive import Stored, counting
from tests.support import cli, fails, report, snapshot
from tests.views.support import (
    ABSENT,
    BOTH_WAYS,
    NAMES,
    ONE_WAY,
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

QKV = "decoder.layers.0.self_attention.linear_qkv.weight"


@pytest.mark.parametrize("pair", [*BOTH_WAYS, ONE_WAY])
def test_an_import_is_mindformers_own(pair, imported):
    found, _ = imported(PAIRS / pair / "hf", *options_of(pair), "--memory", "4K")
    assert found == ours(pair)
    reference = PAIRS / pair / "mindformers.safetensors"
    cli("diff", "--values", reference, PAIRS / pair / "hf", *options_of(pair))


@pytest.mark.parametrize(
    ("pair", "form"), list(zip([*BOTH_WAYS, ONE_WAY], cycle(["ckpt", "checkpoint2"])))
)
def test_through_a_sharded_run(pair, form, out, tmp_path):
    run, has_experts = tmp_path / "run", any("experts" in name for name in ours(pair))
    degrees = "--dp", 2, "--mp", 2, "--pp", 2, "--opt-shard", "full", "--opt-threshold", 0
    source = "reshard", PAIRS / pair / "hf", *options_of(pair), "--as", form
    cli(*source, *degrees, *["--ep", 2] * has_experts, "-o", run)
    assert report("show", "show", run)["setting"]["mp"] == 2
    cli("diff", "--values", run, PAIRS / pair / "mindformers.safetensors")
    cli("reshard", run, "--as", "huggingface", "--part-size", "40K", "--memory", "8K", "-o", out)
    if pair in BOTH_WAYS:
        assert in_folder(out) == theirs(pair)
    cli("diff", "--values", run, out, *options_of(pair))


def test_each_rank_holds_its_own_heads_and_experts(out):
    cli("reshard", PAIRS / "qwen3_moe/hf", *NAMES, "--dp", 2, "--mp", 2, "--ep", 4, "-o", out)
    whole, experts = ours("qwen3_moe"), "decoder.layers.1.mlp.experts.weight1"
    for rank, held in enumerate(naive.load_run(out)):
        assert held[QKV] == Stored.of(np.split(whole[QKV].array, 2)[rank % 2])
        assert held[experts] == Stored.of(np.split(whole[experts].array, 4)[rank])


def test_shares_of_an_import_make_the_same_output(out, tmp_path):
    words = "reshard", PAIRS / "deepseek_v3/hf", *NAMES, "--dp", 2, "--mp", 2, "--ep", 2, "-o"
    cli(*words, tmp_path / "single")
    for ranks in ("1,2", "0,3"):
        cli(*words, out, "--ranks", ranks)
    assert snapshot(out) == snapshot(tmp_path / "single")


def test_a_job_gets_its_names_its_zero_statistics_and_no_resume(out, tmp_path):
    text = "parallel_config: {data_parallel: 2, expert_parallel: 2}\nuse_parallel: true"
    cli("reshard", PAIRS / "deepseek_v3/hf", "--to", job(tmp_path, "deepseek_v3", text), "-o", out)
    cli("validate", "--deep", "--strict", out)
    held = naive.load_run(out)[0]
    added = held.keys() - ours("deepseek_v3").keys()
    assert added and all(n.endswith("expert_load") and not held[n].array.any() for n in added)
    assert "resume_training: false" in (out / "job.yaml").read_text().lower()


def test_rows_grouped_per_rank_go_in_and_come_out(out, tmp_path):
    keys = {"use_contiguous_weight_layout_attention": True}
    path = job(
        tmp_path, "qwen3", "parallel_config: {model_parallel: 2}\nuse_parallel: true", **keys
    )
    cli("reshard", PAIRS / "qwen3/hf", "--to", path, "-o", out)
    q, k, v = (theirs("qwen3")[f"model.layers.0.self_attn.{x}_proj.weight"].array for x in "qkv")
    second = np.concatenate([np.split(rows, 2)[1] for rows in (q, k, v)])
    assert naive.load_run(out)[1][QKV] == Stored.of(second)
    cli(*export(out, "qwen3", tmp_path / "by record"))
    shutil.rmtree(out / ".stratckpt-record")
    (out / "job.yaml").unlink()
    fails(*export(out, "qwen3", tmp_path / "none"), saying="--fused-fixed")
    cli(*export(out, "qwen3", tmp_path / "by job", "--config", path))
    options = "--fused", "*.linear_qkv.weight=8:4:4", "--fused-fixed", "*.linear_fc1.weight"
    cli(*export(out, "qwen3", tmp_path / "by option", *options))
    for name in ("by record", "by job", "by option"):
        assert in_folder(tmp_path / name) == theirs("qwen3")


def test_experts_that_are_stored_fused_are_read(imported, tmp_path):
    tensors = {}
    for layer in range(2):
        prefix = f"model.layers.{layer}.mlp.experts"
        by_kind = {
            kind: np.stack(
                [theirs("qwen3_moe")[f"{prefix}.{e}.{kind}_proj.weight"].array for e in range(4)]
            )
            for kind in ("gate", "up", "down")
        }
        tensors[f"{prefix}.gate_up_proj"] = np.concatenate([by_kind["gate"], by_kind["up"]], 1)
        tensors[f"{prefix}.down_proj"] = by_kind["down"]
    tensors |= {name: None for name in theirs("qwen3_moe") if ".experts." in name}
    assert imported(altered("qwen3_moe", tmp_path, tensors))[0] == ours("qwen3_moe")


@pytest.mark.parametrize("is_equal", [True, False])
def test_a_tied_model_that_also_stores_its_head(is_equal, imported, tmp_path):
    embedding = theirs("qwen3_tied")["model.embed_tokens.weight"]
    head = embedding if is_equal else embedding._replace(data=embedding.data[::-1])
    found, _ = imported(altered("qwen3_tied", tmp_path, {"lm_head.weight": head}))
    assert found == ours("qwen3_tied") | ({} if is_equal else {"output_layer.weight": head})


def test_a_query_without_a_latent_is_joined_or_apart(imported, tmp_path):
    tensors = {name: None for name in theirs("deepseek_v3") if ".q_a_" in name or ".q_b_" in name}
    config = config_in(PAIRS / "deepseek_v3/hf")
    rows = config["num_attention_heads"] * config["qk_head_dim"]
    query = counting(rows, config["hidden_size"])
    tensors |= {f"model.layers.{n}.self_attn.q_proj.weight": query for n in range(3)}
    model = altered("deepseek_v3", tmp_path, tensors)
    (model / "config.json").write_text(json.dumps(config | {"q_lora_rank": None}))
    latent = theirs("deepseek_v3")["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"].array
    assert imported(model)[0][QKV] == Stored.of(np.concatenate([query, latent]))
    apart, _ = imported(model, *options_of("deepseek_v3"))
    assert apart[QKV.replace("qkv", "q_proj")] == Stored.of(query)


@pytest.mark.parametrize(
    ("pair", "tensors", "keys", "saying"),
    [
        ("qwen3", {}, {"model_type": "gemma"}, "'gemma' is not a known family"),
        ("qwen3", {}, {"attention_bias": True}, "attention_bias"),
        ("qwen3", {}, {"num_key_value_heads": 2}, "k_proj.weight has shape"),
        ("qwen3", {}, {"num_hidden_layers": 10**9}, "expected 0 to 4,096"),
        ("qwen3", {}, {"num_hidden_layers": "2"}, "without quotes"),
        ("qwen3", {}, {"hidden_size": "32"}, "hidden_size is '32'"),
        ("qwen3", {}, {"quantization_config": {"quant_method": "awq"}}, "only fp8"),
        ("qwen3", {"model.layers.0.odd.weight": counting(2)}, {}, "no mapping in this qwen3"),
        ("qwen3", {"model.norm.weight": None}, {}, "lacks 1 tensor"),
        ("qwen3", {"model.layers.0.mlp.lora_A.weight": counting(2)}, {}, "LoRA"),
        ("qwen3_moe", {}, {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {}, {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("deepseek_v3", {}, {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3_fp8", {}, {"quantization_config": None}, "weight_block_size"),
    ],
)
def test_an_import_that_would_be_another_model_is_refused(
    pair, tensors, keys, saying, tmp_path, out
):
    fails("reshard", altered(pair, tmp_path, tensors, **keys), *NAMES, "-o", out, saying=saying)
    assert not out.exists()


def test_without_names_a_model_stays_as_it_is(imported):
    assert imported(PAIRS / "qwen3/hf", "--jobs", 1)[0] == theirs("qwen3")


def model_keys(folder):
    return yaml.safe_load((folder / "job.yaml").read_text())["model"]["model_config"]


@pytest.mark.parametrize(
    ("pair", "lacking"),
    [
        ("qwen3", {"rope_theta": 50000, "num_key_value_heads": 4}),
        ("qwen3_tied", {"tie_word_embeddings": True}),
        ("qwen3_moe", {"routed_scaling_factor": 1, "num_experts": 4}),
        ("deepseek_v3", {"rotary_scaling_factor": 1, "qk_layernorm": True, "n_group": 2}),
    ],
)
def test_a_job_gets_the_keys_that_it_lacks(pair, lacking, out, tmp_path):
    path = job(tmp_path, pair, **dict.fromkeys(lacking, ABSENT))
    cli("reshard", PAIRS / pair / "hf", "--to", path, "-o", out)
    assert model_keys(out).items() >= lacking.items()
    assert naive.load_run(out)[0].items() >= ours(pair).items()


def test_a_job_that_states_another_value_is_refused_until_accepted(out, tmp_path):
    path = job(tmp_path, "qwen3_moe", rope_theta=10, routed_scaling_factor=1.5, seq_length=9999)
    words = "reshard", PAIRS / "qwen3_moe/hf", "--to", path, "-o", out
    fails(*words, saying="rope_theta 10, not 50000, routed_scaling_factor 1.5, not 1 hint")
    assert not out.exists()
    cli(*words, "--accept", "FIT003")
    assert model_keys(out)["rope_theta"] == 10


@pytest.mark.parametrize(
    ("pair", "config", "stated"),
    [
        ("qwen3_moe", {}, {"rope_theta": 50000, "num_experts": 4}),
        ("deepseek_v3", {"model_type": "kimi_k2"}, {"model_type": "deepseek_v3", "qk_head_dim": 6}),
    ],
)
def test_a_job_states_what_mindformers_would_misread(pair, config, stated, out, tmp_path):
    model, path = altered(pair, tmp_path, **config), tmp_path / "job.yaml"
    own = {"model_config": {"params_dtype": "float32"}}
    path.write_text(
        json.dumps({"use_legacy": False, "pretrained_model_dir": str(model), "model": own})
    )
    cli("reshard", model, "--to", path, "-o", out)
    assert model_keys(out).items() >= stated.items()


def test_a_job_whose_model_folder_is_elsewhere_states_the_whole_model(out, tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(
        "use_legacy: false\npretrained_model_dir: /on/the/cluster\nuse_parallel: true\n"
        "parallel_config: {model_parallel: 2}\nmodel:\n  model_config: {params_dtype: float32}\n"
    )
    cli("reshard", PAIRS / "qwen3/hf", "--to", path, "-o", out)
    stated = {"model_type": "qwen3", "hidden_size": 32, "rope_theta": 50000, "rope_scaling": None}
    assert model_keys(out).items() >= stated.items()
    assert naive.load_run(out)[1][QKV] == Stored.of(np.split(ours("qwen3")[QKV].array, 2)[1])


def test_a_job_of_another_family_is_refused(out, tmp_path):
    path = job(tmp_path, "qwen3_moe")
    fails("reshard", PAIRS / "qwen3/hf", "--to", path, "-o", out, saying="not a qwen3")


def test_a_network_that_cannot_tie_its_head_gets_a_copy(imported, tmp_path):
    found, _ = imported(altered("qwen3_tied", tmp_path, model_type="telechat3"))
    assert found["output_layer.weight"] == found["embedding.word_embeddings.weight"]


def test_a_tied_model_may_be_stored_under_its_head_beside_other_files(imported, tmp_path):
    embedding = "model.embed_tokens.weight"
    tensors = {"lm_head.weight": theirs("qwen3_tied")[embedding], embedding: None}
    model = altered("qwen3_tied", tmp_path, tensors)
    naive.save(model / "consolidated.safetensors", {"output.weight": counting(2, 2)})
    assert imported(model)[0] == ours("qwen3_tied")


def test_fp8_scales_may_be_bfloat16(imported, tmp_path):
    name, quantization = "model.layers.0.mlp.down_proj.weight", {"quant_method": "fp8"}
    shape, half = theirs("qwen3")[name].shape, Stored("BFloat16", (1, 1), b"\x00\x3f")
    threes = Stored("UInt8", shape, b"\x44" * math.prod(shape))
    quantization["weight_block_size"] = [128, 128]
    tensors = {name: threes, f"{name}_scale_inv": half}
    file = (
        altered("qwen3", tmp_path, tensors, quantization_config=quantization) / "model.safetensors"
    )
    header, body = naive_header(file)
    header[name]["dtype"] = "F8_E4M3"
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + body)
    found, _ = imported(file.parent, *NAMES, "--dtype", "float32")
    assert (found["decoder.layers.0.mlp.linear_fc2.weight"].array == 1.5).all()


def naive_header(file):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def test_a_config_that_claims_millions_of_tensors_is_refused_without_listing_them(tmp_path, out):
    model = altered("qwen3_moe", tmp_path, num_hidden_layers=64, num_local_experts=16384)
    fails("reshard", model, *NAMES, "-o", out, saying="over 100,000 more")


@pytest.mark.parametrize(
    ("tensors", "saying"),
    [
        ({"lm_head.weight": None}, "lacks 1 tensor"),
        ({"model.norm.weight": counting(0)}, "has shape 0"),
        ({"model.layers.2.input_layernorm.weight": counting(32)}, "no mapping"),
    ],
)
def test_validate_checks_the_tensors_against_the_config(tensors, saying, tmp_path):
    assert saying in cli("validate", altered("qwen3", tmp_path, tensors), code=1).said


def test_validate_passes_what_transformers_loads(tmp_path):
    other_family = altered("qwen3", tmp_path, {"lm_head.weight": None}, model_type="gemma")
    cli("validate", other_family, *(path.parent for path in PAIRS.glob("*/*/config.json")))


def test_without_a_job_the_keys_that_one_needs_are_printed(out):
    said = cli("reshard", PAIRS / "deepseek_v3/hf", "--mp", 2, "-o", out).said
    assert "rotary_scaling_factor: 1" in said and "rope_theta: 50000" in said


def test_no_job_is_advised_for_a_model_that_none_computes(out, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    model = altered("qwen3", tmp_path, rope_parameters={**yarn, "rope_theta": 50000.0})
    fails("reshard", model, "--mp", 2, "-o", out, saying=["no job computes", "FIT003"])
