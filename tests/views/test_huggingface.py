"""The pairs in tests/data/huggingface hold one model under both sets of names."""

import json
import shutil

import numpy as np
import pytest

from tests import naive
from tests.naive import Stored, counting
from tests.support import RUNS, cli, fails, report, snapshot
from tests.views.support import (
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

ALL = sorted(path.name for path in PAIRS.iterdir() if path.is_dir())
BOTH_WAYS = [pair for pair in ALL if "fp8" not in pair]
DEFAULT_ORDER = "--fused-fixed", "*"
NAMES = "--names", "mindformers"
QKV = "decoder.layers.0.self_attention.linear_qkv.weight"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def imported(tmp_path):
    def merge(model, *options):
        path = tmp_path / "imported.safetensors"
        outcome = cli("merge", "--weights", model, *(options or NAMES), "-o", path, "--force")
        return naive.load(path), outcome.said

    return merge


@pytest.mark.parametrize("pair", ALL)
def test_an_import_is_mindformers_own(pair, imported):
    found, _ = imported(PAIRS / pair / "hf", *options_of(pair), "--memory", "4K")
    assert found == ours(pair)
    reference = PAIRS / pair / "mindformers.safetensors"
    cli("diff", "--values", reference, PAIRS / pair / "hf", *options_of(pair))


@pytest.mark.parametrize("pair", BOTH_WAYS)
def test_an_export_is_the_original(pair, out):
    cli(*export(PAIRS / pair / "mindformers.safetensors", pair, out, *DEFAULT_ORDER))
    assert in_folder(out) == theirs(pair)
    assert config_in(out) == config_in(PAIRS / pair / "hf")
    assert snapshot(out).keys() == {"config.json", "model.safetensors"}
    assert b'"format":"pt"' in (out / "model.safetensors").read_bytes()[:100]


@pytest.mark.parametrize("pair", ALL)
@pytest.mark.parametrize("form", ["ckpt", "checkpoint2"])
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


def test_a_job_that_differs_from_the_model_is_warned_of(out, tmp_path):
    path = job(
        tmp_path, "qwen3_moe", rope_theta=10, routed_scaling_factor=1.5, params_dtype="bfloat16"
    )
    said = cli("reshard", PAIRS / "qwen3_moe/hf", "--to", path, "-o", out).said
    for phrase in ("rope_theta 10, not 50000", "routed_scaling_factor 1.5, not 1", "as bfloat16"):
        assert phrase in said
    fails(*export(out, "qwen3_moe", tmp_path / "back"), saying="routed_scaling_factor 1.5")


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


def test_both_spellings_of_the_config_are_read(imported, tmp_path):
    _, said = imported(PAIRS / "qwen3_moe/hf")
    assert "add rope_theta: 50000" in said and "add num_experts: 4" in said
    older = {
        "rope_parameters": None,
        "rope_theta": 5e4,
        "num_local_experts": None,
        "num_experts": 4,
    }
    found, said = imported(altered("qwen3_moe", tmp_path, **older))
    assert found == ours("qwen3_moe") and "misreads" not in said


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
    cli(*export(source, "deepseek_v3", out, *DEFAULT_ORDER, *edits))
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


def test_without_names_a_model_stays_as_it_is(imported):
    assert imported(PAIRS / "qwen3/hf", "--jobs", 1)[0] == theirs("qwen3")


def test_a_file_that_an_import_wrote_needs_no_options_to_go_back(imported, out, tmp_path):
    imported(PAIRS / "qwen3/hf")
    cli("reshard", tmp_path / "imported.safetensors", "--as", "huggingface", "-o", out)
    assert in_folder(out) == theirs("qwen3")


def test_an_export_without_a_tokenizer_says_so(out):
    words = export(PAIRS / "qwen3/mindformers.safetensors", "qwen3", out, *DEFAULT_ORDER)
    assert "has no tokenizer files" in cli(*words).said
