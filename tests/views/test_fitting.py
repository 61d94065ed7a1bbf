"""A source, a job and a config.json that do not fit each other never give a wrong output."""

import shutil

import pytest

from tests import naive
from tests.jobs.support import printed_keys
from tests.support import RUNS, cli, fails, snapshot
from tests.views.support import PAIRS, altered, config_in, export, in_folder, job

NAMES = "--names", "mindformers"
MP2 = "use_parallel: true\nparallel_config: {model_parallel: 2}"
PER_RANK = {
    "use_contiguous_weight_layout_attention": True,
    "use_interleaved_weight_layout_mlp": False,
}
DEFAULT = {key: not value for key, value in PER_RANK.items()}
QWEN3 = PAIRS / "qwen3" / "hf"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def started(tmp_path):
    """A job on two devices, and the model imported for it."""

    def start(name, pair="qwen3", **keys):
        (folder := tmp_path / name).mkdir()
        path = job(folder, pair, MP2, **keys)
        cli("reshard", PAIRS / pair / "hf", "--to", path, "-o", folder / "run")
        return path, folder / "run"

    return start


def test_recorded_rows_move_for_a_job_that_states_the_default_order(started, out):
    (_, per_rank), (wanted, expected) = started("a", **PER_RANK), started("b", **DEFAULT)
    cli("diff", "--values", per_rank, expected, code=1)
    cli("reshard", per_rank, "--to", wanted, "-o", out)
    cli("diff", "--values", out, expected)


def test_a_job_with_another_row_order_cannot_load_the_run(started, tmp_path):
    (own, run), (other, default) = started("a", **PER_RANK), started("b", **DEFAULT)
    assert "loads as it is" in cli("diff", run, own).out
    for pair in ((run, other), (default, own)):
        assert "orders the rows of" in cli("diff", *pair, code=1).said


def test_a_job_cannot_cut_whole_tensors_into_groups_per_rank(started, tmp_path, out):
    _, run = started("a", **DEFAULT)
    cli("reshard", run, "--as", "unified", "-o", out)
    cutting = f"{MP2}\nauto_trans_ckpt: true"
    assert "loads as it is" in cli("diff", out, job(tmp_path, "qwen3", cutting, **DEFAULT)).out
    path = job(tmp_path, "qwen3", cutting, **PER_RANK)
    assert "orders the rows of" in cli("diff", out, path, code=1).said


def test_without_a_job_the_recorded_order_is_printed_and_compared(started, out, tmp_path):
    _, run = started("a", **PER_RANK)
    (run / "job.yaml").unlink()
    printed = printed_keys(cli("reshard", run, "--mp", 1, "-o", out))
    assert printed["model"]["model_config"].items() >= PER_RANK.items()
    cli("diff", "--values", run, out)
    whole = "reshard", run, "--as", "unified", "-o", tmp_path / "whole"
    fails(*whole, saying="add --mp 1")
    cli(*whole, "--mp", 1)


def test_a_model_is_translated_for_any_trainers_form(tmp_path, out):
    assert "names or shapes" in cli("diff", QWEN3, job(tmp_path, "qwen3", MP2), code=1).said
    cli("reshard", QWEN3, "--mp", 2, "-o", out)
    cli("diff", "--values", QWEN3, out, *NAMES)


def test_scaled_positions_that_no_job_can_follow_are_refused(tmp_path, out):
    scaling = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5e4}
    model, path = altered("qwen3", tmp_path, rope_parameters=scaling), job(tmp_path, "qwen3")
    fails(
        "reshard", model, "--to", path, "-o", out, saying="rope_scaling none, not (rope_type yarn"
    )


def test_a_job_that_states_no_order_has_the_default(started, tmp_path, out):
    (_, run), (_, expected) = started("a", **PER_RANK), started("b", **DEFAULT)
    cli("reshard", run, "--to", job(tmp_path, "qwen3", MP2), "-o", out)
    cli("diff", "--values", out, expected)


def test_whole_tensors_are_refused_for_a_job_that_groups_rows_per_rank(started, out):
    path, run = started("a", **PER_RANK)
    fails("reshard", run, "--config", path, "--as", "unified", "-o", out, saying="whole tensors")


def test_a_model_is_compared_in_the_row_order_of_the_other_side(started):
    _, run = started("a", **PER_RANK)
    options = [f"--model-option={key}={value}" for key, value in PER_RANK.items()]
    cli("diff", "--values", run, QWEN3, *NAMES, code=1)
    cli("diff", "--values", run, QWEN3, *NAMES, *options)
    cli("diff", "--values", QWEN3, run, *NAMES, *options)


def test_an_option_may_not_contradict_the_job(tmp_path, out):
    option = "--model-option=use_contiguous_weight_layout_attention=true"
    path = job(tmp_path, "qwen3", **DEFAULT)
    fails("reshard", QWEN3, "--to", path, option, "-o", out, saying="contradicts the job")


def test_head_counts_must_agree_though_the_shapes_do(started, tmp_path, out):
    config = config_in(PAIRS / "llama" / "hf")
    heads = {key: config[key] // 2 for key in ("num_attention_heads", "num_key_value_heads")}
    heads["head_dim"] = 2 * config["head_dim"]
    _, run = started("a", "llama")
    model, other = altered("llama", tmp_path, **heads), job(tmp_path, "llama", **heads)
    fails("reshard", run, "--as", "huggingface", "--model", model, "-o", out, saying="heads")
    fails("reshard", PAIRS / "llama" / "hf", "--to", other, "-o", out, saying="attention heads")
    fails("reshard", run, "--to", other, "-o", out, saying="heads")


def test_an_export_has_every_tensor_that_transformers_builds(tmp_path, out):
    cli("reshard", PAIRS / "deepseek_v3" / "hf", *NAMES, "--mp", 2, "-o", tmp_path / "deepseek")
    without_norms = "--exclude", "*.self_attention.*_layernorm.*"
    fails(*export(tmp_path / "deepseek", "deepseek_v3", out, *without_norms), saying="it lacks")
    cli("reshard", PAIRS / "qwen2" / "hf", *NAMES, "--mp", 2, "-o", tmp_path / "qwen2")
    llama = altered("qwen2", tmp_path, model_type="llama", attention_bias=True)
    fails("reshard", llama, "--as", "huggingface", "-o", out, saying="o_proj.bias")
    cli("reshard", tmp_path / "qwen2", "--as", "huggingface", "--model", llama, "-o", out)
    assert not in_folder(out)["model.layers.0.self_attn.o_proj.bias"].array.any()


def test_swiglu_is_silu(started, out):
    path, run = started("a", hidden_act="fusedswiglu", **DEFAULT)
    cli(*export(run, "qwen3", out, "--config", path))
    assert config_in(out)["hidden_act"] == "silu"


def test_scaled_positions_survive_in_the_record(tmp_path, out):
    scaling = {"rope_type": "yarn", "factor": 4.0}
    model = altered("llama", tmp_path, rope_parameters={"rope_theta": 5e5, **scaling})
    cli("reshard", model, *NAMES, "--mp", 2, "-o", tmp_path / "run")
    cli("reshard", tmp_path / "run", "--as", "huggingface", "-o", out)
    config = config_in(out)
    assert config["rope_scaling"].items() >= scaling.items() and config["rope_theta"] == 5e5


@pytest.mark.parametrize("edit", [("--vocab", 256), ("--exclude", "output_layer.*")])
def test_a_job_that_the_edits_outdate_is_not_written(started, out, edit):
    path, run = started("a", **DEFAULT)
    assert "writing no job.yaml" in cli("reshard", run, "--config", path, *edit, "-o", out).said
    assert not (out / "job.yaml").exists()


def test_half_of_adams_state_is_refused(out):
    words = "reshard", RUNS["dp2_mp4_opt"], "--mp", 2, "--exclude", "adam_m.*", "-o", out
    fails(*words, saying=["no job can resume", "--no-optimizer"])


def test_force_spares_a_file_that_the_record_does_not_list(started, out):
    path, run = started("a", **DEFAULT)
    cli("reshard", run, "--mp", 1, "-o", out)
    (out / "job.yaml").write_text("mine")
    before = snapshot(out)
    fails("reshard", run, "--config", path, "--mp", 1, "-o", out, "--force", saying="job.yaml")
    assert snapshot(out) == before


def test_one_file_is_not_written_beside_an_index_of_its_name(out):
    cli("reshard", QWEN3, "--as", "huggingface", "--part-size", "40KB", "-o", out)
    fails("merge", "--weights", out, "-o", out / "model.safetensors", saying="index.json")


def test_statistics_name_a_replica_that_differs(started):
    _, run = started("a")
    shutil.rmtree(run / ".stratckpt-record")
    path, name = next(run.rglob("*rank_1*.safetensors")), "decoder.final_layernorm.weight"
    tensors = naive.load(path)
    spoilt = tensors[name]._replace(data=b"\xff" * len(tensors[name].data))
    naive.save(path, tensors | {name: spoilt})
    said = cli("show", run, "--stats", code=1).said
    assert f"NaN or infinity in 1 tensor at step 0_0: {name}" in said and "validate --deep" in said
