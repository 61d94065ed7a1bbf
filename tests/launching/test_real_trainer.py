"""MindFormers compiles settings drawn at random, and resumes from the job.yaml written here.

STRATCKPT_ORACLE must have MindFormers too. A compile takes about 15 s for each stage.
"""

import json
import os
import random
import shutil
import subprocess

import pytest

import stratckpt
from tests.jobs.support import entries, flags_of, parsed, printed_keys, strategy, varied
from tests.support import ORACLE, SHARED, cli, needs_shared

pytestmark = [pytest.mark.oracle, needs_shared]

FIRST_SEED = int(os.environ.get("STRATCKPT_SEED", "0"))
MODELS = {"qwen3_dp2_mp4": 4, "moe_dp8_ep8": 4, "deepseek_dp2_mp2_ep4_opt": 3}
"""With their layers."""


def mindformers(script, *arguments, cwd):
    command = [ORACLE, SHARED / "oracle" / script, *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def drawn_keys(draw, layers, has_experts):
    """Degrees that MindFormers accepts."""
    while True:
        dp, cp = draw.choice([1, 2, 3, 4, 6, 8]), draw.choice([1, 1, 2])
        mp, pp = draw.choice([1, 2, 4]), draw.choice([1, 1, 2])
        rounds = draw.choice([1, 2]) if pp > 1 else 1
        ep = draw.choice([1, 2, 4, 8]) if has_experts else 1
        counts = [draw.randint(0, layers) for _ in range(pp * rounds)]
        is_dealt = sum(counts) == layers and all(counts[1:-1])
        devices = dp * cp * mp * pp
        if is_dealt and dp * mp % ep == 0 and (devices in (2, 4) or devices % 8 == 0):
            break
    extra = [count - layers // len(counts) for count in counts]
    offset = [extra[:pp], extra[pp:]] if rounds > 1 else extra if pp > 1 else 0
    degrees = {"data_parallel": dp, "context_parallel": cp, "model_parallel": mp}
    degrees |= {"pipeline_stage": pp, "expert_parallel": ep, "micro_batch_num": pp}
    optimizer = {
        "optimizer_weight_shard_size": draw.choice([2, 3, 4]),
        "parallel_optimizer_threshold": draw.choice([0, 64, 300]),
    }
    if draw.random() < 0.5:
        del optimizer["optimizer_weight_shard_size"]
    return {
        "parallel_config": degrees | {"use_seq_parallel": has_experts and mp > 1},
        "parallel.dataset_strategy": [[dp, 1] for _ in range(4)],
        "parallel.enable_parallel_optimizer": draw.random() < 0.8,
        "parallel.parallel_optimizer_config": optimizer,
        "parallel.pipeline_config": {
            "pipeline_interleave": rounds > 1,
            "pipeline_scheduler": "1f1b",
        },
        "model.model_config.pp_interleave_num": rounds,
        "model.model_config.offset": offset,
    }


def assert_compiles_alike(source, job, tmp_path):
    mindformers("compile_job.py", job, tmp_path / "real", cwd=tmp_path)
    stratckpt.derive(strategy(source), tmp_path / "yaml.json", job)
    assert entries(tmp_path / "yaml.json") == entries(tmp_path / "real" / "strategy_json")


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 21))
def test_random_degrees_get_the_compilers_slices(seed, tmp_path):
    source, layers = list(MODELS.items())[seed % len(MODELS)]
    keys = drawn_keys(random.Random(seed), layers, has_experts="qwen3" not in source)
    job = varied(source, tmp_path / "job.yaml", keys)
    assert_compiles_alike(source, job, tmp_path)
    threshold = keys["parallel.parallel_optimizer_config"]["parallel_optimizer_threshold"]
    flags = *flags_of(job), "--opt-threshold", threshold
    cli("reshard", strategy(source), *flags, "-o", tmp_path / "flags.json")
    assert entries(tmp_path / "flags.json") == entries(tmp_path / "real" / "strategy_json")


def test_stages_that_fold_back_are_the_compilers(tmp_path):
    source = "qwen3_dp2_mp2_pp2_v2_opt"
    keys = {"parallel.pipeline_config.pipeline_scheduler": "zero_bubble_v"}
    keys |= {"model.model_config.offset": 0, "parallel_config.micro_batch_num": 4}
    assert_compiles_alike(source, varied(source, tmp_path / "job.yaml", keys), tmp_path)


def train(job, cwd):
    cwd.mkdir(exist_ok=True)
    return list(map(json.loads, mindformers("train_job.py", job, cwd=cwd).splitlines()))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A run of six steps on one device, with a save after the fourth."""
    folder = tmp_path_factory.mktemp("unbroken")
    model = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "vocab_size": 64}
    model |= {"num_hidden_layers": 2, "seq_length": 8, "compute_dtype": "float32"}
    keys = {f"model.model_config.{key}": value for key, value in model.items()}
    keys |= {
        "use_parallel": False,
        "context": {"mode": 0, "device_target": "CPU"},
        "parallel_config": {"data_parallel": 1},
        "parallel": {"parallel_mode": 1, "full_batch": True},
        "runner_config": {"batch_size": 2, "epochs": 1, "sink_mode": False},
        "lr_schedule": {"type": "CosineWithWarmUpLR", "learning_rate": 0.01, "warmup_steps": 2},
        "lr_schedule.total_steps": 6,
        "checkpoint": {"save_interleaved_steps": 4, "no_save_optim": False, "prefix": "tiny"},
        "callbacks": [{"type": "CheckpointMonitor"}],
    }
    job = varied("qwen3_dp2_mp4", folder / "job.yaml", keys)
    steps = train(job, folder)
    assert len({step["loss"] for step in steps}) == 6
    return folder, steps


@pytest.mark.parametrize("form", ["checkpoint2", "safetensors", "ckpt", "unified"])
def test_the_written_job_resumes_bit_for_bit(unbroken, form, tmp_path):
    folder, steps = unbroken
    many, back = tmp_path / "many", tmp_path / "back"
    degrees = "--dp 1 --mp 2 --pp 2 --cp 2 --opt-shard full --opt-threshold 0".split()
    source = folder / "output", "--step", 4, "--config", folder / "job.yaml"
    cli("reshard", *source, *degrees, "--as", form, "-o", many)
    cli("reshard", many, "--to", folder / "job.yaml", "--as", form, "-o", back)
    assert train(back / "job.yaml", tmp_path / "resumed") == steps[4:]


@pytest.mark.parametrize("form", ["checkpoint2", "safetensors"])
def test_the_printed_keys_resume_bit_for_bit(unbroken, form, tmp_path):
    def merged(old, new):
        if isinstance(old, dict) and isinstance(new, dict):
            return old | {key: merged(old.get(key), value) for key, value in new.items()}
        return new

    folder, steps = unbroken
    run = shutil.copytree(folder / "output", tmp_path / "apart" / "from its job")
    outcome = cli("reshard", run, "--step", 4, "--as", form, "-o", tmp_path / "out")
    values = merged(parsed((folder / "job.yaml").read_text()), printed_keys(outcome))
    job = tmp_path / "job.yaml"
    job.write_text(json.dumps(values))
    assert train(job, tmp_path / "resumed") == steps[4:]
