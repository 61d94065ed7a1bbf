"""Folders as people really keep them: whole ones open, and a part never passes as the whole."""

import json
import os
import pickle
import shutil
import zipfile
from dataclasses import astuple

import numpy as np
import pytest

import stratckpt
from stratckpt import compat
from stratckpt.options import Reading
from stratckpt.storage.location import locate
from stratckpt.workflows.steps import list_saves
from tests import naive
from tests.naive import Cut, counting
from tests.support import DATA, RUNS, cli, copy_of, fails, layout, strategy

ROWS = Cut((2,), (0, -1))
WEIGHT = counting(8, 4)
ITERATION = "checkpoint/iteration_00000120"


def merged(source, folder, *options):
    cli("merge", "--weights", source, "-o", folder / "merged.safetensors", "--force", *options)
    return naive.load(folder / "merged.safetensors")


def refused(source, folder, *options, saying):
    fails("merge", "--weights", source, "-o", folder / "refused.ckpt", *options, saying=saying)


def codes(path, **options):
    return [finding.code for finding in stratckpt.validate(path, **options).findings]


def test_one_ranks_share_is_not_the_model(tmp_path):
    run = copy_of("dp2_mp4_opt", tmp_path)
    refused(run / "checkpoint/rank_0", tmp_path, saying="one rank's files of a run of 8")
    alone = shutil.copy(naive.rank_file(run, 3), tmp_path)
    refused(alone, tmp_path, saying="a run of at least 4")
    assert merged(alone, tmp_path, "--whole")
    for rank in range(1, 8):
        shutil.rmtree(run / f"checkpoint/rank_{rank}")
    refused(run / "checkpoint/rank_0", tmp_path, saying="a run of 8")
    slices = RUNS["checkpoint2"] / ITERATION / "tiny-model-0000000-0000004.safetensors"
    refused(slices, tmp_path, saying="Checkpoint 2.0 save of 4")


@pytest.mark.parametrize(
    ("names", "lacked"),
    [
        (["model-00001-of-00003", "model-00003-of-00003"], "part 2 of 3"),
        (["model-00001-of-00003"], "parts 2-3 of 3"),
        (["part0", "part2", "hyper_param"], "part 1"),
    ],
)
def test_names_show_missing_parts(names, lacked, tmp_path):
    for name in names:
        naive.save(tmp_path / "parts" / f"{name}.safetensors", {name: WEIGHT})
    refused(tmp_path / "parts", tmp_path, saying=f"lacks {lacked}")
    assert codes(tmp_path / "parts") == ["RUN015"]
    assert merged(tmp_path / "parts", tmp_path, "--allow-missing").keys() == set(names)


@pytest.fixture
def hub(tmp_path):
    weight_map = {f"w{n}": f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    for name, file in weight_map.items():
        naive.save(tmp_path / "hub" / file, {name: WEIGHT})
    index = {"metadata": {"total_size": 256}, "weight_map": weight_map}
    (tmp_path / "hub/model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "hub/tokenizer.json").write_text("词")
    return tmp_path / "hub"


def test_one_part_or_a_stale_whole_is_not_the_model(hub, tmp_path):
    refused(hub / "model-00001-of-00002.safetensors", tmp_path, saying="lacks part 2 of 2")
    naive.save(hub / "model.safetensors", {"w1": WEIGHT + 1})
    refused(hub, tmp_path, saying=["both model.safetensors and an index", "stale"])


def test_an_empty_checkpoint_is_refused_and_an_empty_file_in_a_run_is_not(tmp_path):
    empty = naive.save(tmp_path / "empty/adapter.safetensors", {})
    refused(empty.parent, tmp_path, saying="no tensors")
    fails("convert", empty, "-o", tmp_path / "a.ckpt", saying="no tensors")
    whole = naive.save(tmp_path / "w.safetensors", {"w": WEIGHT})
    cli("reshard", whole, "--as", "unified", "-o", tmp_path / "unified")
    assert codes(tmp_path / "unified/hyper_param.safetensors") == []
    said = cli("convert", tmp_path / "unified", "--as", "ckpt", "-o", tmp_path / "ckpt").said
    assert "a .ckpt cannot be empty" in said
    cli("diff", "--values", whole, tmp_path / "ckpt")


@pytest.mark.parametrize(
    ("names", "is_misplaced"),
    [
        (["checkpoint_1", "checkpoint_0"], True),
        (["net1-1_5", "net0-1_5"], True),
        (["checkpoint_0", "checkpoint_1"], False),
        (["llama20", "llama21"], False),
        (["node_1", "node_2"], False),
        (["net_1-1_5", "net_1-1_5"], False),
    ],
)
def test_a_number_in_a_name_must_be_the_folders_rank(names, is_misplaced, tmp_path):
    run = naive.save_run(tmp_path / "run", {"w": WEIGHT}, {"w": ROWS})
    for rank, name in enumerate(names):
        path = naive.rank_file(run, rank)
        path.rename(path.with_stem(name))
    assert codes(run) == ["RUN007"] * is_misplaced
    if is_misplaced:
        refused(run, tmp_path, saying="rank 1's file, in the folder of rank 0")


def test_one_devices_steps_lie_side_by_side(tmp_path):
    folder = tmp_path / "saves"
    for epoch in (1, 2, 10):
        tensors = {"w": WEIGHT + epoch, "global_step": np.array([epoch * 50], "i4")}
        naive.save(folder / f"lenet-{epoch}_50.ckpt", tensors)
    for options, epoch in ((), 10), (("--step", "2_50"), 2), (("--step", 100), 2):
        assert merged(folder, tmp_path, *options)["w"] == naive.Stored.of(WEIGHT + epoch)
    refused(folder, tmp_path, "--step", 7, saying=["no step 7", "10_50, 2_50, 1_50"])
    naive.save(folder / "resnet-3_50.ckpt", {"other": WEIGHT})
    refused(folder, tmp_path, saying="several runs")


@pytest.mark.parametrize("suffix", [".ckpt", ".safetensors"])
def test_numbered_shards_in_one_folder_go_by_their_strategy(suffix, tmp_path):
    whole, stage, folder = counting(24, 4), {"w": Cut((12,), (0, -1))}, tmp_path / "flat"
    for rank, shard in enumerate(np.split(whole, 12)):
        naive.save(folder / f"filtered_{rank}{suffix}", {"w": shard})
    refused(folder, tmp_path, saying="give --strategy")
    cuts = naive.save_strategy(tmp_path / "s.ckpt", stage)
    assert merged(folder, tmp_path, "--strategy", cuts) == {"w": naive.Stored.of(whole)}
    shutil.copy(cuts, folder / "pangu_strategy.ckpt")
    assert merged(folder, tmp_path) == {"w": naive.Stored.of(whole)}
    (folder / f"filtered_11{suffix}").unlink()
    refused(folder, tmp_path, saying="missing rank 11")
    assert codes(folder) == ["RUN001"]


@pytest.fixture
def resumed(tmp_path):
    """Two launches. The second names its step 6 as if it were step 3."""
    run = naive.save_run(tmp_path / "run", {"w": WEIGHT}, {"w": ROWS})
    for rank, shard in enumerate(np.split(WEIGHT, 2)):
        naive.rank_file(run, rank).unlink()
        for ending, step in {"-1_3": 3, "-1_4": 4, "_1-1_3": 6}.items():
            tensors = {"w": shard + step, "global_step": np.array([step], "i4")}
            naive.save(run / f"checkpoint/rank_{rank}/n_rank_{rank}{ending}.safetensors", tensors)
    return run


def test_step_takes_a_stored_global_step_where_no_name_has_it(resumed, tmp_path):
    assert merged(resumed, tmp_path, "--step", 6)["w"] == naive.Stored.of(WEIGHT + 6)
    assert merged(resumed, tmp_path, "--step", 4)["w"] == naive.Stored.of(WEIGHT + 4)


def test_saves_are_listed_with_what_is_wrong_with_each(resumed):
    def listed(run):
        return [astuple(save)[:5] for save in list_saves(locate(run), Reading())]

    assert listed(resumed) == [
        ("1_3", 1, 6, True, ""),
        ("1_4", 0, 4, True, ""),
        ("1_3", 0, 3, True, ""),
    ]
    (resumed / "checkpoint/rank_1/n_rank_1-1_4.safetensors").unlink()
    (resumed / "checkpoint/rank_1/n_rank_1-1_3.safetensors").write_bytes(b"")
    found = {save[:2]: save[3:] for save in listed(resumed)}
    assert [is_whole for is_whole, _ in found.values()] == [True, False, False]
    assert "missing rank 1" in found["1_4", 0][1]
    assert "empty" in found["1_3", 0][1]
    assert listed(DATA / "checkpoint2/pynative_dp2_mp2_pp2_ep2") == [("1_120", 0, 120, True, "")]


@pytest.mark.parametrize(
    ("suffix", "step"), [("-1_3", 3), ("1_3", 3), ("_1-1_3", 6), ("1-1_3", 6), ("4", 4), ("_3", 3)]
)
def test_file_suffix_picks_the_step_and_the_launch(suffix, step, resumed, tmp_path):
    def choose(name):
        assert name == "w"
        return "renamed"

    arguments = resumed / "checkpoint", resumed / "strategy", tmp_path / "out"
    compat.unified_safetensors(*arguments, file_suffix=suffix, choice_func=choose)
    found = merged(tmp_path / "out", tmp_path)
    assert (found["renamed"], found["global_step"].array) == (naive.Stored.of(WEIGHT + step), step)
    with pytest.raises(stratckpt.StratckptError, match="expected a bool or a name"):
        compat.unified_safetensors(*arguments, file_suffix=suffix, choice_func=lambda name: None)


def test_a_tensor_that_the_strategy_omits_goes_to_hyper_param_and_stays_there(tmp_path):
    source = naive.save_run(tmp_path / "run", {"w": WEIGHT}, {"w": ROWS})
    for rank in (0, 1):
        naive.edit(naive.rank_file(source, rank), lambda held: held.update(bias=counting(8)))
    for output in (tmp_path / "a", tmp_path / "b"):
        cli("reshard", source, "--as", "unified", "-o", output)
        assert list(naive.load(output / "hyper_param.safetensors")) == ["bias"]
        source = output


def test_a_converted_folder_keeps_its_other_files_and_a_true_index(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("stratckpt.forms.side_files.MAX_SIDE_FILE_BYTES", 1000)
    (hub / "pytorch_model.bin").write_bytes(bytes(1001))
    cli("convert", hub, "--as", "ckpt", "-o", tmp_path / "a")
    assert (tmp_path / "a/pytorch_model.bin").read_bytes() == bytes(1001)
    assert (tmp_path / "a/tokenizer.json").read_text() == "词"
    cli("diff", "--values", hub, tmp_path / "a")
    cli("convert", tmp_path / "a", "--as", "safetensors", "-o", tmp_path / "b")
    indexes = [folder / "model.safetensors.index.json" for folder in (hub, tmp_path / "b")]
    assert json.loads(indexes[0].read_text()) == json.loads(indexes[1].read_text())


def test_checkpoint2_is_not_converted_to_files_that_no_trainer_loads(tmp_path):
    source = RUNS["checkpoint2"] / "checkpoint"
    fails("convert", source, "--as", "ckpt", "-o", tmp_path / "a", saying="only as safetensors")
    assert not (tmp_path / "a").exists()


def test_convert_warns_of_an_invalid_strategy(tmp_path):
    path = strategy(tmp_path, {"w": layout(tensor_map=[0, 0])})
    assert "LAY002" in cli("convert", path, "-o", tmp_path / "s.ckpt").said


def test_merge_suggests_weights(tmp_path):
    fails("merge", RUNS["dp2_mp4"], "-o", tmp_path / "model.safetensors", saying="--weights")
    fails(
        "merge", RUNS["checkpoint2"] / "checkpoint", "-o", tmp_path / "m.ckpt", saying="--weights"
    )


def test_a_file_name_need_not_be_utf8(tmp_path):
    run, prefix = naive.save_run(tmp_path / "run", {"w": WEIGHT}, {"w": ROWS}), os.fsdecode(b"\xc4")
    for rank in (0, 1):
        path = naive.rank_file(run, rank)
        path.rename(path.with_name(prefix + path.name))
    for form in ("ckpt", "checkpoint2", "unified"):
        cli("reshard", run, "--as", form, "-o", tmp_path / form, "--format", "json")
        cli("diff", "--values", run, tmp_path / form)
    cli("convert", run, "--as", "ckpt", "-o", tmp_path / "converted", "--format", "json")
    cli("validate", tmp_path / "converted", "--deep", "--strict", "--format", "json")
    cli("show", tmp_path / "converted", "--format", "json")


def save_torch(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))


@pytest.mark.parametrize("suffix", [".ckpt", ".safetensors"])
@pytest.mark.parametrize(
    ("save", "what"),
    [
        (lambda path: path.write_text("\n<!DOCTYPE html><html>404</html>"), "HTML web page"),
        (lambda path: path.write_text("<?xml version='1.0'?><Error/>"), "XML web page"),
        (lambda path: path.write_bytes(pickle.dumps({}, 2)), "old PyTorch file"),
        (save_torch, "is a PyTorch file"),
    ],
)
def test_another_kind_of_file_is_called_what_it_is(save, what, suffix, tmp_path):
    save(path := tmp_path / f"model{suffix}")
    refused(path, tmp_path, saying=what)
    assert what in cli("validate", path, code=1).said


def test_a_folder_of_pytorch_files_is_called_what_it_is(tmp_path):
    save_torch(tmp_path / "pytorch_model.bin")
    refused(tmp_path, tmp_path, saying="is a PyTorch file")


def save_raw(path, code, shape, data):
    header = json.dumps({"w": {"dtype": code, "shape": shape, "data_offsets": [0, len(data)]}})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)
    return path


def load_raw(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    entry = json.loads(data[8:end])["w"]
    return entry["dtype"], entry["shape"], data[end:]


@pytest.mark.parametrize(
    ("code", "bits"),
    [
        ("F8_E8M0", 8),
        ("F8_E4M3FNUZ", 8),
        ("F8_E5M2FNUZ", 8),
        ("F6_E2M3", 6),
        ("F6_E3M2", 6),
        ("F4", 4),
    ],
)
def test_every_small_float_is_cut_and_joined(code, bits, tmp_path):
    data = bytes(range(2 * bits))
    source = save_raw(tmp_path / "w.safetensors", code, [2, 8], data)
    columns = naive.save_strategy(tmp_path / "t.ckpt", {"w": Cut((2,), (-1, 0))})
    cli("reshard", source, "--to", columns, "-o", tmp_path / "run")
    right = np.frombuffer(data, "u1").reshape(2, -1)[:, bits // 2 :].tobytes()
    assert load_raw(naive.rank_file(tmp_path / "run", 1)) == (code, [2, 4], right)
    cli("validate", tmp_path / "run", "--deep")
    statistics = cli("show", tmp_path / "run", "--stats", "--format", "json")
    assert ("packed" in statistics.said) == (not statistics.json["tensors"]) == (bits < 8)
    cli("merge", "--weights", tmp_path / "run", "-o", tmp_path / "back.safetensors")
    assert load_raw(tmp_path / "back.safetensors") == load_raw(source)


@pytest.mark.parametrize(("code", "shape", "size"), [("F6_E2M3", [1, 4], 3), ("F4", [2, 3], 3)])
def test_a_packed_tensor_is_not_cut_inside_a_byte(code, shape, size, tmp_path):
    source = save_raw(tmp_path / "w.safetensors", code, shape, bytes(range(size)))
    cli("convert", source, "-o", tmp_path / "same.safetensors")
    assert load_raw(tmp_path / "same.safetensors") == load_raw(source)
    thirds = naive.save_strategy(tmp_path / "t.ckpt", {"w": Cut((3,), (-1, 0))})
    fails("reshard", source, "--to", thirds, "-o", tmp_path / "out", saying="w: ")


def test_only_jobs_are_checked_among_a_folders_yamls(tmp_path):
    (tmp_path / "compose.yaml").write_text("services: [unclosed")
    (tmp_path / "job.yml").write_text("model: {}\nparallel_config: [unclosed")
    [finding] = stratckpt.validate(tmp_path).findings
    assert (finding.file, finding.line) == (str(tmp_path / "job.yml"), 2)
    assert not stratckpt.validate(tmp_path / "compose.yaml").ok
