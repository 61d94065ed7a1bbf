"""The job.yaml that a reshard writes, and the keys that it prints without one."""

import difflib
import shutil

import pytest

import stratckpt
from tests import naive
from tests.jobs.support import SAVES, at, parsed, printed_keys, varied, yaml_of
from tests.support import EXAMPLES, RUNS, cli, fails, report

RUN, JOB = EXAMPLES / "qwen3_moe" / "output", EXAMPLES / "qwen3_moe" / "job.yaml"


def written(folder, *keys):
    values = parsed((folder / "job.yaml").read_text())
    return [at(values, key) for key in keys]


def assert_launchable(folder, *devices):
    cli("validate", folder / "job.yaml", "--strict", *devices)
    assert "loads as it is" in cli("diff", folder, folder / "job.yaml", *devices).out


def test_the_job_changes_only_where_it_must(tmp_path):
    cli("reshard", RUN, "--config", JOB, "--dp", 6, "--ep", 4, "-o", tmp_path)
    lines = difflib.ndiff(*(p.read_text().splitlines() for p in (JOB, tmp_path / "job.yaml")))
    assert [line[1:].strip() for line in lines if line[0] == "+"] == [
        f'load_path: "{tmp_path}/checkpoint"',
        "no_load_optim: False",
        "gradient_accumulation_steps: 8",
        "data_parallel: &dp 6  # one replica on each node",
        "expert_parallel: 4",
        "load_ckpt_format: safetensors",
    ]
    assert_launchable(tmp_path)
    assert stratckpt.diff_values(RUN, tmp_path).equal


def test_a_job_with_a_base_works_from_where_it_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(JOB, "base.yaml")
    (tmp_path / "job.yaml").write_text("base_config: base.yaml\ndata_skip_steps: 5\n")
    degrees = "--dp", 2, "--ep", 2, "--pp", 2, "--offset", "[1,-1]"
    cli("reshard", RUN, "--config", "job.yaml", *degrees, "-o", "out")
    monkeypatch.chdir("/")
    assert_launchable(tmp_path / "out")
    keys = "parallel_config.micro_batch_num", "runner_config.gradient_accumulation_steps"
    assert written(tmp_path / "out", *keys, "data_skip_steps") == [24, 1, 125]


def test_a_record_remembers_what_layouts_do_not_show(tmp_path):
    cli("reshard", RUN, "--config", JOB, "--dp", 1, "--cp", 2, "--ep", 2, "-o", tmp_path)
    assert stratckpt.describe(tmp_path).setting.degrees == "dp 1, mp 4, pp 1, ep 2, cp 2"


def test_a_batch_that_cannot_be_kept_is_refused_until_a_new_one_is_given(tmp_path):
    source = SAVES["pynative16"], "--config", yaml_of("pynative16")
    words = "reshard", *source, "--dp", 14, "--opt-shard", "full", "-o", tmp_path
    fails(*words, saying=["batch of 32", "--dp 16", "--new-batch 28"])
    assert not any(tmp_path.iterdir())
    assert "sample 3836" in cli(*words, "--new-batch", 28).said
    assert written(tmp_path, "training.global_batch_size", "training.steps") == [28, 1143]
    assert_launchable(tmp_path, "--devices", 14)


@pytest.mark.parametrize(
    ("keys", "flags", "form"),
    [
        ({}, [], "checkpoint2"),
        ({"load_ckpt_format": "ckpt"}, [], "ckpt"),
        ({"load_ckpt_format": "ckpt", "use_legacy_format": False}, [], "checkpoint2"),
        ({"checkpoint.load_path": "old"}, ["--as", "safetensors"], "safetensors"),
    ],
)
def test_the_form_and_its_keys(keys, flags, form, tmp_path):
    job, out = varied("deepseek_tiny_dp4_ep4_opt", tmp_path / "j.yaml", keys), tmp_path / "out"
    result = report("reshard", "reshard", SAVES["graph"], "--to", job, *flags, "-o", out)
    assert (result["form"], result["job"]) == (form, str(out / "job.yaml"))
    assert set(written(out, "checkpoint.load_path", "load_checkpoint")) == {
        f"{out}/checkpoint",
        None,
    }
    assert_launchable(out)


def test_a_job_cuts_a_unified_output_itself(tmp_path):
    cli("reshard", RUN, "--config", JOB, "--dp", 4, "--as", "unified", "-o", tmp_path)
    assert written(tmp_path, "auto_trans_ckpt", "checkpoint") == [True, None]
    assert_launchable(tmp_path)


def test_the_pynative_trainer_loads_only_checkpoint2():
    pynative = "--to", yaml_of("pynative16"), "--devices", 16, "--as", "ckpt", "--dry-run"
    fails("reshard", SAVES["pynative8"], *pynative, saying="cannot load rank files")


def test_whole_weights_start_a_fresh_job(tmp_path):
    cli(
        "merge",
        "--weights",
        RUN,
        "--no-optimizer",
        "--exclude",
        "*_*[mpe]",
        "-o",
        tmp_path / "w.safetensors",
    )
    outcome = cli(
        "reshard",
        tmp_path / "w.safetensors",
        "--to",
        JOB,
        "--fused-fixed",
        "*",
        "-o",
        tmp_path / "out",
    )
    assert "To start a job" in outcome.out
    assert written(tmp_path / "out", "checkpoint.no_load_optim") == [True]
    assert_launchable(tmp_path / "out")


def test_the_printed_keys_for_whole_weights_leave_no_degree_to_the_old_job(tmp_path):
    cli("reshard", RUN, "--as", "unified", "-o", tmp_path / "whole")
    (tmp_path / "whole" / "job.yaml").unlink()
    keys = printed_keys(cli("reshard", tmp_path / "whole", "--dp", 2, "-o", tmp_path / "out"))
    assert (at(keys, "parallel_config.expert_parallel"), at(keys, "model.model_config.offset")) == (
        1,
        0,
    )
    assert at(keys, "parallel.enable_parallel_optimizer") is False


def test_the_printed_keys_are_complete(tmp_path):
    degrees = "--dp", 2, "--ep", 2, "--pp", 2, "--offset", "[1,-1]", "--as", "checkpoint2"
    alone = shutil.copytree(RUN, tmp_path / "far" / "run")  # With no YAML beside it.
    flags = "--cp", 1, "--fused-fixed", "*", "-o", tmp_path / "out"
    keys = printed_keys(cli("reshard", alone, *degrees, *flags))
    job = tmp_path / "out" / "job.yaml"
    job.write_text(f"base_config: {JOB}\n" + "".join(f"{k}: {v}\n" for k, v in keys.items()))
    assert_launchable(tmp_path / "out")
    assert (keys["load_ckpt_format"], keys["parallel_config"]["micro_batch_num"]) == (
        "safetensors",
        24,
    )


def test_the_printed_keys_suit_one_device_and_any_old_block(tmp_path):
    flags = "--dp", 1, "--mp", 1, "--no-optimizer"
    keys = printed_keys(cli("reshard", RUNS["dp2_mp4_opt"], *flags, "-o", tmp_path))
    assert (keys["use_parallel"], keys["checkpoint"], keys["resume_training"]) == (
        True,
        None,
        False,
    )


def test_a_device_count_that_no_job_can_use_is_a_warning(tmp_path):
    assert "not 12" in cli("reshard", RUNS["dp2_mp4"], "--dp", 3, "--dry-run").err
    source = naive.save(tmp_path / "w.ckpt", {"w": naive.counting(6, 2)})
    target = naive.save_strategy(tmp_path / "s.ckpt", {"w": naive.Cut((3,), (0, -1))})
    assert "not 3" in cli("reshard", source, "--to", target, "--dry-run").err


def test_show_gives_counters_and_diff_admits_to_unread_values():
    assert "step 1_120 (global step 120)" in cli("show", SAVES["pynative8"]).out
    assert "loss_scale = 1024.0" in cli("show", RUNS["dp2_mp4_opt"], "--param", "loss_scale").out
    assert "--values" in cli("diff", RUN, RUN).out
    assert "--values" not in cli("diff", RUN, JOB).out


def test_one_optimizer_shard_is_written_as_none(tmp_path):
    """MindSpore takes a size of 1 for all replicas."""
    cli("reshard", RUN, "--config", JOB, "--dp", 2, "--opt-shard", 1, "-o", tmp_path)
    assert written(tmp_path, "parallel.enable_parallel_optimizer") == [None]


def test_nodes_may_have_their_own_copies_of_the_job(tmp_path):
    """Only what changes the weights makes two commands conflict."""
    for node, ranks in enumerate(["0-1", "2-3"]):
        job = tmp_path / f"job{node}.yaml"
        job.write_text(f"{JOB.read_text()}# On node {node}.\n")
        degrees = "--dp", 1, "--ep", 4
        cli("reshard", RUN, "--config", job, *degrees, "--ranks", ranks, "-o", tmp_path / "out")
    assert_launchable(tmp_path / "out")
    assert stratckpt.diff_values(RUN, tmp_path / "out").equal


def test_a_size_that_is_an_alias_of_a_degree_stays(tmp_path):
    text = JOB.read_text().replace("expert_parallel: 8", "expert_parallel: &ep 8")
    (job := tmp_path / "mine.yaml").write_text(text.replace("num_experts: 8", "num_experts: *ep"))
    assert "*ep" in job.read_text()
    cli("reshard", RUN, "--config", job, "--dp", 6, "--ep", 4, "-o", out := tmp_path / "out")
    keys = "parallel_config.expert_parallel", "model.model_config.num_experts"
    assert written(out, *keys) == [4, 8]
    assert_launchable(out)


def test_a_converted_output_has_a_job_that_loads_it(tmp_path):
    cli("reshard", RUN, "--config", JOB, "--as", "ckpt", "--dp", 1, "--ep", 4, "-o", tmp_path / "a")
    cli("convert", tmp_path / "a", "--as", "safetensors", "-o", tmp_path / "b")
    loading = written(tmp_path / "b", "load_checkpoint", "load_ckpt_format")
    assert loading == [f"{tmp_path}/b/checkpoint", "safetensors"]


def test_a_cast_that_the_job_does_not_expect_is_said():
    words = "reshard", RUN, "--config", JOB, "--dry-run", "--dtype"
    assert "as float32, and the output as bfloat16" in cli(*words, "bfloat16").said
    assert "and the output as" not in cli(*words, "float32").said


def test_a_yaml_in_place_of_a_run_is_called_a_yaml(tmp_path):
    fails("reshard", JOB, "--dp", 4, "-o", tmp_path / "out", saying=["a YAML", "--config"])
