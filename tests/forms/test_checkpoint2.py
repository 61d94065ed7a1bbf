"""Checkpoint 2.0 as MindFormers' two trainers save it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from stratckpt.core.layout import Layout
from stratckpt.forms.checkpoint2 import encoding
from stratckpt.forms.checkpoint2.layouts import Layouts
from stratckpt.forms.checkpoint2.metadata import ListedLayout
from stratckpt.forms.opening import open_run
from stratckpt.options import Reading
from stratckpt.storage.location import locate
from stratckpt.strategy.loading import load_strategy
from tests import naive
from tests.support import DATA, ROOT, RUNS, cli, fails

GRAPH = DATA / "checkpoint2/deepseek_dp2_mp2_pp2_ep2_opt_dedup"
STAGED = DATA / "checkpoint2/pynative_dp2_mp2_pp2_ep2"
WIDE = DATA / "checkpoint2/pynative_dp16_shard8_ep2_dedup"
TOY = RUNS["checkpoint2"]
ITERATION = "checkpoint/iteration_00000120"
EMBEDDING = "embedding.word_embeddings.weight"
AS_CHECKPOINT2 = "--as", "checkpoint2"


def opened(path):
    return open_run(locate(path), Reading())


def copied(run, folder):
    return Path(shutil.copytree(run, folder / "run", copy_function=shutil.copyfile))


def document(run, name):
    [path] = run.glob(f"checkpoint/iteration_*/{name}.json")
    return json.loads(path.read_text())


def edit(run, name, change):
    found = document(run, name)
    change(found)
    (run / ITERATION / f"{name}.json").write_text(json.dumps(found))


def stored_shards(run):
    """Each listed shard's bytes, read as the loader would."""
    [folder] = run.glob("checkpoint/iteration_*")
    files = {path.name: naive.load(path) for path in folder.glob("*.safetensors")}
    return {
        key: {files[copy["file_name"]][key.split("'")[1]].data for copy in copies}
        for key, copies in document(run, "metadata")["storage_data"].items()
    }


@pytest.mark.parametrize("run", [GRAPH, STAGED, WIDE], ids=lambda run: run.name)
def test_a_real_save_merges_to_the_whole_model(run, tmp_path):
    cli("validate", run / "checkpoint", "--deep", "--strict")
    cli("merge", "--weights", run, "--fused-fixed", "*", "-o", tmp_path / "w.safetensors")
    merged, whole = naive.load(tmp_path / "w.safetensors"), naive.load(run / "full.safetensors")
    assert {name: merged[name] for name in whole} == whole


def test_a_graph_save_has_the_layouts_of_its_strategy_files():
    compiled = load_strategy(locate(GRAPH / "strategy")).parameters
    found = opened(GRAPH).strategy.parameters
    assert {name for name in compiled if name not in found and "accu_grads" not in name} == set()
    for name in found.keys() & compiled.keys():
        shapeless = {n: replace(spec, tensor_shape=None) for n, spec in found[name].items()}
        assert shapeless == compiled[name], name


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (  # ep equals dp, so the experts' axis looks like the dense weights' replicas.
            {"a": ([4, 1, 1], [[2, 1, 0], -1]), "b": ([4, 1, 1], [[0, 2, 1], -1]),
             "c": ([1, 4], [[0, 1], -1])},
            {"a": ((1, 1), 4), "b": ((1, 1), 4), "c": ((4, 1), 1)},
        ),
        (  # Without optimizer shards, only the experts are cut.
            {"a": ([8, 1, 1], [-1, 0]), "b": ([1, 8], [0, -1])},
            {"a": ((1, 1), 1), "b": ((8, 1), 1)},
        ),
        (  # With shards over two replicas, an uncut weight is listed just like one that mp cuts.
            {"decoder.layers.0.mlp.router.weight": ([2, 2], [0, -1]),
             "decoder.layers.0.mlp.experts.weight1": ([2, 2], [[0, 1], -1]),
             "decoder.layers.0.self_attention.linear_kvb.weight": ([2, 1, 2], [0, -1])},
            {"decoder.layers.0.mlp.router.weight": ((1, 1), 2),
             "decoder.layers.0.mlp.experts.weight1": ((2, 1), 2),
             "decoder.layers.0.self_attention.linear_kvb.weight": ((2, 1), 1)},
        ),
    ],
)  # fmt: skip
def test_the_optimizers_cut_is_told_from_the_models(entries, expected):
    strategy = strategy_of(entries)
    found = {name: spec.layout for _, name, spec in strategy.entries()}
    assert {name: (x.mesh_cuts, x.optimizer_shards) for name, x in found.items()} == expected


def test_a_mesh_axis_that_mindspore_split_for_the_optimizer_is_joined_again():
    strategy = strategy_of({"a": ([2, 2, 1, 2], [[0, 2, 1], -1]), "b": ([4, 1, 2], [-1, 0])})
    spec = strategy.parameters["a"][0]
    assert (spec.dev_matrix, spec.tensor_map, spec.shard_size) == ((4, 1, 2), ((0,), (-1,)), 2)


def strategy_of(entries):
    model = opened(TOY).tensors["layers.0.wq"]
    listed, tensors = {}, {}
    for name, (mesh, tensor_map) in entries.items():
        layout = Layout.of(mesh, tensor_map)
        ranks = tuple(range(layout.mesh.devices))
        listed[name] = ListedLayout(layout, tuple("abcd"[: len(mesh)]), ranks)
        tensors[name] = replace(model, placements=(replace(model.placements[0], ranks=ranks),))
    return Layouts(listed, tensors).strategy(locate("metadata.json"))


def test_a_pynative_save_keeps_its_named_axes():
    staged, wide = opened(STAGED), opened(WIDE)
    assert (staged.devices, wide.devices) == (8, 16)
    assert str(staged.step) == str(wide.step) == "1_120"
    assert list(staged.strategy.parameters[EMBEDDING]) == [0, 1]
    [(stage, bias)] = staged.strategy.parameters["decoder.layers.1.mlp.expert_bias"].items()
    assert (stage, bias.dev_matrix, bias.axis_names) == (1, (2, 2), ("fsdp", "tp"))
    assert "decoder.layers.1.mlp.expert_bias" not in wide.strategy.parameters
    experts = wide.strategy.parameters["decoder.layers.1.mlp.experts.weight1"][0]
    assert experts.axis_names == ("dp_replicate", "efsdp", "ep")
    assert (experts.tensor_map, experts.shard_size) == (((0,), (1,), (-1,)), 0)


@pytest.mark.parametrize("options", [(), ("--remove-redundancy",)])
@pytest.mark.parametrize(("source", "target"), [(STAGED, WIDE), (WIDE, STAGED)], ids=["out", "in"])
def test_one_pynative_save_is_written_as_the_other(source, target, options, tmp_path):
    theirs = opened(target)
    job = "--to", target / "job.yaml", "--devices", theirs.devices
    cli("reshard", source, *job, *options, "-o", tmp_path)
    assert stored_shards(tmp_path) == stored_shards(target)
    assert opened(tmp_path).strategy.parameters == theirs.strategy.parameters
    saved = {key: value for key, value in document(target, "common").items() if value is not None}
    assert document(tmp_path, "common") == saved
    ours, real = (document(x, "metadata") for x in (tmp_path, target))
    schema = json.loads((ROOT / "schemas/checkpoint2-metadata.schema.json").read_text())
    jsonschema.validate({key: dict(list(part.items())[:9]) for key, part in ours.items()}, schema)
    for name, entry in real["state_dict_metadata"].items():
        if not entry["layout"] or entry["layout"]["alias_name"] != ["tp"]:
            assert ours["state_dict_metadata"][name] == entry
    for key, copies in real["storage_data"].items():
        assert ours["storage_data"][key][0]["rank_group"] == copies[0]["rank_group"], key


def test_a_shared_embedding_may_have_each_shard_in_another_stage(tmp_path):
    run = copied(STAGED, tmp_path)

    def keep_one_copy(metadata):
        for shard in range(4):
            copies = metadata["storage_data"][str((EMBEDDING, (shard,)))]
            del copies[shard % 2]

    edit(run, "metadata", keep_one_copy)
    cli("diff", "--values", run, WIDE)
    assert list(opened(run).strategy.parameters[EMBEDDING]) == [0, 1]


@pytest.mark.parametrize("step", ["120", "1_120", "00000120"])
def test_a_step_is_taken_as_show_spells_it(step):
    cli("show", WIDE, "--step", step)
    fails("show", WIDE, "--step", 1000, saying="no iteration 1000")


def test_a_source_without_counters_starts_a_fresh_job(tmp_path):
    naive.save(tmp_path / "w.safetensors", {"w": naive.Stored.of(np.arange(4, dtype="f4"))})
    cli("reshard", tmp_path / "w.safetensors", *AS_CHECKPOINT2, "-o", tmp_path / "out")
    assert set(document(tmp_path / "out", "common").values()) == {None}
    cli("diff", "--values", tmp_path / "w.safetensors", tmp_path / "out")


def test_a_listed_global_step_and_the_one_in_common_json_both_survive(tmp_path):
    run, back = copied(WIDE, tmp_path), tmp_path / "back"
    (run / "job.yaml").unlink()  # Its optimizer is not the fused one, which counts like this.
    edit(run, "common", lambda common: common.update(global_step=121, ckpt_status=1))
    arguments = "reshard", run, *AS_CHECKPOINT2, "--fused-fixed", "*", "-o", back
    fails(*arguments, saying=["its folder is iteration_00000120", "--counter global_step=120"])
    cli(*arguments, "--counter", "global_step=120")
    assert document(back, "common") == document(run, "common")
    assert stored_shards(back)["('global_step', (0,))"] == {np.int64(120).tobytes()}


def test_an_outputs_record_keeps_the_figures_that_its_form_cannot(tmp_path):
    run, middle, back = copied(TOY, tmp_path), tmp_path / "middle", tmp_path / "back"
    edit(run, "common", lambda common: common.update(ckpt_status=1))
    assert not cli("reshard", run, "--as", "unified", "-o", middle).err
    cli("reshard", middle, *AS_CHECKPOINT2, "-o", back)
    assert document(back, "common")["ckpt_status"] == 1


def test_one_element_tensors_are_listed_and_a_missing_loss_scale_is_one(tmp_path):
    tensors = naive.load(RUNS["single"] / "full.ckpt")
    tensors.pop("loss_scale", None)
    tensors["alpha_pre"] = naive.Stored.of(np.ones(1, "f4"))
    naive.save(tmp_path / "w.safetensors", tensors)
    arguments = "reshard", tmp_path / "w.safetensors", *AS_CHECKPOINT2, "--global-batch-size", 8
    cli(*arguments, "-o", tmp_path / "a")
    assert document(tmp_path / "a", "common")["loss_scale"] == 1
    assert "alpha_pre" in document(tmp_path / "a", "metadata")["state_dict_metadata"]
    assert not cli(*arguments, "--counter", "loss_scale=64", "-o", tmp_path / "b").err
    assert document(tmp_path / "b", "common")["loss_scale"] == 64


def test_small_files_are_carried_over_or_refused(tmp_path):
    run, manifest = copied(TOY, tmp_path), "mindformers_adapter_config.json"
    for name in (manifest, "notes.txt", "data_rank_3.json"):
        (run / ITERATION / name).write_text(name)
    cli("reshard", run, *AS_CHECKPOINT2, "-o", tmp_path / "a")
    assert (tmp_path / "a" / ITERATION / "data_rank_3.json").exists()
    arguments = "reshard", run, "--as", "unified", "-o", tmp_path / "b"
    fails(*arguments, saying=["cannot hold data_rank_3.json", "--accept LOS003"])
    cli(*arguments, "--accept", "LOS003")
    assert (tmp_path / "b/notes.txt").exists()
    for name in (f"checkpoint/{manifest}", f"{ITERATION}/{manifest}", f"{ITERATION}/notes.txt"):
        assert (tmp_path / "a" / name).read_text() == Path(name).name
    assert manifest in cli("merge", "--weights", run, "-o", tmp_path / "w.ckpt").said


def test_accumulators_may_be_listed_and_not_stored(tmp_path):
    def list_one(metadata):
        for section in metadata.values():
            for key in [key for key in section if key.lstrip("('").startswith("layers.0.wq")]:
                section[key.replace("layers", "accu_grads.layers")] = section[key]

    edit(run := copied(TOY, tmp_path), "metadata", list_one)
    cli("validate", run / "checkpoint", "--strict")
    cli("diff", "--values", run, TOY)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_file_of_another_iteration_is_noticed(rank, tmp_path):
    run = copied(TOY, tmp_path)
    earlier = naive.Stored.of(np.array([100], "i4"))
    path = run / ITERATION / f"tiny-opt-000000{rank}-0000004.safetensors"
    naive.edit(path, lambda held: held.update(global_step=earlier))
    fails("merge", "--weights", run, "-o", tmp_path / "w.ckpt", saying="not of one step")
    assert "RUN007" in cli("validate", run, code=1).out


def test_a_common_json_of_another_iteration_is_noticed(tmp_path):
    run = copied(TOY, tmp_path)
    edit(run, "common", lambda common: common.update(global_step=100, step_num=100))
    said = cli("validate", run, "--strict", code=1).said
    assert "the weight files have 120" in said
    assert "its folder is iteration_00000120" in said
    arguments = "reshard", run, *AS_CHECKPOINT2, "-o", tmp_path / "out"
    fails(*arguments, saying="--counter global_step=100")
    cli(*arguments, "--counter", "global_step=100")


def test_slices_without_their_metadata_are_not_taken_for_whole_tensors(tmp_path):
    run = copied(TOY, tmp_path)
    for path in (run / ITERATION).iterdir():
        if path.name != "common.json" and "-0000000-" not in path.name:
            path.unlink()
    fails("merge", "--weights", run, "-o", tmp_path / "w.ckpt", saying="metadata.json is missing")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_may_be_saved_by_an_editor(encoding, tmp_path):
    run = copied(TOY, tmp_path)
    text = json.dumps(document(run, "metadata"), indent=2)
    (run / ITERATION / "metadata.json").write_text(text, encoding=encoding, newline="\r\n")
    cli("diff", "--values", run, TOY)


def test_metadata_that_could_not_be_read_back_is_not_written(tmp_path, monkeypatch):
    cli("reshard", TOY, *AS_CHECKPOINT2, "-o", tmp_path / "fits")
    size = (tmp_path / "fits" / ITERATION / "metadata.json").stat().st_size
    monkeypatch.setattr(encoding, "MAX_METADATA_BYTES", size - 1)
    fails("reshard", TOY, *AS_CHECKPOINT2, "-o", tmp_path / "out", saying="--remove-redundancy")
    assert not (tmp_path / "out").exists()


def test_a_lost_common_json_is_noticed(tmp_path):
    run = copied(GRAPH, tmp_path)
    (run / ITERATION / "common.json").unlink()
    for form in ("checkpoint2", "safetensors"):
        arguments = "reshard", run, "--as", form, "-o", tmp_path / form
        fails(*arguments, saying=["--counter step_num=N", "--no-optimizer"])
        cli(*arguments, "--no-optimizer")


def test_later_iterations_in_an_output_are_refused(tmp_path):
    later = tmp_path / "out/checkpoint/iteration_00000999"
    shutil.copytree(TOY / ITERATION, later)
    arguments = "reshard", TOY, *AS_CHECKPOINT2, "-o", tmp_path / "out", "--force"
    fails(*arguments, saying=["other saves", "iteration_00000999"])
    later.rename(later.with_name("iteration_00000099"))
    cli(*arguments)


def test_the_optimizers_files_are_not_needed_for_the_weights(tmp_path):
    run = copied(WIDE, tmp_path)
    for path in (run / ITERATION).glob("*-opt-*"):
        path.unlink()
    fails("diff", "--values", run, WIDE, saying="missing ranks")
    cli("diff", "--values", run, WIDE, "--no-optimizer")


def test_saves_at_different_data_positions_differ(tmp_path):
    run = copied(STAGED, tmp_path)
    edit(run, "common", lambda common: common.update(consumed_samples=12345))
    [found] = cli("diff", "--values", STAGED, run, "--format", "json", code=1).json["differences"]
    assert found["name"] == "consumed_samples" and found["detail"].endswith("→ 12345")
