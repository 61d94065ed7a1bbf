"""Real MindSpore and MindFormers read what is written here."""

import json
import pickle
import shutil
import subprocess
import sysconfig

import numpy as np
import pytest

from stratckpt import compat
from tests import naive
from tests.support import DATA, ORACLE, RECORD, ROOT, RUNS, cli, copy_of

pytestmark = pytest.mark.oracle

SOURCE = RUNS["dp2_mp2_pp2_opt"]  # It has checksums, so every output has.
WHOLE = naive.load(RUNS["single"] / "full.safetensors")
PARAMETERS = {name: tensor for name, tensor in WHOLE.items() if len(tensor.shape) > 1}


@pytest.fixture
def mindspore(tmp_path):
    def call(*words):
        result = tmp_path / "result.pickle"
        script = ROOT / "tests" / "in_mindspore.py"
        subprocess.run([ORACLE, script, result, *map(str, words)], cwd=tmp_path, check=True)
        return pickle.loads(result.read_bytes())

    return call


@pytest.mark.parametrize("form", ["ckpt", "safetensors"])
def test_resharded_files_load_with_their_checksums(mindspore, tmp_path, form):
    out, target = tmp_path / "out", RUNS["dp2_mp4_opt"]
    cli("reshard", SOURCE, "--to", target, "--as", form, "-o", out)
    paths = [naive.rank_file(out, rank) for rank in range(8)]
    assert all(b"crc_num" in path.read_bytes() for path in paths)
    assert mindspore("load_weights", *paths) == naive.load_run(target)

    data = paths[0].read_bytes()
    place = data.index(naive.load(paths[0])["layers.0.wq"].data)
    paths[0].write_bytes(data[:place] + b"oops" + data[place + 4 :])
    with pytest.raises(subprocess.CalledProcessError):
        mindspore("load_weights", paths[0])


@pytest.mark.parametrize(("before", "after"), [("ckpt", "safetensors"), ("safetensors", "ckpt")])
def test_every_type_loads(mindspore, tmp_path, before, after):
    bits = naive.counting(2, 4).view("u1")
    tensors = {code: bits.view(numpy) for code, (_, numpy) in naive.TYPES.items()}
    tensors |= {"BOOL": np.eye(2) > 0, "integer": np.array(7), "float": np.array(0.5, "<f4")}
    if after == "safetensors":
        del tensors["BF16"]  # There MindSpore needs the very numpy that it was built with.
    source = naive.save(tmp_path / f"source.{before}", tensors, checksum=before == "ckpt")
    cli("convert", source, "-o", tmp_path / f"w.{after}")
    assert mindspore("load_weights", tmp_path / f"w.{after}") == [naive.load(source)]


@pytest.mark.parametrize("suffix", ["ckpt", "json"])
def test_merged_and_derived_strategies_load(mindspore, tmp_path, suffix):
    merged, derived = tmp_path / f"merged.{suffix}", tmp_path / f"derived.{suffix}"
    cli("merge", SOURCE / ("strategy_json" if suffix == "json" else "strategy"), "-o", merged)
    cli("reshard", merged, "--mp", 2, "-o", derived)
    theirs, *ours = mindspore("load_layouts", SOURCE / f"merged_strategy.{suffix}", merged, derived)
    assert ours == [theirs, theirs]


def test_mindspore_transforms_a_run_that_was_derived_here(mindspore, tmp_path):
    ours, theirs, target = tmp_path / "ours", tmp_path / "theirs", RUNS["dp2_mp4"]
    cli("reshard", RUNS["dp2_mp4_opt"], "--dp", 4, "--mp", 2, "--pp", 2, "--as", "ckpt", "-o", ours)
    cli("merge", ours, "-o", tmp_path / "merged.ckpt")
    strategies = tmp_path / "merged.ckpt", target / "strategy" / "ckpt_strategy_rank_0.ckpt"
    mindspore("transform", ours / "checkpoint", theirs, "net", *strategies)
    for rank, expected in enumerate(naive.load_run(target)):
        found = naive.load(theirs / f"rank_{rank}" / f"net{rank}.ckpt")
        assert all(found[name] == expected[name] for name in PARAMETERS)


def test_load_distributed_checkpoint_slices_the_unified_folder(mindspore, tmp_path):
    unified, sliced, target = tmp_path / "unified", tmp_path / "sliced", RUNS["dp2_mp4_opt"]
    cli("reshard", SOURCE, "--as", "unified", "--global-batch-size", 8, "-o", unified)
    mindspore("slice_unified", unified, target / "strategy/ckpt_strategy_rank_0.ckpt", sliced, 8)
    for rank, expected in enumerate(naive.load_run(target)):
        found = naive.load(sliced / f"rank_{rank}" / "net.safetensors")
        assert {name: found[name].data for name in expected} == {
            name: tensor.data for name, tensor in expected.items()
        }


@pytest.mark.parametrize("name", ["dp2_mp2_pp2_opt", "dp2_mp4_nested", "dp4_mp2_opt2_dedup"])
@pytest.mark.parametrize("options", [(), ("--remove-redundancy",)])
def test_mindformers_loads_checkpoint2(mindspore, tmp_path, name, options):
    options += "--as", "checkpoint2", "--global-batch-size", 48
    cli("reshard", RUNS[name], *options, "-o", tmp_path / "out")
    names = [name for name, tensor in WHOLE.items() if "." in name or name in PARAMETERS]
    common, loaded = mindspore("load_checkpoint2", tmp_path / "out" / "checkpoint", *names)
    assert (common["global_batch_size"], common["step_num"]) == (48, WHOLE["step_num"].array)
    assert loaded == {name: WHOLE[name] for name in names}


@pytest.mark.parametrize("form", ["ckpt", "safetensors"])
def test_mindformers_resumes_from_a_whole_output_only(mindspore, tmp_path, form):
    out = tmp_path / "out"
    command = "reshard", SOURCE, "--dp", 4, "--as", form, "-o", out
    cli(*command, "--ranks", "0-7")
    assert "No checkpoint could be resumed" in mindspore(
        "resume_files", out / "checkpoint", form, 16
    )
    cli(*command, "--ranks", "8-15")
    names = [naive.rank_file(out, rank).name for rank in range(16)]
    assert mindspore("resume_files", out / "checkpoint", form, 16) == names


def test_the_api_works_beside_mindspore(mindspore, tmp_path):
    target = RUNS["dp2_mp4_opt"]
    paths = SOURCE, target / "strategy", tmp_path / "out", ROOT, sysconfig.get_path("purelib")
    assert mindspore("reshard_beside_mindspore", *paths)
    assert naive.load_run(tmp_path / "out") == naive.load_run(target)


SMALL = {
    "alpha_pre": np.array([0.25], "<f4"),
    "beta1_power": np.array(0.5, "<f4"),
    "router.expert_bias": naive.counting(8),
}
COUNTERS = {"epoch_num": 3, "step_num": 120, "global_batch_size": 48, "loss_scale": 1024}


@pytest.fixture
def cluttered(tmp_path):
    """A run with every counter and some tensors that its strategy omits, and its whole tensors."""
    run = copy_of("dp2_mp4_opt", tmp_path)
    extra = {name: naive.Stored.of(array) for name, array in SMALL.items()}
    extra["global_batch_size"] = naive.Stored.of(np.array(48))
    extra["loss_scale"] = naive.Stored.of(np.array(1024, "<f4"))
    for rank in range(8):
        naive.edit(naive.rank_file(run, rank), lambda held: held.update(extra))
    return run, WHOLE | extra, extra


@pytest.mark.parametrize("form", ["ckpt", "safetensors"])
def test_every_tensor_loads_from_rank_files_and_from_one_file(mindspore, cluttered, tmp_path, form):
    (run, whole, extra), out, target = cluttered, tmp_path / "out", RUNS["dp2_mp4"]
    cli("reshard", run, "--to", target, "--as", form, "-o", out)
    cli("merge", "--weights", run, "-o", tmp_path / f"w.{form}")
    assert (out / RECORD).is_dir()
    names = mindspore("resume_files", out / "checkpoint", form, 8)
    paths = [out / "checkpoint" / f"rank_{rank}" / name for rank, name in enumerate(names)]
    expected = [held | extra for held in naive.load_run(target)]
    assert mindspore("load_weights", *paths, tmp_path / f"w.{form}") == [*expected, whole]


def test_every_tensor_loads_from_a_unified_folder(mindspore, cluttered, tmp_path):
    (run, _, extra), unified, target = cluttered, tmp_path / "unified", RUNS["dp2_mp4_opt"]
    cli("reshard", run, "--as", "unified", "-o", unified)
    assert (unified / RECORD).is_dir()
    strategy = target / "strategy/ckpt_strategy_rank_0.ckpt"
    mindspore("slice_unified", unified, strategy, tmp_path / "sliced", 8)
    for rank, held in enumerate(naive.load_run(target)):
        found = naive.load(tmp_path / f"sliced/rank_{rank}/net.safetensors")
        assert {n: t.data for n, t in found.items()} == {
            n: t.data for n, t in (held | extra).items()
        }


@pytest.mark.parametrize("options", [(), ("--remove-redundancy",)])
def test_every_tensor_loads_from_checkpoint2(mindspore, cluttered, tmp_path, options):
    (run, whole, _), out = cluttered, tmp_path / "out"
    cli("reshard", run, "--mp", 2, "--pp", 2, "--as", "checkpoint2", *options, "-o", out)
    names = whole.keys() - {*COUNTERS, "global_step", "learning_rate"}
    common, loaded = mindspore("load_checkpoint2", out / "checkpoint", *names)
    assert loaded == {name: whole[name] for name in names}
    assert common.items() >= (COUNTERS | {"global_step": whole["global_step"].array[0]}).items()


@pytest.mark.parametrize("options", [(), ("--remove-redundancy",)])
@pytest.mark.parametrize("run", sorted(DATA.glob("checkpoint2/*_dp*")), ids=lambda run: run.name)
def test_both_trainers_saves_load_when_written_again(mindspore, tmp_path, run, options):
    source, manifest = shutil.copytree(run, tmp_path / "run"), "mindformers_adapter_config.json"
    (source / "checkpoint" / manifest).write_text("{}")
    cli("reshard", source, "--as", "checkpoint2", *options, "-o", tmp_path / "out")
    iteration = run / "checkpoint/iteration_00000120"
    names = json.loads((iteration / "metadata.json").read_text())["state_dict_metadata"]
    common, loaded = mindspore("load_checkpoint2", tmp_path / "out/checkpoint", *names)
    assert common == json.loads((iteration / "common.json").read_text())
    listed_step = (
        {"global_step": naive.Stored.of(np.array([120]))} if "pynative" in run.name else {}
    )
    assert loaded == naive.load(run / "full.safetensors") | listed_step
    assert options or mindspore("adapter_manifest", tmp_path / "out/checkpoint")


def test_a_checkpoint2_without_counters_loads(mindspore, tmp_path):
    weights = {name: one for name, one in PARAMETERS.items() if not name.startswith("adam_")}
    source = naive.save(tmp_path / "w.safetensors", weights)
    options = "--to", RUNS["dp2_mp4"], "--allow-missing", "--as", "checkpoint2"
    cli("reshard", source, *options, "-o", tmp_path / "out")
    common, loaded = mindspore("load_checkpoint2", tmp_path / "out/checkpoint", *weights)
    assert (set(common.values()), loaded) == ({None}, weights)


@pytest.mark.parametrize("suffix", ["-3_120", "_1-3_120"])
def test_unified_safetensors_chooses_as_mindspore_does(mindspore, cluttered, tmp_path, suffix):
    run, ours, theirs = cluttered[0], tmp_path / "ours", tmp_path / "theirs"
    for rank in range(8):
        first = naive.rank_file(run, rank)
        again = shutil.copy(first, first.with_stem(first.stem.replace("-", "_1-")))
        naive.edit(again, lambda held: held.update(step_num=np.array(240)))
    arguments = run / "checkpoint", run / "strategy/ckpt_strategy_rank_0.ckpt"
    mindspore("unify", *arguments, theirs, suffix)
    rename = {"head.weight": "lm_head.weight"}
    compat.unified_safetensors(*arguments, ours, True, suffix, 1, lambda n: rename.get(n, True))
    hyper, maps = (
        [load(folder / name) for folder in (ours, theirs)]
        for load, name in (
            (naive.load, "hyper_param.safetensors"),
            (lambda path: json.loads(path.read_text()), "param_name_map.json"),
        )
    )
    assert hyper[0] == hyper[1]
    assert maps[0] == maps[1]
