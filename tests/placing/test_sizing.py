"""`infer degrees`, the static memory that it counts, and the choice of degrees for a restart."""

import itertools
import json
from math import prod

import pytest

import stratckpt
from stratckpt.jobs.job import read_job
from stratckpt.launching.choosing import NoSettingError, choose
from tests import naive
from tests.jobs.support import SAVES, entries, strategy, varied, yaml_of
from tests.support import DATA, RUNS, cli, fails, report

SHARDING = "parallel.parallel_optimizer_config"
LIMIT = "context.max_device_memory"
DEEPSEEK_V3 = {
    "model.model_config": {
        "model_type": "deepseek_v3",
        "qk_layernorm": True,
        "pp_interleave_num": 2,
        "offset": [[1] * 8, [1] * 7 + [-2]],
        "seq_length": 4096,
        "use_flash_attention": True,
    },
    "parallel_config": {
        "data_parallel": 4,
        "model_parallel": 8,
        "pipeline_stage": 8,
        "expert_parallel": 32,
        "micro_batch_num": 64,
        "use_seq_parallel": True,
    },
    "parallel.pipeline_config": {"pipeline_interleave": True, "pipeline_scheduler": "1f1b"},
    "optimizer.swap": True,
    LIMIT: "56GB",
}


def listing(*args, code=0):
    return report("infer-degrees", "infer", "degrees", *args, code=code)


def degrees_of(row):
    return tuple(row[name] for name in ("dp", "mp", "pp", "ep", "cp", "interleave"))


def own_memory(job, devices):
    return stratckpt.list_degrees(job, devices)[0].memory


def compiled_elements(folder):
    """Those on a rank of each stage, by the prefix of optimizer state. Weights have ""."""
    stages = {}
    for (stage, name), item in entries(folder).items():
        cut = naive.Cut(tuple(item["dev_matrix"]), tuple(item["tensor_map"]))
        prefix = name.split(".")[0] if name.startswith(("adam", "muon", "accu")) else ""
        size = item["opt_weight_shard_size"] * (prefix != "accu_grads")
        pieces = len(cut.replicas(0)) if size < 0 else max(size, 1)
        shards = prod(cut.mesh[-1 - axis] for axis in cut.map if axis >= 0) * pieces
        held = stages.setdefault(stage, {})
        held[prefix] = held.get(prefix, 0) + prod(item["tensor_shape"]) // shards
    return stages.values()


@pytest.mark.parametrize(
    ("folder", "devices"),
    [
        ("jobs/deepseek_dp4_mp2_pp2_v2_ep2_opt", 16),
        ("jobs/qwen3_dp2_mp2_pp2_v2_opt", 8),
        ("edge_jobs/deepseek_muon_dp4_mp2_ep2_opt2", 8),
        ("edge_jobs/lora_qwen3_dp2_mp2_pp2_v2_opt", 8),
    ],
)
def test_memory_is_what_the_compiler_lays_out(folder, devices):
    memory = own_memory(DATA / folder / "job.yaml", devices)
    held = max(compiled_elements(DATA / folder / "strategy_json"), key=lambda x: sum(x.values()))
    state = sum(held.get(prefix, 0) for prefix in ("adam_m", "adam_v", "muon_m"))
    assert (memory.weights, memory.optimizer_state) == (4 * held[""], 4 * state)
    trained = held.get("accu_grads") or held["adam_m"] + held["muon_m"]
    assert memory.gradients == 4 * trained


@pytest.mark.parametrize(
    ("keys", "per_weight"),
    [
        ({}, (4, 4, 8)),
        ({"model.model_config.params_dtype": "bfloat16"}, (2, 2, 8)),
        ({"optimizer.swap": True}, (4, 4, 0)),
        ({"optimizer.use_fused": True, "optimizer.amsgrad": True}, (4, 4, 12)),
        ({"optimizer.type": "PmaAdamW"}, (4, 4, 12)),
    ],
)
def test_each_optimizer_has_its_own_bytes_for_a_weight(keys, per_weight, tmp_path):
    [held] = compiled_elements(strategy("qwen3_dp2_mp4"))
    memory = own_memory(varied("qwen3_dp2_mp4", tmp_path / "job.yaml", keys), 8)
    assert tuple(vars(memory).values()) == tuple(held[""] * size for size in per_weight)


def test_accumulated_gradients_are_sharded_only_on_request(tmp_path):
    def gradients(keys):
        return own_memory(varied("qwen3_dp4_mp2_opt", tmp_path / "job.yaml", keys), 8).gradients

    steps = {"runner_config.gradient_accumulation_steps": 2}
    assert gradients(steps) > 3 * gradients({})
    assert gradients(steps | {f"{SHARDING}.optimizer_level": "level2"}) == gradients({})


def test_pynative_memory_is_what_a_rank_saves():
    run = SAVES["pynative8"]
    memory = own_memory(yaml_of("pynative8"), 8)

    def saved(kind, rank):
        [path] = run.glob(f"checkpoint/*/*-{kind}-{rank:07}-*")
        return sum(len(t.data) for name, t in naive.load(path).items() if "." in name)

    fullest = max(((saved("model", r), saved("opt", r)) for r in range(8)), key=sum)
    assert (memory.weights, memory.optimizer_state) == fullest


def test_a_run_and_its_job_agree():
    of_job = listing(yaml_of("graph"), "--devices", 8)
    assert listing(SAVES["graph"], "--config", yaml_of("graph"), "--devices", 8) == of_job
    alone = {degrees_of(one): one for one in listing(SAVES["graph"], "--devices", 8)["settings"]}
    own = of_job["settings"][0]
    assert alone[degrees_of(own)]["memory"] == own["memory"]


def test_the_table_says_what_it_counts_and_whether_the_batch_is_kept():
    outcome = cli("infer", "degrees", yaml_of("qwen3_dp2_mp4"), "--devices", 16)
    assert outcome.out.splitlines()[1].split()[:3] == ["4", "4", "1"]
    for phrase in ("becomes 4", "kept", "weights, gradients and AdamW", "leaves out activations"):
        assert phrase in outcome.said


def test_every_degree_is_searched_and_any_can_be_held():
    job = yaml_of("moe_dp8_ep8")
    everything = set(map(degrees_of, listing(job, "--devices", 8)["settings"]))
    assert all(len(set(column)) > 1 for column in zip(*everything, strict=True))
    for place, flag in enumerate(("--dp", "--mp", "--pp", "--ep", "--cp", "--interleave")):
        held = set(map(degrees_of, listing(job, "--devices", 8, flag, 2)["settings"]))
        assert held == {degrees for degrees in everything if degrees[place] == 2}


def test_without_a_job_the_leanest_leads():
    found = listing(RUNS["dp2_mp4_opt"], "--devices", 24)
    sizes = [one["bytes_per_rank"] for one in found["settings"]]
    assert sizes == sorted(sizes)
    assert all(one["dp"] * one["mp"] * one["pp"] == 24 for one in found["settings"])
    unfit = listing(RUNS["dp2_mp4_opt"], "--devices", 5)["unfit"]
    assert [(one["mp"], "does not divide" in one["obstacle"]) for one in unfit] == [(5, True)]


def test_a_huggingface_model_needs_only_its_config(tmp_path):
    folder = DATA / "huggingface" / "qwen3_moe" / "hf"
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    found = listing(folder, "--devices", 8)
    assert listing(tmp_path / "config.json", "--devices", 8) == found
    assert listing(tmp_path, "--devices", 8) == found
    [whole] = listing(tmp_path, "--devices", 1)["settings"]
    stored = (t for path in folder.glob("*.safetensors") for t in naive.load(path).values())
    assert whole["memory"]["weights"] == sum(len(tensor.data) for tensor in stored)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt9"}))
    fails("infer", "degrees", tmp_path / "config.json", "--devices", 8, saying="not a known family")


def test_the_memory_limit_is_the_jobs_unless_one_is_given(tmp_path):
    job = varied("qwen3_dp2_mp4", tmp_path / "job.yaml", {LIMIT: "0.01GB"})
    everything = listing(job, "--devices", 8, "--device-memory", "1GB")
    assert everything["device_memory"] == 2**30
    lean = [one for one in everything["settings"] if one["bytes_per_rank"] <= 0.01 * 2**30]
    assert 0 < len(lean) < len(everything["settings"])
    assert listing(job, "--devices", 8)["settings"] == lean
    outcome = cli("infer", "degrees", job, "--devices", 8, "--device-memory", "1M", code=1)
    assert "without activations, and has 1.0 MiB" in outcome.said


def test_validate_reports_static_memory_above_the_limit(tmp_path):
    needed = own_memory(yaml_of("qwen3_dp2_mp4"), 8).total / 2**30
    for factor, code in ((1.01, 0), (0.99, 1)):
        job = varied("qwen3_dp2_mp4", tmp_path / "job.yaml", {LIMIT: f"{needed * factor:.6f}GB"})
        assert ("max_device_memory" in cli("validate", job, code=code).out) == bool(code)


def test_deepseek_v3_stays_near_its_own_degrees(tmp_path):
    job = read_job(varied("deepseek_dp2_mp2_ep4_opt", tmp_path / "job.yaml", DEEPSEEK_V3))
    assert choose(256, job) == job.parallelism(256)
    assert choose(2048, job).setting.degrees == "dp 32, mp 8, pp 8, ep 32, interleave 2"
    assert choose(128, job).setting.degrees == "dp 2, mp 8, pp 8, ep 16, interleave 2"


@pytest.mark.parametrize("name", ["moe_dp4_mp2_pp2_ep2_opt2", "qwen3_dp4_mp2_opt", "pynative16"])
def test_a_choice_launches_and_keeps_the_batch(name, tmp_path):
    job = read_job(yaml_of(name))
    batch = job.batch_size(job.degrees(16) if name == "pynative16" else job.stated)
    for devices in (1, 2, 4, 8, 16, 24, 32):
        fitting = [
            one for one in stratckpt.list_degrees(job.path.public, devices) if not one.obstacle
        ]
        kept = [one.setting for one in fitting if one.keeps_batch]
        if not kept:
            with pytest.raises(NoSettingError):
                choose(devices, job)
            continue
        chosen = choose(devices, job)
        assert (chosen.devices, chosen.setting) == (devices, kept[0])
        assert batch % chosen.dp == 0


def test_without_a_setting_the_nearest_counts_that_work_are_named(tmp_path):
    def works(devices):
        return any(
            one.keeps_batch and not one.obstacle for one in stratckpt.list_degrees(path, devices)
        )

    path = varied("qwen3_dp4_mp2_opt", tmp_path / "job.yaml", {LIMIT: "0.01GB"})
    for devices, cause in ((1, "a rank needs"), (12, "multiple of 8"), (88, "--new-batch 44")):
        with pytest.raises(NoSettingError) as raised:
            choose(devices, read_job(path))
        below = next(filter(works, range(devices - 1, 0, -1)), None)
        above = next(filter(works, itertools.count(devices + 1)))
        assert raised.value.nearest == tuple(filter(None, (below, above)))
        assert cause in f"{raised.value.message} {raised.value.hint}"


def test_a_new_batch_opens_other_settings():
    job = read_job(yaml_of("qwen3_dp4_mp2_opt"))
    assert choose(16, job).dp == 4
    assert choose(16, job, batch=8).setting.degrees == "dp 8, mp 2, pp 1"


def test_a_shard_size_that_no_longer_divides_gives_way_to_memory(tmp_path):
    keys = {f"{SHARDING}.optimizer_weight_shard_size": 3, "runner_config.batch_size": 2}
    roomy = varied("qwen3_dp4_mp2_opt", tmp_path / "roomy.yaml", keys)
    tight = varied("qwen3_dp4_mp2_opt", tmp_path / "tight.yaml", keys | {LIMIT: "0.01GB"})
    assert choose(16, read_job(roomy)).opt_shard == 3
    assert str(choose(16, read_job(tight)).setting) == "dp 8, mp 2, pp 1, optimizer sharding 4"


def test_devices_alone_reshard_by_the_choice(tmp_path):
    source = SAVES["graph"], "--config", yaml_of("graph")
    outcome = cli("reshard", *source, "--devices", 2, "-o", tmp_path / "out")
    assert f"target: {choose(2, read_job(yaml_of('graph'))).setting}" in outcome.out
    cli("validate", tmp_path / "out" / "job.yaml", "--devices", 2)
    fails("reshard", *source, "--devices", 3, "--dry-run", saying="--devices 2 or --devices 4")
