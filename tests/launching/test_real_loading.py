"""MindFormers loads the job.yaml of a reshard, unedited, and its ranks hold what was saved.

STRATCKPT_ORACLE must have MindFormers too. A setting takes about 30 CPU seconds.
"""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import stratckpt
from stratckpt.jobs.job import Job
from stratckpt.storage.location import locate
from tests import naive
from tests.jobs.support import SAVES, varied, yaml_of
from tests.support import ORACLE, SHARED, STRATEGY, cli, needs_shared

pytestmark = [pytest.mark.oracle, needs_shared]

STEP, BATCH = 20, 16
SMALL = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "num_hidden_layers": 2}
GQA = SMALL | {"head_dim": 8, "compute_dtype": "float16"}  # The oracle cannot gather bfloat16.
MODELS = {
    "qwen3": ("qwen3_dp4_mp2_opt", GQA),
    "qwen3_tied": ("qwen3_dp4_mp2_opt", GQA | {"tie_word_embeddings": True}),
    "qwen3_deep": ("qwen3_dp4_mp2_opt", GQA | {"num_hidden_layers": 4}),
    "telechat3": (
        "qwen3_dp4_mp2_opt",
        GQA | {"model_type": "telechat3", "architectures": ["Telechat3ForCausalLM"]},
    ),
    "moe": ("moe_dp4_mp2_ep4_opt", GQA | {"moe_intermediate_size": 8}),
    "deepseek": ("deepseek_tiny_dp4_ep4_opt", {}),
    # Under Muon and mp, the compiler crashes on the tiny sample's sizes.
    "deepseek_wide": ("deepseek_dp2_mp2_ep4_opt", {"vocab_size": 64, "num_hidden_layers": 2}),
    "deepseek_concat": ("deepseek_tiny_dp4_ep4_opt", {"mla_qkv_concat": True}),
}
"""A sample job, and the changes to its model."""
SHARDING = "parallel.parallel_optimizer_config"
OPTIMIZERS = {
    "adamw": {},
    "fused": {"optimizer.use_fused": True},
    "muon": {"optimizer": {"type": "Muon"}, f"{SHARDING}.optimizer_weight_shard_size": 2},
}
SETTINGS = [
    "qwen3 adamw safetensors --dp 2 --mp 4",
    "qwen3 adamw ckpt --dp 2 --mp 1 --pp 2",
    "qwen3 adamw unified --dp 1 --mp 2 --pp 2",
    "qwen3 fused checkpoint2 --dp 2 --cp 2 --opt-shard 2",
    "qwen3_tied fused safetensors --devices 4",
    "qwen3_deep adamw checkpoint2 --dp 2 --pp 2 --interleave 2",
    "telechat3 adamw safetensors --dp 2 --mp 4 --opt-shard off",
    "moe adamw checkpoint2 --dp 8 --mp 1 --ep 8",
    "moe fused ckpt --dp 2 --ep 2 --pp 2",
    "moe adamw safetensors --devices 64",
    "deepseek adamw unified --dp 2 --mp 2 --ep 2",
    "deepseek_wide muon safetensors --dp 2 --mp 2 --ep 2",
    "deepseek muon checkpoint2 --dp 2 --mp 2 --pp 2 --ep 2",
    "deepseek_concat adamw checkpoint2 --dp 2 --mp 2 --pp 2 --ep 2",
    "deepseek_concat fused safetensors --dp 2 --mp 2 --pp 2 --ep 2",
    "deepseek muon unified --dp 2 --pp 2",
]
"""The model, the optimizer, the output's form and the flags."""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """A function that has MindFormers load a job as some ranks, into `cwd`/held."""
    command = [ORACLE, Path(__file__).with_name("in_loader.py"), SHARED / "oracle"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}

    def ask(job, ranks, cwd):
        request = {"job": str(job), "ranks": ranks, "cwd": str(cwd)}
        print(json.dumps(request), file=loader.stdin, flush=True)
        is_loaded = json.loads(loader.stdout.readline())
        assert is_loaded, "\n".join(log.read_text()[-2500:] for log in cwd.glob("held.*.log"))

    with subprocess.Popen(
        command, text=True, cwd=tmp_path_factory.mktemp("loader"), **pipes
    ) as loader:
        yield ask


def saving_job(model, optimizer, path):
    sample, sizes = MODELS[model]
    dp = Job.read(locate(yaml_of(sample))).stated.dp
    keys = {f"model.model_config.{key}": value for key, value in sizes.items()}
    keys |= {
        f"{SHARDING}.parallel_optimizer_threshold": 0,
        "runner_config": {"batch_size": BATCH // dp // 2, "gradient_accumulation_steps": 2},
        "parallel_config.expert_parallel": 1 if sample.startswith("qwen3") else 2,
        "load_ckpt_format": "safetensors",
    }
    return varied(sample, path, keys | OPTIMIZERS[optimizer])


def state_prefixes(name, shape, optimizer):
    if optimizer == "muon" and len(shape) > 1 and not name.startswith(("embedding", "output")):
        return ["muon_m"]
    return ["exp_avg", "exp_avg_sq"] if optimizer == "fused" else ["adam_m", "adam_v"]


def trained_tensors(job, optimizer):
    """Random weights and state. Any that the real network has beyond these fails the test."""
    draw, tensors = np.random.default_rng(0), {}
    for name, parameter in Job.read(locate(job)).model.parameters().items():
        prefixes = state_prefixes(name, parameter.shape, optimizer) * parameter.weight.is_trained
        for one in (name, *(f"{prefix}.{name}" for prefix in prefixes)):
            tensors[one] = draw.random(parameter.shape, np.float32)
    return tensors


def compiled_cuts(output_dir, rank):
    """The layouts that the compiler gave a rank as it loaded."""
    path = output_dir / "strategy" / f"ckpt_strategy_rank_{rank}.ckpt"
    return {
        item.param_name: naive.Cut(
            tuple(item.parallel_layouts.dev_matrix[0].dim),
            tuple(item.parallel_layouts.tensor_map[0].dim),
            item.parallel_layouts.opt_weight_shard_size,
        )
        for item in STRATEGY.FromString(path.read_bytes()).parallel_layout_item
    }


def assert_ranks_resume(load, out, saved, tmp_path, *, step=STEP, batch=BATCH):
    job = Job.read(locate(out / "job.yaml"))
    setting = job.stated
    ranks = sorted({0, setting.devices - 1})
    cwd = tmp_path / "launch"
    cwd.mkdir()
    load(out / "job.yaml", ranks, cwd)
    seen = set()
    for rank in ranks:
        held = {n: t.array for n, t in naive.load(cwd / f"held/rank_{rank}.safetensors").items()}
        assert held.pop("global_step").tolist() == [step]
        assert held.pop("scale_sense", 1) == 1
        place = json.loads((cwd / f"held/rank_{rank}.json").read_text())
        assert (place["skipped_steps"], place["global_batch_size"]) == (step, batch)
        cuts = compiled_cuts(cwd / job.config.get("output_dir", "output"), rank)
        # Accumulators are zero between steps, and Muon never reads its placeholders.
        names = [n for n in held if "." in n and "accu_grads" not in n and "placeholder" not in n]
        assert not set(names) - saved.keys()
        local = rank % setting.stage_devices
        expected = {n: cuts[n].shard(saved[n], local) if n in cuts else saved[n] for n in names}
        assert not [name for name in names if not np.array_equal(held[name], expected[name])]
        seen.update(names)
    assert seen == {name for name in saved if "." in name}


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_graph_trainer_holds_what_was_saved(setting, load, tmp_path):
    model, optimizer, form, *flags = setting.split()
    job = saving_job(model, optimizer, tmp_path / "saved.yaml")
    saved = trained_tensors(job, optimizer)
    counters = {"epoch_num": STEP, "step_num": STEP, "global_batch_size": BATCH}
    counters = {name: np.array(value) for name, value in counters.items()}
    counters |= {"global_step": np.array([STEP], np.int32), "loss_scale": np.array(1, np.float32)}
    whole, run, out = (tmp_path / name for name in ("whole", "run", "out"))
    naive.save(whole / f"checkpoint/rank_0/m_rank_0-{STEP}_1.safetensors", saved | counters)
    cli("reshard", whole, "--to", job, "--fused-fixed", "*", "-o", run)
    cli("reshard", run, "--config", job, *flags, "--as", form, "-o", out)
    assert_ranks_resume(load, out, saved, tmp_path)


def test_the_graph_trainer_holds_what_its_own_saver_wrote(load, tmp_path):
    out = tmp_path / "out"
    cli("reshard", SAVES["graph"], "--config", yaml_of("graph"), "--devices", 4, "-o", out)
    saved = {n: t.array for n, t in naive.load(SAVES["graph"] / "full.safetensors").items()}
    assert_ranks_resume(load, out, saved, tmp_path, step=120, batch=4)


@pytest.mark.parametrize(
    ("source", "flags", "reference"),
    [
        ("pynative8", "--dp 16 --mp 1 --pp 1 --opt-shard 8", "pynative16"),
        ("pynative16", "--dp 2 --mp 2 --pp 2 --opt-shard full --remove-redundancy", "pynative8"),
        ("pynative16", "--devices 16", "pynative16"),
    ],
)
def test_the_pynative_trainer_holds_what_was_saved(source, flags, reference, tmp_path):
    out = tmp_path / "out"
    cli("reshard", SAVES[source], "--config", yaml_of(source), *flags.split(), "-o", out)
    [iteration] = SAVES[reference].glob("checkpoint/iteration_*")
    command = [ORACLE, SHARED / "oracle" / "load_pynative.py", out / "job.yaml", iteration]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    ranks = [line for line in done.stderr.splitlines() if line.startswith("rank ")]
    assert len(ranks) == stratckpt.describe(SAVES[reference]).devices
    assert all(
        "'global_step': 120" in line and "'consumed_samples': 3840" in line for line in ranks
    )
