"""Targets from YAMLs and from degrees, against what the compiler and the trainers saved."""

import itertools
import json

import pytest

import stratckpt
from tests import naive
from tests.jobs.support import JOBS, SAVES, document, entries, flags_of, strategy, varied, yaml_of
from tests.support import cli, fails, report


def model_of(name):
    return name.split("_")[0], "tied" in name, "tiny" in name


SAVED_BY = "--config", yaml_of("graph")
PAIRS = [(a, b) for a, b in itertools.product(JOBS, repeat=2) if model_of(a) == model_of(b)]


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_every_setting_derives_from_every_other(source, target, tmp_path):
    cli("reshard", strategy(source), "--to", yaml_of(target), "-o", tmp_path / "yaml.json")
    assert entries(tmp_path / "yaml.json") == entries(strategy(target))
    cli("reshard", strategy(source), *flags_of(yaml_of(target)), "-o", tmp_path / "flags.json")
    assert entries(tmp_path / "flags.json") == entries(strategy(target))


def test_a_yaml_gives_the_shapes_that_a_protobuf_strategy_lacks(tmp_path):
    target = "moe_dp4_mp2_pp2_ep2_opt2"
    stratckpt.derive(JOBS["moe_dp8_ep8"] / "strategy", tmp_path / "t.json", yaml_of(target))
    assert entries(tmp_path / "t.json") == entries(strategy(target))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("moe_dp8_ep8", "dp 8, mp 1, pp 1, ep 8"),
        ("moe_dp4_mp2_pp2_ep2_opt2", "dp 4, mp 2, pp 2, ep 2, optimizer sharding 2"),
        ("qwen3_dp2_mp2_pp2_v2_opt", "dp 2, mp 2, pp 2, interleave 2, optimizer sharding full"),
        ("qwen3_dp2_cp2_mp2_opt2", "dp 4, mp 2, pp 1, optimizer sharding 2"),
    ],
)
def test_parameter_names_show_the_degrees(name, expected):
    assert str(stratckpt.describe(strategy(name)).setting) == expected


def test_cp_is_known_from_a_yaml_or_on_request(tmp_path):
    name = "qwen3_dp2_cp2_mp2_opt2"
    assert "dp 2, mp 2, pp 1, cp 2" in cli("show", strategy(name), "--config", yaml_of(name)).out
    for flags, devices in ((["--dp", 4], 8), (["--cp", 1], 4), (["--dp", 4, "--cp", 2], 16)):
        cli("reshard", strategy(name), *flags, "-o", tmp_path / "t.json", "--force")
        assert stratckpt.describe(tmp_path / "t.json").devices == devices


def test_another_jobs_yaml_is_refused_as_the_sources():
    for other in ("moe_dp4_mp2_ep4_opt", "moe_dp4_mp2_pp2_ep2_opt2"):
        fails("show", strategy("moe_dp8_ep8"), "--config", yaml_of(other), saying="not the job")


def test_another_models_yaml_is_refused_as_the_target(tmp_path):
    for key, value, phrase in (
        ("num_hidden_layers", 4, "4 layers"),
        ("vocab_size", 64, "64×16"),
    ):
        job = varied("graph", tmp_path / "job.yaml", {f"model.model_config.{key}": value})
        fails("reshard", SAVES["graph"], "--to", job, "--dry-run", saying=["another model", phrase])


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--dp", 6, "--ep", 3], "does not divide the 8 experts"),
        (["--dp", 6], "ep 8 does not divide dp × mp"),
        (["--dp", 2, "--cp", 4], "ep 8 does not divide dp × mp"),
        (["--offset", "[1,0]"], "adds up to 1"),
        (["--pp", 2, "--offset", "[1,0,-1]"], "one for each stage"),
        (["--offset", '["a"]'], "a list of whole numbers"),
        (["--offset", "[[1],2]"], "a list of whole numbers"),
        (["--interleave", 2], "more than one stage"),
        (["--pp", 4, "--interleave", 2], "cannot fill"),
        (["--dp", 8, "--devices", 16], "--devices is 16"),
    ],
)
def test_impossible_degrees_are_refused(flags, phrase, tmp_path):
    fails("reshard", strategy("moe_dp8_ep8"), *flags, "-o", tmp_path / "t.json", saying=phrase)


def test_a_dense_model_has_no_ep_and_whole_heads(tmp_path):
    source, output = strategy("qwen3_dp2_mp4"), ("-o", tmp_path / "t.json")
    fails("reshard", source, "--ep", 2, *output, saying="holds experts")
    job = "--config", yaml_of("qwen3_dp2_mp4")
    fails("reshard", source, *job, "--mp", 8, *output, saying="4 KV heads")
    fails("reshard", source, "--mp", 8, *output, saying="4 KV heads")


def test_two_readings_stop_a_reshard_until_a_yaml_settles_them(tmp_path):
    cuts = {"q": naive.Cut((8,), (-1, -1)), "experts.w": naive.Cut((2, 4), (0, -1, -1))}
    layouts = {f"l.{n}.{name}": cut for n in range(4) for name, cut in cuts.items()}
    source, output = naive.save_strategy(tmp_path / "s.ckpt", layouts), tmp_path / "t.json"
    both = ["dp 8, mp 1, pp 1, ep 4", "dp 2, mp 4, pp 1", "--config"]
    fails("reshard", source, "--dp", 16, "-o", output, saying=both)
    cli("reshard", source, "--pp", 2, "-o", output)  # Both lead to the same.
    job = tmp_path / "job.yaml"
    job.write_text("parallel_config: {data_parallel: 8, expert_parallel: 4}")
    cli("reshard", source, "--config", job, "--dp", 16, "--ep", 2, "-o", output, "--force")
    item = entries(output)[0, "l.0.experts.w"]
    assert (item["dev_matrix"], item["tensor_map"]) == ([8, 2], [0, -1, -1])


def test_an_unknown_familys_final_norm_follows_its_last_layer(tmp_path):
    cut = naive.Cut((2,), (0, -1))
    stages = (["embed", "l.0.w", "l.3.w", "norm"], ["l.1.w", "l.2.w", "head", "mtp.layers.0.w"])
    source = naive.save_strategy(tmp_path / "s.ckpt", *(dict.fromkeys(x, cut) for x in stages))
    cli("reshard", source, "--interleave", 1, "-o", tmp_path / "t.json")
    last = {name for stage, name in entries(tmp_path / "t.json") if stage == 1}
    assert last == {"l.2.w", "l.3.w", "norm", "head", "mtp.layers.0.w"}


def test_the_graph_save_takes_the_compilers_slices(tmp_path):
    target = "deepseek_tiny_dp4_ep4_opt"
    for number, how in enumerate((["--to", yaml_of(target)], flags_of(yaml_of(target)))):
        out = tmp_path / str(number)
        cli("reshard", SAVES["graph"], *SAVED_BY, *how, "--as", "safetensors", "-o", out)
        assert stratckpt.diff(out, strategy(target)).verdict == "loads"
        assert stratckpt.diff_values(out, SAVES["graph"]).equal


@pytest.mark.parametrize(
    ("source", "target", "devices"),
    [("pynative8", "pynative16", 16), ("pynative16", "pynative8", 8)],
)
def test_the_pynative_saves_turn_into_each_other(source, target, devices, tmp_path):
    fails("reshard", SAVES[source], "--to", yaml_of(target), "--dry-run", saying="--devices")
    cli("reshard", SAVES[source], "--to", yaml_of(target), "--devices", devices, "-o", tmp_path)
    assert stratckpt.diff(tmp_path, SAVES[target]).equal
    assert stratckpt.diff_values(tmp_path, SAVES[target]).equal
    ours, theirs = (
        {
            name: (item["axis_fragmentations"], item["layout"] is None)
            for name, item in document(run, "metadata")["state_dict_metadata"].items()
        }
        for run in (tmp_path, SAVES[target])
    )
    assert ours == theirs
    assert document(tmp_path, "common").items() <= document(SAVES[target], "common").items()


def test_a_pynative_save_keeps_its_form_and_its_groups(tmp_path):
    source = SAVES["pynative16"]
    assert stratckpt.describe(source).setting.degrees == "dp 16, mp 1, pp 1, ep 2"
    result = report("reshard", "reshard", source, "--dp", 8, "-o", tmp_path)
    assert (result["form"], result["devices"], result["step"]) == ("checkpoint2", 8, "1_120")
    layout = document(tmp_path, "metadata")["state_dict_metadata"]["output_layer.weight"]["layout"]
    assert (layout["device_matrix"], layout["alias_name"]) == ([8], ["fsdp"])


def test_counters_are_translated_between_the_trainers(tmp_path):
    graph, pynative = tmp_path / "graph", tmp_path / "pynative"
    job = yaml_of("deepseek_tiny_dp4_ep4_opt")
    cli("reshard", SAVES["pynative8"], "--to", job, "--dtype", "float32", "-o", graph)
    wanted = {"step_num": 120, "epoch_num": 120, "global_step": 120, "global_batch_size": 32}
    assert document(graph, "common").items() >= wanted.items()
    assert not document(graph, "common").get("consumed_samples")
    target = "--to", yaml_of("pynative16"), "--devices", 4
    cli("reshard", SAVES["graph"], *SAVED_BY, *target, "-o", pynative)
    wanted = {"global_step": 120, "consumed_samples": 480}
    assert document(pynative, "common").items() >= wanted.items()


def test_diff_says_whether_a_job_can_load_a_run(tmp_path):
    for name, run in SAVES.items():
        assert "loads as it is" in cli("diff", run, yaml_of(name)).out
    for name in JOBS:
        assert stratckpt.diff(strategy(name), yaml_of(name)).equal
    outcome = cli("diff", strategy("moe_dp8_ep8"), yaml_of("moe_dp4_mp2_ep4_opt"), code=1)
    assert "ep: 8 → 4" in outcome.out and "needs a reshard" in outcome.out
    run = SAVES["graph"]
    assert stratckpt.diff(run, yaml_of("pynative8")).verdict == "reshard"
    assert stratckpt.diff(run, yaml_of("qwen3_dp2_mp4")).verdict == "incompatible"
    legacy = varied("graph", tmp_path / "j.yaml", {"checkpoint": None, "load_ckpt_format": "ckpt"})
    assert stratckpt.diff(run, legacy).verdict == "reshard"


def test_two_yamls_are_compared_and_one_is_shown():
    a, b = yaml_of("moe_dp4_mp2_ep4_opt"), yaml_of("moe_dp2_cp2_mp2_ep4_opt")
    outcome = cli("diff", a, b, code=1)
    assert "cp: 1 → 2" in outcome.out and "loads as it is" in outcome.out
    name = "deepseek_dp4_mp2_pp2_v2_ep2_opt"
    shown, real = (report("show", "show", x) for x in (yaml_of(name), strategy(name)))
    assert shown["setting"] == real["setting"]
    assert shown["parameters"] == [x for x in real["parameters"] if not x["state_of"]]


def test_infer_degrees_knows_experts_and_heads():
    source = strategy("moe_dp4_mp2_ep4_opt")
    listing = report("infer-degrees", "infer", "degrees", source, "--devices", 48)
    assert {one["ep"] for one in listing["settings"]} == {1, 2, 4, 8}
    assert {one["mp"] for one in listing["settings"]} == {1, 2, 4}
    assert all(one["dp"] * one["mp"] % one["ep"] == 0 for one in listing["settings"])
    lines = cli("infer", "degrees", source, "--devices", 48).out.splitlines()
    assert f"and {len(listing['settings']) - 12} more" in lines[13]


def test_infer_degrees_takes_empty_tensors(tmp_path):
    item = {"dev_matrix": [2, 2], "tensor_map": [0, -1], "tensor_shape": [0, 4], "field": 0}
    item |= {"opt_weight_shard_size": 0, "opt_weight_shard_step": 0}
    path = tmp_path / "s.json"
    path.write_text(json.dumps({"current_stage": 2, "parallel_layout_item": {"w": item}}))
    assert {one.bytes_per_rank for one in stratckpt.list_degrees(path, 4)} == {0}
