"""The faults that MindSpore 2.10 lets through, and other bad input."""

import shutil

import numpy as np
import pytest

from tests import naive
from tests.naive import Cut, counting
from tests.support import RUNS, cli, copy_of, fails, snapshot

ROWS_2, ROWS_4 = Cut((2,), (0, -1)), Cut((4,), (0, -1))
COLUMNS_2 = Cut((2,), (-1, 0))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def stops(source, out, *options, saying, to=RUNS["dp2_mp4"]):
    before = snapshot(source) if source.is_dir() else None
    fails("reshard", source, "--to", to, "-o", out, *options, saying=saying)
    assert not out.exists()
    assert before is None or snapshot(source) == before


def gives_dp2_mp4(source, out, *options):
    outcome = cli("reshard", source, "--to", RUNS["dp2_mp4"], "-o", out, *options)
    assert naive.load_run(out) == naive.load_run(RUNS["dp2_mp4"])
    return outcome


def add_step(run, step, *, ranks=range(8), is_real):
    """Copies of step 3_120. Those that are not real have other values."""
    for rank in ranks:
        [path] = (run / "checkpoint" / f"rank_{rank}").glob("*-3_120.*")
        copy = shutil.copy(path, path.with_stem(path.stem.replace("3_120", step)))
        if not is_real:
            naive.edit(copy, lambda t: t.update({n: t[n].array + 1 for n in t if "wq" in n}))


def test_the_latest_step_is_the_highest_number(tmp_path, out):
    run = copy_of("dp2_mp4_opt", tmp_path)
    add_step(run, "3_1000", is_real=True)
    add_step(run, "3_900", is_real=False)
    gives_dp2_mp4(run, out)
    assert naive.rank_file(out, 0).name == "tiny_rank_0-3_1000.safetensors"
    cli("diff", "--values", run, out, "--step-a", 900, code=1)
    stops(run, tmp_path / "other", "--step", 7, saying=["no step 7", "3_1000"])


def test_a_step_that_one_rank_lacks_is_passed_over(tmp_path, out):
    run = copy_of("dp2_mp4_opt", tmp_path)
    add_step(run, "3_200", ranks=range(7), is_real=False)
    assert "step 3_200 lacks rank 7; using step 3_120" in gives_dp2_mp4(run, out).err
    stops(run, tmp_path / "other", "--step", 200, saying="missing rank 7")


def test_a_sliced_tensor_without_a_layout_stops(out):
    stops(RUNS["frozen_dp2_mp4"], out, saying="layers.0.wq")
    fails("merge", "--weights", RUNS["frozen_dp2_mp4"], "-o", f"{out}.ckpt", saying="it is sliced")
    stops(RUNS["frozen_dp2_mp4"], out, "--replicas", "first", saying="layers.0.wq")


def test_optimizer_state_follows_its_parameter_where_a_strategy_omits_it(tmp_path, out):
    tensors = {"w": counting(8, 4), "adam_m.w": counting(8, 4, start=50)}
    run = naive.save_run(tmp_path / "run", tensors, dict.fromkeys(tensors, ROWS_4))
    naive.save_strategy(run / "strategy" / "merged_strategy.ckpt", {"w": ROWS_4})
    cli(
        "reshard",
        run,
        "--to",
        naive.save_strategy(tmp_path / "t.ckpt", {"w": COLUMNS_2}),
        "-o",
        out,
    )
    assert naive.load_run(out) == naive.slices(tensors, dict.fromkeys(tensors, COLUMNS_2))


def test_a_missing_last_stage_stops(tmp_path, out):
    run = copy_of("dp2_mp2_pp2_opt", tmp_path)
    for rank in range(4, 8):
        (run / "strategy" / f"ckpt_strategy_rank_{rank}.ckpt").unlink()
    stops(run, out, saying=["weights of ranks 4-7", "later stage"])
    stops(RUNS["dp2_mp4"], out, to=run / "strategy", saying="later stage")
    fails("merge", run / "strategy", "-o", tmp_path / "m.ckpt", saying="ranks 4-7")


def test_weights_of_another_degree_than_the_strategy_stop(out):
    strategy = RUNS["dp4_mp2_opt2_dedup"] / "strategy_json"
    stops(RUNS["dp2_mp4"], out, "--strategy", strategy, saying=["holds Float32", "expected"])


def test_half_a_tensor_shows_without_shapes_too(tmp_path, out):
    run = naive.save_run(tmp_path / "run", {"w": counting(8, 4)}, {"w": ROWS_4})
    halves = naive.save_strategy(tmp_path / "halves.ckpt", {"w": Cut((2, 2), (0, -1))})
    stops(run, out, "--strategy", halves, to=halves, saying=["w: differs", "rank 0 and rank 2"])


def test_a_strategy_with_more_cuts_than_the_weights_stops(tmp_path, out):
    run = naive.save_run(tmp_path / "run", {"w": counting(8, 4)}, {"w": Cut((2, 2), (0, -1))})
    quarters = naive.save_strategy(tmp_path / "quarters.ckpt", {"w": ROWS_4})
    stops(run, out, "--strategy", quarters, to=quarters, saying="should differ but only 2 do")


def test_two_files_of_one_stage_that_disagree_are_both_named(tmp_path, out):
    run = copy_of("dp2_mp4_opt", tmp_path)
    shutil.copy(RUNS["dp2_mp4"] / "strategy" / "ckpt_strategy_rank_5.ckpt", run / "strategy")
    both = ["ckpt_strategy_rank_5.ckpt", "ckpt_strategy_rank_0.ckpt"]
    stops(run, out, saying=both)
    fails("merge", run, "-o", tmp_path / "m.json", saying=both)


def test_work_that_mindspore_refuses_is_done(tmp_path, out):
    tensors = {"my-net.0-w": counting(48, 2)}
    run = naive.save_run(
        tmp_path / "run", tensors, {"my-net.0-w": Cut((16,), (0, -1))}, suffix=".ckpt"
    )
    note = naive.Stored("str", (0,), "训练".encode("utf-32-le"))
    for rank in range(16):
        naive.edit(naive.rank_file(run, rank), lambda held: held.update(note=note))
    target = {"my-net.0-w": Cut((24,), (0, -1))}
    strategy = naive.save_strategy(tmp_path / "t.ckpt", target)
    outcome = cli("reshard", run, "--to", strategy, "--as", "safetensors", "-o", out)
    assert naive.load_run(out) == naive.slices(tensors, target)
    assert "no string type" in outcome.err
    cli("merge", "--weights", out, "-o", tmp_path / "whole.ckpt")
    assert naive.load(tmp_path / "whole.ckpt")["note"].data == note.data


def test_a_target_parameter_that_the_source_lacks_stops(out):
    stops(RUNS["dp2_mp2_pp2_tied"], out, saying=["head.weight", "--allow-missing"])


def test_a_source_parameter_that_the_target_lacks_stops(out):
    to = RUNS["dp2_mp2_pp2_tied"]
    stops(RUNS["dp2_mp4"], out, to=to, saying=["head.weight", "--keep-unlisted"])
    cli("reshard", RUNS["dp2_mp4"], "--to", to, "--keep-unlisted", "-o", out)
    assert all(held["head.weight"].shape == (96, 24) for held in naive.load_run(out))


def test_replicas_that_differ_stop_unless_told(tmp_path, out):
    run = copy_of("dp2_mp4", tmp_path)
    naive.edit(
        naive.rank_file(run, 6), lambda t: t.update({"head.weight": t["head.weight"].array + 1})
    )
    stops(run, out, saying=["head.weight", "rank 2 and rank 6"])
    gives_dp2_mp4(run, out, "--replicas", "first")


def test_only_a_full_comparison_sees_every_byte(tmp_path, out):
    full = naive.noise(256, 256)
    stage = {"w": Cut((2,), (-1, -1))}
    run = naive.save_run(tmp_path / "run", {"w": full}, stage)
    damaged = full.copy()
    damaged[40, 0] = 1
    naive.save(naive.rank_file(run, 1), {"w": damaged})
    stops(run, out, "--replicas", "full", to=run, saying="rank 0 and rank 1")


def test_tied_copies_that_differ_stop(tmp_path, out):
    run = naive.save_run(tmp_path / "run", {"e": counting(4, 4)}, {"e": ROWS_2}, {"e": COLUMNS_2})
    naive.save(naive.rank_file(run, 3), {"e": counting(4, 2, start=99)})
    stops(run, out, to=run, saying=["e: pipeline stages share it", "rank 3"])


def test_tensors_that_were_saved_whole_stop_until_told(tmp_path, out):
    tensors = {"w": counting(8, 4), "zeros": np.zeros((8, 4), "<f4")}
    run = naive.save_run(tmp_path / "run", tensors, dict.fromkeys(tensors, Cut((2,), (-1, -1))))
    stage = dict.fromkeys(tensors, ROWS_2)
    naive.save_strategy(run / "strategy" / "merged_strategy.ckpt", stage)
    stops(run, out, to=run, saying=["w: its 2 shards", "--whole"])
    cli("reshard", run, "--to", run, "--whole", "-o", out)
    assert naive.load_run(out) == naive.slices(tensors, stage)


def test_constant_shards_are_no_sign_of_a_whole_save(tmp_path):
    run = naive.save_run(tmp_path / "run", {"w": np.ones((8, 4), "<f4")}, {"w": ROWS_2})
    cli("merge", "--weights", run, "-o", tmp_path / "w.ckpt")
    assert naive.load(tmp_path / "w.ckpt")["w"].shape == (8, 4)


@pytest.mark.parametrize("name", ["dp2_mp2_pp2_opt", "dp4_mp2_opt2_dedup"])
def test_corruption_never_gets_a_fresh_checksum(name, tmp_path, out):
    run = copy_of(name, tmp_path)
    path = naive.rank_file(run, 1)
    data = bytearray(path.read_bytes())
    data[data.index(max((t.data for t in naive.load(path).values()), key=len)) + 5] ^= 1
    path.write_bytes(data)
    stops(run, out, saying=[path.name, "checksum"])
    fails("convert", path, "-o", tmp_path / "w.safetensors", saying="checksum")
    cli("reshard", run, "--to", RUNS["dp2_mp4"], "-o", out, "--no-verify")


def test_a_lost_rank_with_replicas_is_a_warning(tmp_path, out):
    run = copy_of("dp2_mp4", tmp_path)
    shutil.rmtree(run / "checkpoint" / "rank_1")
    assert "no weights of rank 1" in gives_dp2_mp4(run, out).err


@pytest.mark.parametrize("name", ["dp2_mp4_opt", "dp2_mp2_pp2_opt"])
def test_lost_ranks_are_listed_as_ranges(name, tmp_path, out):
    run = copy_of(name, tmp_path)
    for rank in (1, 4, 5, 6, 7):
        shutil.rmtree(run / "checkpoint" / f"rank_{rank}")
    stops(run, out, saying="missing ranks 1, 4-7")


def test_counters_of_different_steps_stop(tmp_path, out):
    run = copy_of("dp2_mp4_opt", tmp_path)
    naive.edit(naive.rank_file(run, 3), lambda t: t.update(step_num=np.array(100)))
    stops(run, out, saying=["step_num", "not of one step"])


@pytest.mark.parametrize("name", ["dp2_mp4_opt", "dp2_mp2_pp2_opt"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:-500], "cut short"),
        (lambda data: b"\xd8\x5e\x3a\x7f" + data, "encrypted"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda _: (RUNS["special"] / "manual_split_rank_0.ckpt").read_bytes(), "a strategy file"),
    ],
)
def test_a_bad_weight_file_is_named_with_its_cause(name, damage, cause, tmp_path, out):
    run = copy_of(name, tmp_path)
    path = naive.rank_file(run, 2)
    path.write_bytes(damage(path.read_bytes()))
    stops(run, out, saying=[path.name, cause, "hint:"])


def test_weights_are_no_strategy(out):
    stops(RUNS["dp2_mp4"], out, to=RUNS["single"] / "full.ckpt", saying="not a strategy file")


def test_an_indivisible_shape_stops(tmp_path, out):
    whole = naive.save(tmp_path / "w.ckpt", {"w": counting(6, 4)})
    to = naive.save_strategy(tmp_path / "t.ckpt", {"w": ROWS_4})
    stops(whole, out, to=to, saying=["w: dim 0", "4 parts"])


def test_one_ranks_file_is_not_taken_for_the_model(out):
    stops(naive.rank_file(RUNS["dp2_mp4"], 0), out, saying="one rank's file of a run of 8")


def test_a_training_folder_as_it_really_is(tmp_path, out):
    run = copy_of("dp2_mp2_pp2_opt", tmp_path).rename(tmp_path / "训练 输出 [1]")
    shutil.copy(run / "merged_strategy.ckpt", run / "strategy" / "merged_ckpt_strategy.ckpt")
    add_step(run, "2_500", is_real=False)
    for rank in range(8):
        folder = run / "checkpoint" / f"rank_{rank}"
        [latest] = folder.glob("*-3_120.ckpt")
        latest.rename(folder / f"tiny_rank_{rank}_1-3_120.ckpt")
        (folder / "info.log").write_text("saving")
        (folder / f"tiny_rank_{rank}-graph.meta").write_bytes(b"\x0a\x00")
        (folder / f"._tiny_rank_{rank}-9_999.ckpt").write_bytes(b"\0\5")
        naive.save(run / "checkpoint_network" / folder.name / "tiny-network-9_9.ckpt", {})
        folder.symlink_to(folder.rename(tmp_path / f"disk {rank}"))
    (run / "log" / "rank_0").mkdir(parents=True)
    cli("validate", run, "--strict")
    gives_dp2_mp4(run, out)


def test_weights_alone_in_checkpoint_network_are_a_run(tmp_path):
    run = copy_of("dp2_mp4_opt", tmp_path)
    for rank in range(8):
        weights = {
            n: t for n, t in naive.load(naive.rank_file(run, rank)).items() if "adam" not in n
        }
        name = f"rank_{rank}/tiny_rank_{rank}-network-3_120.ckpt"
        naive.save(run / "checkpoint_network" / name, weights)
    cli("diff", "--values", run / "checkpoint_network", run, "--no-optimizer")
