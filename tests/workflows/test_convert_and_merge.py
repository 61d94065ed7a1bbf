import json
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.numpy

from stratckpt.strategy.descriptors import message_class
from stratckpt.weights import ckpt
from tests import naive
from tests.jobs.support import SAVES
from tests.support import (
    PROGRAM,
    PUBLIC,
    PUBLIC_STRATEGIES,
    RUNS,
    STRATEGY,
    cli,
    copy_of,
    fails,
    report,
)

COMPILED = [
    (path, run)
    for run in [*RUNS.values(), *sorted(RUNS["llama"].glob("dp*"))]
    for path in sorted(run.glob("strategy_json/*.json"))
]
PIPELINES = [run for run in RUNS.values() if (run / "merged_strategy.ckpt").exists()]


def content(path):
    """A protobuf strategy, in no order."""
    message = STRATEGY.FromString(path.read_bytes())
    items = [*message.parallel_strategy_item, *message.parallel_layout_item]
    return message.current_stage, sorted(item.SerializePartialToString() for item in items)


@pytest.mark.parametrize(("compiled", "run"), COMPILED)
def test_json_is_byte_for_byte_the_compilers(compiled, run, tmp_path):
    protobuf = run / "strategy" / compiled.with_suffix(".ckpt").name
    shapes = run if (run / "checkpoint").exists() else run / "strategy_json"
    outcome = cli("convert", protobuf, "-o", tmp_path / "s.json", "--shapes-from", shapes)
    assert (tmp_path / "s.json").read_bytes() == compiled.read_bytes()
    assert not outcome.err
    outcome = cli("convert", compiled, "-o", tmp_path / "s.ckpt", "--shapes-from", shapes)
    assert "tensor shapes" in outcome.err
    if (run / "checkpoint").exists():
        assert content(tmp_path / "s.ckpt") == content(protobuf)


@pytest.mark.parametrize("path", PUBLIC_STRATEGIES)
def test_public_strategies_survive_the_round_trip(path, tmp_path):
    assert "no tensor_shape" in cli("convert", path, "-o", tmp_path / "s.json").err
    cli("convert", tmp_path / "s.json", "-o", tmp_path / "s.ckpt")
    assert content(tmp_path / "s.ckpt") == content(path)


@pytest.mark.parametrize("path", [p for p in PUBLIC if p not in PUBLIC_STRATEGIES])
def test_public_weights_convert(path, tmp_path):
    cli("convert", path, "-o", tmp_path / "w.safetensors")
    cli("convert", tmp_path / "w.safetensors", "-o", tmp_path / "w.ckpt")
    assert naive.load(tmp_path / "w.safetensors") == naive.load(path)
    assert naive.load(tmp_path / "w.ckpt") == naive.load(path)


@pytest.mark.parametrize("path", sorted(RUNS["special"].glob("*.json")))
def test_every_json_dialect_is_written_as_it_was_read(path, tmp_path):
    cli("convert", path, "-o", tmp_path / "pretty.json", "--pretty")
    cli("convert", tmp_path / "pretty.json", "-o", tmp_path / "compact.json")
    assert (tmp_path / "compact.json").read_bytes() == path.read_bytes()


def test_a_manual_split_gets_its_ranks_own_shape(tmp_path):
    special = RUNS["special"]
    shapes = "--shapes-from", special / "manual_split_rank_3.json"
    cli("convert", special / "manual_split_rank_0.ckpt", "-o", tmp_path / "s.json", *shapes)
    assert (tmp_path / "s.json").read_bytes() == (special / "manual_split_rank_0.json").read_bytes()


def test_what_protobuf_cannot_carry_is_refused_until_accepted(tmp_path):
    words = "convert", RUNS["special"] / "operator_strategies_layouts.json", "-o", tmp_path / "s.pb"
    fails(*words, saying=["parallel_layout_value_item", "--accept LOS004"])
    assert not list(tmp_path.iterdir())
    assert "accepted LOS004" in cli(*words, "--accept", "lost-layouts").err


def test_a_map_that_json_flattened_is_not_written_flat(tmp_path):
    run = RUNS["dp2_mp4_nested"]
    words = "convert", next((run / "strategy_json").iterdir()), "-o", tmp_path / "s.ckpt"
    fails(*words, saying=["flattened", "--shapes-from RUN"])
    cli(*words, "--shapes-from", run)


@pytest.mark.parametrize("cuts", [2, 4])
def test_operators_of_one_name_become_json_only_if_they_are_equal(cuts, tmp_path):
    message = STRATEGY(current_stage=1)
    for dim in (2, cuts):
        strategy = {"stage": 0, "parallel_strategy": [{"dim": [dim]}]}
        message.parallel_strategy_item.add(node_name="ReLU_w", parallel_strategys=strategy)
    (path := tmp_path / "s.ckpt").write_bytes(message.SerializeToString())
    outcome = cli("convert", path, "-o", tmp_path / "s.json", code=0 if cuts == 2 else 2)
    assert ("ReLU_w differ" in outcome.said) == (cuts != 2)


def test_nothing_is_made_from_a_strategy_with_unknown_fields(tmp_path):
    run, path = RUNS["dp2_mp4_opt"], tmp_path / "later.ckpt"
    path.write_bytes((run / "strategy/ckpt_strategy_rank_0.ckpt").read_bytes() + b"\x78\x01")
    assert "does not define" in cli("show", path).err
    fails("reshard", run, "--to", path, "-o", tmp_path / "out", saying="may change a layout")
    fails("convert", path, "-o", tmp_path / "known.ckpt", saying="--accept LOS004")
    cli("convert", path, "-o", tmp_path / "known.ckpt", "--accept", "LOS004")
    cli("reshard", run, "--to", tmp_path / "known.ckpt", "--dry-run")


def test_a_group_file_survives_the_round_trip(tmp_path):
    path = RUNS["special"] / "group_info_rank_1.pb"
    cli("convert", path, "-o", tmp_path / "g.json")
    assert json.loads((tmp_path / "g.json").read_text())["ckpt_restore_rank_list"] == [1, 5]
    cli("convert", tmp_path / "g.json", "-o", tmp_path / "g.pb")
    cli("convert", tmp_path / "g.pb", "-o", tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "g.json").read_bytes()


def test_files_of_old_releases_are_ordinary_input(tmp_path):
    layout = {"dev_matrix": [{"dim": []}], "tensor_map": [{"dim": [-1]}], "field": 0}
    old = STRATEGY(current_stage=1)
    old.parallel_layout_item.add(param_name="w", parallel_layouts=layout)
    (tmp_path / "old.ckpt").write_bytes(old.SerializePartialToString())
    cli("validate", tmp_path / "old.ckpt", "--strict", "--devices", 1)
    converted = cli("convert", tmp_path / "old.ckpt", "-o", "-").json
    assert converted["parallel_layout_item"]["w"]["opt_weight_shard_size"] == 0


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode() + b"\r\n",
        lambda text: b"\n\n" + text.encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_json_as_people_save_it_reads_the_same(save, tmp_path):
    compiled, _ = COMPILED[0]
    (tmp_path / "S.JSON").write_bytes(save(json.dumps(json.loads(compiled.read_text()), indent=4)))
    cli("convert", tmp_path / "S.JSON", "-o", tmp_path / "clean.json")
    assert (tmp_path / "clean.json").read_bytes() == compiled.read_bytes()


@pytest.mark.parametrize("checksum", [False, True])
def test_every_type_keeps_its_bits(checksum, tmp_path):
    tensors = {code: naive.noise(3, 5, dtype=numpy) for code, (_, numpy) in naive.TYPES.items()}
    tensors |= {"scalar": np.array(-0.0), "count": np.array(120), "empty": np.zeros((0, 2), "<f2")}
    tensors["int4"] = naive.Stored("Int4", (2, 3), bytes(range(6)))
    source = naive.save(tmp_path / "a.ckpt", tensors, checksum=checksum)
    report("written", "convert", source, "-o", tmp_path / "b.safetensors")
    cli("convert", tmp_path / "b.safetensors", "-o", tmp_path / "c.ckpt")
    assert naive.load(tmp_path / "b.safetensors") == naive.load(source)
    assert naive.load(tmp_path / "c.ckpt") == naive.load(source)
    assert (b"crc_num" in (tmp_path / "c.ckpt").read_bytes()) == checksum
    cli("validate", tmp_path, "--deep", "--ignore", "DAT005")


def test_int4_whose_dims_count_values_comes_back(tmp_path):
    source = naive.save(tmp_path / "a.ckpt", {"q": naive.Stored("Int4", (2, 6), bytes(range(6)))})
    cli("convert", source, "-o", tmp_path / "b.safetensors")
    cli("convert", tmp_path / "b.safetensors", "-o", tmp_path / "c.ckpt")
    assert (tmp_path / "c.ckpt").read_bytes() == source.read_bytes()


def test_the_safetensors_library_reads_what_is_written(tmp_path):
    cli("convert", RUNS["single"] / "full.ckpt", "-o", tmp_path / "w.safetensors")
    read = safetensors.numpy.load_file(tmp_path / "w.safetensors")
    expected = naive.load(RUNS["single"] / "full.safetensors")
    assert {name: naive.Stored.of(array) for name, array in read.items()} == expected


def test_a_large_tensor_is_several_records(tmp_path, monkeypatch):
    monkeypatch.setattr(ckpt, "RECORD_BYTES", 1000)
    tensors, stage = {"w": naive.noise(30, 40)}, {"w": naive.Cut((2,), (-1, 0))}
    source = naive.save(tmp_path / "a.safetensors", tensors, checksum=True)
    cli("convert", source, "-o", tmp_path / "b.ckpt")
    assert (
        len(message_class("Checkpoint").FromString((tmp_path / "b.ckpt").read_bytes()[:-17]).value)
        == 5
    )
    target = naive.save_strategy(tmp_path / "t.ckpt", stage)
    cli("reshard", tmp_path / "b.ckpt", "--to", target, "-o", tmp_path / "out")
    assert naive.load_run(tmp_path / "out") == naive.slices(tensors, stage)
    cli("validate", tmp_path / "out", "--deep", "--select", "DAT001")


def test_a_folder_converts_to_the_same_tree(tmp_path):
    run = RUNS["dp2_mp2_pp2_opt"]
    fails("convert", run, "-o", tmp_path / "out", saying="--as")
    cli("convert", run, "--as", "safetensors", "-o", tmp_path / "out")
    assert naive.rank_file(tmp_path / "out", 7).name == "tiny_rank_7-3_120.safetensors"
    assert naive.load_run(tmp_path / "out") == naive.load_run(run)
    cli("validate", tmp_path / "out", "--deep", "--strict")
    cli("convert", run / "strategy", "--as", "json", "--shapes-from", run, "-o", tmp_path / "json")
    name = "ckpt_strategy_rank_4.json"
    assert (tmp_path / "json" / name).read_bytes() == (run / "strategy_json" / name).read_bytes()


@pytest.mark.parametrize(
    ("path", "there", "back"),
    [
        (RUNS["special"] / "manual_split_rank_0.ckpt", "json", "protobuf"),
        (RUNS["single"] / "full.ckpt", "safetensors", "ckpt"),
    ],
)
def test_pipes_work_both_ways(path, there, back, tmp_path):
    data = path.read_bytes()
    for form in (there, back):
        command = [*PROGRAM, "convert", "-", "-o", "-", "--as", form]
        data = subprocess.run(command, input=data, capture_output=True, check=True).stdout
    (tmp_path / "back.ckpt").write_bytes(data)
    read = content if back == "protobuf" else naive.load
    assert read(tmp_path / "back.ckpt") == read(path)


def test_nothing_is_overwritten_unasked(tmp_path):
    source = shutil.copy(RUNS["single"] / "full.ckpt", tmp_path)
    (output := tmp_path / "w.safetensors").write_text("precious")
    fails("convert", source, "-o", output, saying="--force")
    assert output.read_text() == "precious"
    fails("convert", source, "-o", source, "--force", saying="the output is the source")
    cli("convert", source, "-o", output, "--force")
    assert naive.load(output) == naive.load(RUNS["single"] / "full.ckpt")


@pytest.mark.parametrize("run", PIPELINES)
def test_a_merge_equals_mindspores(run, tmp_path):
    cli("merge", run / "strategy", "-o", tmp_path / "a.ckpt")
    assert content(tmp_path / "a.ckpt") == content(run / "merged_strategy.ckpt")
    cli("merge", run / "strategy_json", "-o", tmp_path / "a.json")
    expected = json.loads((run / "merged_strategy.json").read_text())
    assert json.loads((tmp_path / "a.json").read_text()) == expected

    cli("merge", *sorted((run / "strategy").iterdir(), reverse=True), "-o", tmp_path / "b.ckpt")
    cli("merge", run / "merged_strategy.ckpt", "-o", tmp_path / "c.ckpt")
    assert len({(tmp_path / f"{name}.ckpt").read_bytes() for name in "abc"}) == 1


def test_a_merge_notices_a_missing_stage(tmp_path):
    files = [RUNS["dp1_mp2_pp4"] / "strategy" / f"ckpt_strategy_rank_{n}.ckpt" for n in (0, 2, 6)]
    fails("merge", *files, "-o", tmp_path / "m.ckpt", saying="no file describes stage 2")


def test_a_merge_replaces_an_earlier_launchs_among_its_inputs(tmp_path):
    folder = copy_of("dp2_mp2_pp2_opt", tmp_path) / "strategy"
    merged = shutil.copy(RUNS["dp1_mp2_pp4"] / "merged_strategy.ckpt", folder)
    cli("merge", folder, "-o", merged, "--force")
    cli("diff", merged, RUNS["dp2_mp2_pp2_opt"])


def test_a_converted_output_has_a_job_that_loads_it_and_keeps_large_files(tmp_path, monkeypatch):
    first, out = tmp_path / "first", tmp_path / "out"
    cli("reshard", SAVES["graph"], "--as", "safetensors", "-o", first)
    monkeypatch.setattr("stratckpt.forms.side_files.MAX_SIDE_FILE_BYTES", 1 << 16)
    (first / "train.log").write_bytes(log := bytes(range(256)) * 20_000)
    cli("convert", first, "--as", "ckpt", "-o", out)
    assert (out / "train.log").read_bytes() == log
    cli("validate", out / "job.yaml", "--resumes", out)
