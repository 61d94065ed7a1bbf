"""Layouts at the edges of the trainers' rules, and what is refused because nothing settles it."""

import json

import pytest

import stratckpt
from stratckpt.jobs.job import read_job
from stratckpt.launching.choosing import choose
from stratckpt.launching.described import Described
from tests import naive
from tests.jobs.support import entries, printed_keys, strategy, varied, yaml_of
from tests.support import DATA, RUNS, SHARED, cli, fails, needs_shared

EDGES = {path.name: path for path in sorted((DATA / "edge_jobs").iterdir())}
FROZEN_UNLISTED = "lora_qwen3_dp2_mp4_only_trainable"


def weights_of(layouts):
    state = "adam_m.", "adam_v.", "muon_m.", "accu_grads."
    return {key: item for key, item in layouts.items() if not key[1].startswith(state)}


@pytest.mark.parametrize("name", EDGES)
def test_a_job_alone_gives_the_compilers_slices(name, tmp_path):
    job, compiled = EDGES[name] / "job.yaml", entries(EDGES[name] / "strategy_json")
    stratckpt.derive(job, tmp_path / "alone.json", job)
    derived = entries(tmp_path / "alone.json")
    if name == FROZEN_UNLISTED:
        derived = {key: item for key, item in derived.items() if "lora" in key[1]}
    assert derived == weights_of(compiled)


@pytest.mark.parametrize("name", EDGES)
def test_optimizer_state_comes_back_to_the_compilers_slices(name, tmp_path):
    compiled, flat = EDGES[name] / "strategy_json", tmp_path / "flat.json"
    one_device = stratckpt.Degrees(dp=1, mp=1, pp=1, ep=1, opt_shard="off")
    stratckpt.derive(compiled, flat, one_device)
    stratckpt.derive(flat, tmp_path / "back.json", EDGES[name] / "job.yaml")
    assert entries(tmp_path / "back.json") == entries(compiled)


def derived_cuts(job, devices):
    """For each tensor of a pynative job, its slices on each dim and the holders of each slice."""
    derived = Described.of_job(read_job(job), devices).outline.strategy
    cuts = {}
    for stage, name, spec in derived.entries():
        first, layout = derived.ranks(stage.number)[0], spec.layout
        _, holders = cuts.setdefault(name, (list(layout.cuts), [[] for _ in layout.holders]))
        for all_ranks, ranks in zip(holders, layout.holders, strict=True):
            all_ranks += [first + rank for rank in ranks]
    return cuts


@pytest.mark.parametrize(("name", "devices"), [("deepseek_v4", 8), ("deepseek_v4_fp4", 4)])
def test_deepseek_v4_is_cut_as_mindformers_saves_it(name, devices):
    folder = DATA / "pynative_cuts" / name
    saved = json.loads((folder / "cuts.json").read_text())
    derived = derived_cuts(folder / "job.yaml", devices)
    assert derived == {n: (saved[n]["slices"], saved[n]["ranks"]) for n in derived}
    assert all(max(saved[n]["slices"]) == 1 for n in saved.keys() - derived.keys())


@needs_shared
def test_pynative_adapters_are_cut_as_mindformers_saves_them():
    folder = SHARED / "lora" / "pynative_deepseek_dp2_mp2_ep2"
    [path] = folder.glob("checkpoint/*/metadata.json")
    saved = json.loads(path.read_text())["state_dict_metadata"]
    derived = {n: x for n, (x, _) in derived_cuts(folder / "job.yaml", 4).items() if "lora" in n}
    assert derived == {name: saved[name]["axis_fragmentations"] for name in derived}
    assert len(derived) == sum("lora" in n and not n.startswith(("adam", "main")) for n in saved)


def test_adapters_cut_a_base_that_had_none(tmp_path):
    name = "deepseek_dp2_mp2_ep4_opt"
    stratckpt.derive(strategy(name), tmp_path / "t.json", EDGES[f"lora_{name}"] / "job.yaml")
    compiled = entries(EDGES[f"lora_{name}"] / "strategy_json")
    assert weights_of(entries(tmp_path / "t.json")) == weights_of(compiled)


def llama_run(folder, *, is_vocabulary_cut=False):
    """Two layers of legacy Llama on dp 2 and mp 2, without a YAML."""
    whole, rows, columns = (naive.Cut((2, 2), x) for x in ((-1, -1), (0, -1), (-1, 0)))
    table = rows if is_vocabulary_cut else whole
    cuts = {"model.tok_embeddings.embedding_weight": table, "lm_head.weight": table}
    for layer in range(2):
        cuts[f"model.layers.{layer}.attention.wq.weight"] = rows
        cuts[f"model.layers.{layer}.attention.wo.weight"] = columns
    return naive.save_run(folder, {name: naive.counting(8, 8) for name in cuts}, cuts)


@pytest.mark.parametrize(
    ("is_cut", "flags", "rows"),
    [(False, "--dp 4", 8), (True, "--dp 4", 4), (False, "--dp 1 --pp 2", 4), (True, "--pp 2", 4)],
)
def test_the_printed_keys_say_how_llamas_vocabulary_is_cut(is_cut, flags, rows, tmp_path):
    run, out = llama_run(tmp_path / "run", is_vocabulary_cut=is_cut), tmp_path / "out"
    outcome = cli("reshard", run, *flags.split(), "-o", out)
    ranks = naive.load_run(out)
    assert ranks[0]["model.tok_embeddings.embedding_weight"].shape == (rows, 8)
    assert ranks[-1]["lm_head.weight"].shape == (rows, 8)
    assert printed_keys(outcome)["parallel_config"]["vocab_emb_dp"] == (rows == 8)


def test_the_printed_keys_state_a_threshold_that_decided(tmp_path):
    outcome = cli("reshard", RUNS["dp2_mp4"], "--opt-shard", "full", "-o", tmp_path)
    sharding = printed_keys(outcome)["parallel"]["parallel_optimizer_config"]
    assert sharding["parallel_optimizer_threshold"] == 64


def test_the_threshold_stays_within_what_the_source_shows(tmp_path):
    """At dp 2 and ep 4 experts have no replicas, so only the other weights show the threshold."""
    source, target = "deepseek_dp2_mp2_ep4_opt", {"parallel_config.expert_parallel": 2}
    for kib in (0, 600):
        raised = {"parallel.parallel_optimizer_config.parallel_optimizer_threshold": kib}
        old, new, found = (tmp_path / f"{name}{kib}.json" for name in ("old", "new", "found"))
        stratckpt.derive(strategy(source), old, varied(source, tmp_path / "a.yaml", raised))
        stratckpt.derive(old, new, varied(source, tmp_path / "b.yaml", raised | target))
        stratckpt.derive(old, found, stratckpt.Degrees(ep=2))
        assert entries(found) == entries(new)


def unknown_run(folder, *ends, rows=8):
    cuts = dict.fromkeys(["l.0.w", "l.1.w", *ends], naive.Cut((2, 2), (0, -1)))
    return naive.save_run(folder, {name: naive.counting(rows, 8) for name in cuts}, cuts)


@pytest.mark.parametrize("ends", [["embed.w"], ["embed.w", "head.w", "adapter.w"]])
def test_weights_are_not_staged_on_a_guess(ends, tmp_path):
    """A table without a head may be tied, and nothing places the adapter."""
    command = "reshard", unknown_run(tmp_path / "run", *ends), "--pp", 2, "-o", tmp_path / "out"
    fails(*command, saying=[ends[-1], "--like", "--accept FIT008"])
    assert not (tmp_path / "out").exists()
    cli(*command, "--accept", "FIT008")


def test_names_that_settle_a_stage_need_no_flag(tmp_path):
    run = unknown_run(tmp_path / "run", "embed.w", "final_norm.w", "head.w")
    cli("reshard", run, "--pp", 2, "-o", tmp_path / "out")
    assert set(naive.load_run(tmp_path / "out")[-1]) == {"l.1.w", "final_norm.w", "head.w"}


def test_an_unknown_models_embedding_is_not_sharded_on_a_guess(tmp_path):
    run = unknown_run(tmp_path / "run", "embed.w", rows=2048)
    command = "reshard", run, "--opt-shard", "full", "-o", tmp_path / "out"
    fails(*command, saying=["embed.w", "--opt-exclude", "--accept FIT008"])
    cli(*command, "--opt-exclude", "embed.w")
    held = naive.load_run(tmp_path / "out")[0]
    assert (held["embed.w"].shape, held["l.0.w"].shape) == ((1024, 8), (512, 8))


def test_a_batch_that_dp_1_hides_is_not_guessed(tmp_path):
    run = tmp_path / "run"
    naive.save_run(run, {"w": naive.counting(2, 4, 4)}, {"w": naive.Cut((2,), (-1, -1, 0))})
    (run / "strategy" / "merged_strategy.ckpt").unlink()
    item = {"dev_matrix": [2], "tensor_map": [-1, -1, 0], "tensor_shape": [2, 4, 4], "field": 0}
    operator = {"parallel_strategy": [[1, 1, 1], [1, 1, 2]], "stage": 0}
    document = {"current_stage": 2, "parallel_layout_item": {"w": item}}
    document["parallel_strategy_item"] = {"BatchMatMul_w": operator}
    (run / "strategy" / "s.json").write_text(json.dumps(document))
    fails("reshard", run, "--dp", 2, "-o", tmp_path / "out", saying=["no batch is cut", "--like"])
    cli("reshard", run, "--dp", 2, "--mp", 1, "-o", tmp_path / "out")


def test_degrees_that_a_launcher_may_switch_on_need_a_device_count(tmp_path):
    job = varied("qwen3_dp2_mp4", tmp_path / "job.yaml", {"use_parallel": False})
    command = "reshard", strategy("qwen3_dp4_mp2_opt"), "--to", job, "-o", tmp_path / "t.json"
    fails(*command, saying="--devices 1 or --devices 8")
    cli(*command, "--devices", 8)
    assert entries(tmp_path / "t.json") == entries(strategy("qwen3_dp2_mp4"))


def test_muons_shards_follow_a_smaller_dp(tmp_path):
    edge = EDGES["deepseek_muon_dp4_mp2_ep2_opt2"]
    source = edge / "strategy_json", "--config", edge / "job.yaml"
    outcome = cli("reshard", *source, "--dp", 1, "-o", tmp_path / "t.json")
    assert "target: dp 1, mp 2, pp 1, ep 2\n" in outcome.out


def test_a_job_of_the_same_degrees_needs_no_flag(tmp_path):
    name = "qwen3_dp4_pp2_opt_tied"
    source = strategy(name), "--config", yaml_of(name)
    cli("reshard", *source, "--devices", 8, "-o", tmp_path / "t.json")
    assert entries(tmp_path / "t.json") == entries(strategy(name))


def test_deepseek_v4_is_not_cut_by_both_mp_and_fsdp(tmp_path):
    job = DATA / "pynative_cuts" / "deepseek_v4" / "job.yaml"
    with pytest.raises(stratckpt.StratckptError, match="both mp and FSDP"):
        stratckpt.derive(job, tmp_path / "t.json", stratckpt.Degrees(dp=2, mp=2))
    chosen = [choose(devices, read_job(job)) for devices in (2, 4, 8, 16, 32, 64)]
    assert all(1 in (new.mp, new.fsdp) for new in chosen)


@pytest.mark.parametrize("form", ["safetensors", "checkpoint2"])
def test_a_last_stage_without_parameters_is_written_and_read(form, tmp_path):
    edge = EDGES["qwen3_dp2_mp2_pp2_opt8_tied_empty_last"]
    weights = weights_of(entries(edge / "strategy_json"))
    tensors = {name: naive.counting(*item["tensor_shape"]) for (_, name), item in weights.items()}
    whole, out = naive.save(tmp_path / "whole.safetensors", tensors), tmp_path / "out"
    cli("reshard", whole, "--to", edge / "job.yaml", "--fused-fixed", "*", "--as", form, "-o", out)
    assert stratckpt.describe(out).devices == 8
    cli("validate", out)
    cli("reshard", out, "--devices", 2, "-o", tmp_path / "back")
    cli("diff", "--values", tmp_path / "back", whole, "--fused-fixed", "*")
