"""Optimizer state and counters take the names and counts that the new job reads."""

import shutil

import pytest

from tests import naive
from tests.jobs.support import SAVES, document, varied, yaml_of
from tests.support import cli, fails

GRAPH, PYNATIVE = SAVES["graph"], SAVES["pynative8"]
FUSED = {"optimizer.use_fused": True}
HEAD = "output_layer.weight"


def tensors_of(run):
    path = run.with_suffix(".safetensors")
    cli("merge", "--weights", run, "-o", path)
    return naive.load(path)


def test_the_fused_adamw_has_other_names_and_counts_from_minus_one(tmp_path):
    there, back, saved = tmp_path / "there", tmp_path / "back", document(GRAPH, "common")
    cli("reshard", GRAPH, "--to", varied("graph", tmp_path / "fused.yaml", FUSED), "-o", there)
    found, before = tensors_of(there), naive.load(GRAPH / "full.safetensors")
    assert found[f"exp_avg.{HEAD}"] == before[f"adam_m.{HEAD}"]
    assert found[f"exp_avg_sq.{HEAD}"] == before[f"adam_v.{HEAD}"]
    assert not [name for name in found if name.startswith("adam_")]
    assert found["global_step"].array.item() == saved["global_step"] - 1
    assert found["step_num"].array.item() == saved["step_num"]
    cli("reshard", there, "--to", yaml_of("graph"), "-o", back)
    cli("diff", "--values", GRAPH, back)


def test_a_fused_pipeline_gets_the_form_that_it_can_resume_from(tmp_path):
    out = tmp_path / "out"
    words = "reshard", GRAPH, "--to", varied("graph", tmp_path / "fused.yaml", FUSED), "-o", out
    fails(*words, "--as", "checkpoint2", saying="--as safetensors")
    cli(*words)
    assert (out / "checkpoint" / "rank_7").is_dir()
    cli("validate", out / "job.yaml", "--resumes", out)


def test_the_pynative_trainers_fused_adamw_keeps_the_names(tmp_path):
    out, steps = tmp_path / "out", document(PYNATIVE, "common")["global_step"]
    job = varied("pynative8", tmp_path / "fused.yaml", FUSED)
    cli("reshard", PYNATIVE, "--to", job, "--devices", 8, "-o", out)
    found = tensors_of(out)
    assert f"adam_m.{HEAD}" in found
    assert found["global_step"].array.tolist() == [steps - 1]
    assert document(out, "common")["global_step"] == steps


def test_epochs_are_counted_as_the_new_job_sinks_its_steps(tmp_path):
    steps = document(GRAPH, "common")["step_num"]
    sunk = varied("graph", tmp_path / "sunk.yaml", {"runner_config.sink_size": 4})
    cli("reshard", GRAPH, "--to", sunk, "-o", tmp_path / "sunk")
    assert document(tmp_path / "sunk", "common")["epoch_num"] == steps // 4

    alone = {"parallel_config": {}, "parallel": {}, "use_parallel": False}
    alone["runner_config"] = {"batch_size": document(GRAPH, "common")["global_batch_size"]}
    alone["runner_config.sink_mode"] = False
    words = "reshard", tmp_path / "sunk", "-o", tmp_path / "alone", "--to"
    passes = varied("graph", tmp_path / "passes.yaml", alone | {"runner_config.epochs": 3})
    lone = shutil.copytree(GRAPH / "checkpoint", tmp_path / "without its job" / "checkpoint")
    refused = "reshard", lone, "--fused-fixed", "*", "--to", passes, "-o", tmp_path / "passes"
    fails(*refused, saying=["sink_mode", "--accept FIT007"])
    cli("reshard", tmp_path / "sunk", "--to", passes, "-o", tmp_path / "passes")
    assert "sink_mode: True" in (tmp_path / "passes" / "job.yaml").read_text()
    cli(*words, varied("graph", tmp_path / "one.yaml", alone))
    assert document(tmp_path / "alone", "common")["epoch_num"] == 1


@pytest.mark.parametrize(
    ("scaler", "expected"),
    [(4096.0, 4096), ({"type": "DynamicLossScaleUpdateCell", "loss_scale_value": 512}, 512)],
)
def test_a_missing_loss_scale_is_the_jobs(scaler, expected, tmp_path):
    saved = tensors_of_graph(tmp_path)
    del saved["loss_scale"]
    naive.save(source := tmp_path / "bare.safetensors", saved)
    job = varied("graph", tmp_path / "new.yaml", {"runner_wrapper.scale_sense": scaler})
    cli(
        "reshard",
        source,
        "--to",
        job,
        "--fused-fixed",
        "*",
        "--as",
        "checkpoint2",
        "-o",
        tmp_path / "out",
    )
    assert document(tmp_path / "out", "common")["loss_scale"] == expected


def tensors_of_graph(folder):
    cli("merge", "--weights", GRAPH, "-o", folder / "graph.safetensors")
    return naive.load(folder / "graph.safetensors")
