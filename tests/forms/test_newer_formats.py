"""Checkpoint 2.0, unified safetensors, and folders of parts."""

import json
import shutil

import numpy as np
import pytest

from stratckpt.forms import unified
from tests import naive
from tests.support import RUNS, cli, copy_of, fails, report

SAMPLE = RUNS["checkpoint2"]
ITERATION = "checkpoint/iteration_00000120"
AS_CHECKPOINT2 = "--as", "checkpoint2", "--global-batch-size", 48


def weights(tensors):
    return {name: tensor for name, tensor in tensors.items() if "." in name}


def metadata(run):
    [path] = run.glob("checkpoint/iteration_*/metadata.json")
    return json.loads(path.read_text())


@pytest.mark.parametrize("path", [SAMPLE, SAMPLE / "checkpoint", SAMPLE / ITERATION])
def test_mindformers_checkpoint2_merges_to_the_whole_model(path, tmp_path):
    cli("merge", "--weights", path, "-o", tmp_path / "w.safetensors")
    merged = naive.load(tmp_path / "w.safetensors")
    assert weights(merged) == weights(naive.load(SAMPLE / "full.safetensors"))
    common = json.loads((SAMPLE / ITERATION / "common.json").read_text())
    assert merged["global_batch_size"].array == common["global_batch_size"]


def test_its_layouts_are_those_of_the_runs_strategy():
    cli("diff", SAMPLE / "checkpoint", SAMPLE / "strategy")


def test_what_is_written_equals_what_mindformers_wrote(tmp_path):
    cli("reshard", SAMPLE, "--to", RUNS["checkpoint2"] / "strategy", "-o", tmp_path / "old")
    cli("reshard", tmp_path / "old", "--as", "checkpoint2", "-o", tmp_path / "new")
    for theirs in (SAMPLE / ITERATION).glob("*.safetensors"):
        ours = tmp_path / "new" / ITERATION / theirs.name
        assert weights(naive.load(ours)) == weights(naive.load(theirs))
    ours, theirs = metadata(tmp_path / "new"), metadata(SAMPLE)
    assert ours["storage_data"] == theirs["storage_data"]
    for entry in (*ours["state_dict_metadata"].values(), *theirs["state_dict_metadata"].values()):
        assert len(set(entry["layout"].pop("alias_name"))) == len(entry["layout"]["device_matrix"])
    assert ours == theirs


@pytest.mark.parametrize("name", ["dp2_mp2_pp2_opt", "dp2_mp4_nested", "dp4_mp2_opt2_dedup"])
@pytest.mark.parametrize("options", [(), ("--remove-redundancy",)])
def test_an_old_run_converts_and_comes_back(name, options, tmp_path):
    new, back = tmp_path / "new", tmp_path / "back"
    report("reshard", "reshard", RUNS[name], *AS_CHECKPOINT2, *options, "-o", new)
    cli("validate", new, "--deep", "--strict", "--devices", 8)
    cli("diff", new, RUNS[name])
    cli("diff", "--values", new, RUNS[name])
    assert max(map(len, metadata(new)["storage_data"].values())) == 1 or not options
    cli("reshard", new, "--as", "safetensors", "-o", back)
    for held, saved in zip(naive.load_run(back), naive.load_run(RUNS[name]), strict=True):
        assert {name: held[name] for name in saved} == saved


def test_checkpoint2_reshards_by_degrees(tmp_path):
    cli("reshard", SAMPLE, "--dp", 1, "--mp", 4, "--pp", 2, "--as", "checkpoint2", "-o", tmp_path)
    layout = metadata(tmp_path)["state_dict_metadata"]["layers.1.wo"]["layout"]
    assert (layout["tensor_map"], layout["rank_list"]) == ([-1, 0], [4, 5, 6, 7])
    cli("diff", "--values", SAMPLE, tmp_path)


def test_a_counter_that_a_resume_needs_is_asked_for(tmp_path):
    arguments = "reshard", RUNS["dp2_mp4"], "--as", "checkpoint2", "-o", tmp_path / "out"
    fails(*arguments, saying=["global_batch_size", "--global-batch-size N"])
    fails(*arguments, "--counter", "step_num=7", saying="saved with step_num 120")
    assert not (tmp_path / "out").exists()


def test_a_listed_tensor_that_its_file_lacks_is_not_dropped(tmp_path):
    run = copy_of("checkpoint2", tmp_path)
    [path] = (run / ITERATION).glob("*model-0000001-*")
    naive.edit(path, lambda held: held.pop("layers.0.w1"))
    fails("merge", "--weights", run, "-o", tmp_path / "w.ckpt", saying=["layers.0.w1", path.name])


def test_the_tracker_picks_the_iteration(tmp_path):
    run = copy_of("checkpoint2", tmp_path)
    shutil.copytree(run / ITERATION, run / "checkpoint/iteration_00000200")
    next((run / "checkpoint/iteration_00000200").glob("*opt*")).write_bytes(b"")
    cli("diff", "--values", run, SAMPLE)
    fails("show", run, "--step", 200, saying="empty")


def test_a_unified_folder_has_parts_an_index_and_hyper_parameters(tmp_path, monkeypatch):
    monkeypatch.setattr(unified, "PART_BYTES", 80_000)
    folder = tmp_path / "unified"
    arguments = "reshard", RUNS["dp2_mp2_pp2_opt"], "--as", "unified", "-o", folder
    fails(*arguments, saying=["needs global_batch_size", "--global-batch-size N"])
    cli(*arguments, "--global-batch-size", 8)
    whole = naive.load(RUNS["single"] / "full.ckpt")
    index = json.loads((folder / "param_name_map.json").read_text())
    assert set(index["weight_map"].values()) == {f"part{n}.safetensors" for n in range(3)}
    mapped = {name: naive.load(folder / file)[name] for name, file in index["weight_map"].items()}
    assert mapped == weights(whole)
    batch = {"global_batch_size": naive.Stored.of(np.array(8))}
    assert mapped | naive.load(folder / "hyper_param.safetensors") == whole | batch
    assert index["metadata"]["total_size"] == sum(len(tensor.data) for tensor in mapped.values())
    cli("validate", folder, "--deep", "--strict")
    cli("reshard", folder, "--to", RUNS["dp2_mp4"], "-o", tmp_path / "run")
    cli("diff", "--values", tmp_path / "run", folder)


@pytest.fixture
def parts(tmp_path):
    whole, folder = naive.load(RUNS["single"] / "full.ckpt"), tmp_path / "hub"
    weight_map = {n: f"model-0000{1 + len(n) % 2}-of-00002.safetensors" for n in whole}
    for file in set(weight_map.values()):
        naive.save(folder / file, {n: t for n, t in whole.items() if weight_map[n] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text("{}")
    return folder


def test_a_hugging_face_folder_is_a_source(parts, tmp_path):
    cli("reshard", parts, "--to", RUNS["dp2_mp4"], "-o", tmp_path / "run")
    assert naive.load_run(tmp_path / "run") == naive.load_run(RUNS["dp2_mp4"])
    (parts / "model-00002-of-00002.safetensors").unlink()
    fails(
        "merge",
        "--weights",
        parts,
        "-o",
        tmp_path / "w.ckpt",
        saying="00002.safetensors, which is missing",
    )


@pytest.mark.parametrize("prefix", ["../hub/", "/"])
def test_a_file_name_cannot_point_outside_its_folder(prefix, parts, tmp_path):
    run = copy_of("checkpoint2", tmp_path)
    for folder, index, name in (
        (parts, parts / "model.safetensors.index.json", "model-00001"),
        (run, run / ITERATION / "metadata.json", "tiny-model-0000001"),
    ):
        index.write_text(index.read_text().replace(name, prefix + name))
        fails("merge", "--weights", folder, "-o", tmp_path / "w.ckpt", saying="points outside")
        assert "points outside" in cli("validate", folder, code=1).out
