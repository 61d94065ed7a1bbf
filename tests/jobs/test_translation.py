"""A job, rewritten for the other trainer."""

import json
import subprocess
from math import inf

import numpy as np
import pytest

from stratckpt import StratckptError, StratckptWarning
from stratckpt.jobs.job import Job
from stratckpt.jobs.translation import translated
from stratckpt.risks import Risk
from stratckpt.storage.location import locate
from tests import naive
from tests.jobs.support import SAVES, at, parsed, varied, varied_text, yaml_of
from tests.support import ORACLE, SHARED, cli, needs_shared

QWEN, DEEPSEEK = "qwen3_dp2_mp4", "deepseek_dp4_mp2_pp2_v2_ep2_opt"
MODEL = "model.model_config"
MEGATRON = {
    "type": "BlendedMegatronDatasetDataLoader",
    "sizes": [4000, 0, 0],
    "config": {"seed": 7},
}
COLUMNS = ["input_ids", "labels", "loss_mask", "position_ids"]
DATA = {"train_dataset.data_loader": MEGATRON}


def other(name, changes=None, **options):
    """The values of a sample job with these changes, under the other trainer."""
    job = Job.from_text(locate("job.yaml"), varied_text(name, changes or {}))
    trainer = "graph" if job.trainer == "pynative" else "pynative"
    return parsed(translated(job, trainer, **options).text)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        # Defaults that differ.
        (
            {},
            {"optimizer.betas": [0.9, 0.999], "training.seed": 1, "checkpoint.enable_save": False},
        ),
        ({}, {"lr_scheduler.learning_rate": 5e-5, "training.use_skip_step_on_nan": True}),
        ({"optimizer.weight_decay": None}, {"optimizer.weight_decay": 0}),
        ({"optimizer.type": "Muon"}, {"optimizer.eps": 1e-7, "optimizer.betas": None}),
        ({"optimizer.eps": 1e-8}, {"optimizer.eps": 1e-8}),
        # Clipping.
        ({"runner_wrapper.max_grad_norm": 0.5}, {"training.max_norm": 0.5}),
        ({"runner_wrapper.use_clip_grad": None}, {"training.max_norm": inf}),
        (
            {"runner_wrapper.use_clip_grad": None, "runner_config.gradient_accumulation_steps": 3},
            {"training.max_norm": 1, "training.global_batch_size": 6},
        ),
        # Degrees.
        ({}, {"parallelism.tensor_parallel": 4, "parallelism.sequence_parallel": True}),
        ({}, {"parallelism.data_parallel_shard": 1}),
        ({"recompute_config.recompute": [1]}, {"recompute.full_recompute_layer": ["0-3"]}),
        # Data and length.
        (DATA | {"runner_config.epochs": 3}, {"training.steps": 6000}),
        (DATA, {"train_dataset.dataloader.column_names": COLUMNS}),
        (
            DATA,
            {"train_dataset.dataloader.config": {"seed": 7, "create_compressed_eod_mask": False}},
        ),
        (
            {"train_dataset": {"data_loader": MEGATRON | {"shuffle": True}, "seed": 9}},
            {"training.seed": 9},
        ),
        (
            DATA | {"lr_schedule": {"type": "ConstantWarmUpLR", "total_steps": 5}},
            {"training.steps": 2000},
        ),
        # Saving.
        (
            {
                "output_dir": "run",
                "callbacks": [{"type": "CheckpointMonitor", "keep_checkpoint_max": 2}],
                "checkpoint.prefix": "own",
            },
            {
                "checkpoint.save_path": "run",
                "checkpoint.save_max": 2,
                "checkpoint.save_interleaved_steps": 1,
                "checkpoint.prefix": "own",
            },
        ),
        # The model.
        ({}, {"model.architectures": "Qwen3ForCausalLM", "model.hidden_size": 256}),
        ({f"{MODEL}.hidden_act": "swiglu"}, {"model.hidden_act": "silu"}),
        ({f"{MODEL}.use_eod_reset": True}, {"model.use_rotary_position_ids": True}),
        ({f"{MODEL}.compute_dtype": "float32", f"{MODEL}.fp32_residual_connection": True}, {}),
        ({"profile": True, "lr_scale": False, "optimizer.swap": True}, {"profile": None}),
    ],
)
def test_to_pynative(changes, expected):
    found = other(QWEN, changes)
    assert {key: at(found, key) for key in expected} == expected


def test_layers_and_routers_carry_over():
    found = other(DEEPSEEK)
    assert found["parallelism"]["pipeline_parallel_interleave_num"] == 2
    assert "offset" not in found["model"] and found["model"]["mla_qkv_concat"]
    assert found["model"]["moe_router_bias_update_rate"] == 0  # No callback updated the bias.
    balanced = other(DEEPSEEK, {"callbacks": [{"type": "TopkBiasBalanceCallback"}]})
    assert "moe_router_bias_update_rate" not in balanced["model"]


def test_a_model_folder_is_written_out(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"rope_theta": 5.0, "hidden_size": 1}))
    (tmp_path / "model.safetensors").touch()
    found = other(QWEN, {"pretrained_model_dir": str(tmp_path)})
    assert (found["model"]["rope_theta"], found["model"]["hidden_size"]) == (5, 256)
    assert (
        found["checkpoint"]["load_path"] == str(tmp_path) and found["checkpoint"]["no_load_optim"]
    )


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        (QWEN, {"lr_scale": True}, "lr_scale"),
        (QWEN, {"grouped_lr_schedule": {"default": {}}}, "grouped_lr_schedule"),
        (QWEN, {"use_skip_data_by_global_norm": True}, "use_skip_data_by_global_norm"),
        (QWEN, {"data_skip_steps": 3}, "data_skip_steps"),
        (QWEN, {"optimizer.type": "PmaAdamW"}, "optimizer.type"),
        (QWEN, {"optimizer.new_idea": 2}, "optimizer.new_idea"),
        (QWEN, {"callbacks": [{"type": "Mine"}]}, "callbacks.Mine"),
        (QWEN, {f"{MODEL}.fp32_residual_connection": True}, "fp32_residual_connection"),
        (
            QWEN,
            {f"{MODEL}.compute_dtype": "float16", "runner_wrapper.scale_sense": 8},
            "scale_sense",
        ),
        (QWEN, DATA | {"train_dataset.eod_reset": True}, "train_dataset.eod_reset"),
        (
            QWEN,
            DATA | {"lr_schedule": {"type": "LinearWithWarmUpLR", "total_steps": 5}},
            "total_steps",
        ),
        (QWEN, {"train_dataset.data_loader": {"type": "HFDataLoader", "path": "a"}}, "epochs"),
        ("pynative8", {"training.rampup_batch_size": [8, 8, 100]}, "rampup_batch_size"),
        ("pynative8", {"optimizer.weight_decay_exclude": ["a"]}, "weight_decay_exclude"),
        ("pynative8", {"parallelism.disable_gradient_division": False}, "gradient_division"),
        ("pynative8", {"train_dataset.dataloader": MEGATRON, "training.steps": 130}, "steps"),
    ],
)
def test_a_key_with_no_counterpart_is_refused_by_name(name, changes, key):
    with pytest.raises(StratckptError, match=f"(?s){key}.*LOS001"):
        other(name, changes, devices=8)
    with pytest.warns(StratckptWarning, match=key):
        other(name, changes, devices=8, accepted=[Risk.UNSTATED_KEY])


def test_one_refusal_names_every_key():
    with pytest.raises(StratckptError, match=r"lr_scale.*layer_scale"):
        other(QWEN, {"lr_scale": True, "layer_scale": True})


@pytest.mark.parametrize(
    ("name", "changes", "saying"),
    [
        ("moe_dp8_ep8", {}, "does not have qwen3_moe"),
        (QWEN, {"pretrained_model_dir": "absent"}, "no config.json"),
        (QWEN, {"callbacks": "none"}, "a list of callbacks"),
    ],
)
def test_jobs_that_cannot_be_translated(name, changes, saying):
    with pytest.raises(StratckptError, match=saying):
        other(name, changes)


def test_to_graph_and_back():
    changes = {"train_dataset.dataloader": MEGATRON | {"column_names": COLUMNS}}
    graph = other("pynative8", changes, devices=8)
    expected = {
        "parallel_config.data_parallel": 2,
        "parallel_config.micro_batch_num": 16,
        "optimizer": {"type": "AdamW", "betas": [0.9, 0.95], "weight_decay": 0.01},
        "runner_config.epochs": 8,
        "lr_schedule.total_steps": 1000,
        "seed": 42,
    }
    assert {key: at(graph, key) for key in expected} == expected
    assert "TopkBiasBalanceCallback" in [callback["type"] for callback in graph["callbacks"]]

    before, after = parsed(varied_text("pynative8", changes)), other(QWEN, graph)
    before["model"]["params_dtype"] = "float32"  # The masters have become the weights.
    for section in ("checkpoint", "training", "lr_scheduler", "parallelism", "model"):
        assert before[section].items() <= after[section].items()


@pytest.mark.oracle
@needs_shared
@pytest.mark.parametrize("name", ["qwen3_dp4_mp2_opt", "graph"])
def test_mindformers_parses_and_loads_the_pynative_job(name, tmp_path):
    run, job, out = SAVES["graph"], yaml_of(name), tmp_path / "out"
    if name != "graph":  # That sample has no weights.
        job = varied(name, tmp_path / "job.yaml", DATA | {"recompute_config.recompute": True})
        run = _trained(job, tmp_path)
    cli("reshard", run, "--config", job, "--trainer", "pynative", "-o", out)
    [iteration] = out.glob("checkpoint/iteration_*")
    command = [ORACLE, SHARED / "oracle" / "load_pynative.py", out / "job.yaml", iteration]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    ranks = [line for line in done.stderr.splitlines() if line.startswith("rank ")]
    assert len(ranks) == 8 and all("'global_step': 120" in line for line in ranks)


def _trained(job, folder):
    """A save of this job at step 120, of random values."""
    parameters, random = Job.read(locate(job)).model.require_parameters(), np.random.default_rng(0)
    tensors = {
        prefix + name: random.random(parameter.shape, np.float32)
        for name, parameter in parameters.items()
        for prefix in ("", "adam_m.", "adam_v.")
    }
    counters = {"epoch_num": 120, "step_num": 120, "global_batch_size": 4}
    tensors |= {name: np.array(count) for name, count in counters.items()}
    tensors |= {"global_step": np.array([120], np.int32), "loss_scale": np.array(1, np.float32)}
    naive.save(folder / "whole.safetensors", tensors)
    cli(
        "reshard",
        folder / "whole.safetensors",
        "--to",
        job,
        "--fused-fixed",
        "*",
        "-o",
        folder / "run",
    )
    return folder / "run"
