"""An output is of one source and one set of options, and no input is ever written to."""

import json
import os
import random
import shutil
import zlib

import numpy as np
import pytest

from tests import naive, saboteur
from tests.naive import Cut, counting
from tests.support import RECORD, RUNS, cli, copy_of, fails, report, snapshot

NAME = "layers.0.w_qkv.weight"
FIXED, FUSED = ["--fused-fixed", NAME], ["--fused", f"{NAME}=1:1:1"]


def experiment(folder, seed, rows=48):
    counters = dict.fromkeys(("epoch_num", "step_num", "global_step", "global_batch_size"), 8)
    tensors = {name: np.array(value) for name, value in counters.items()}
    tensors |= {NAME: counting(rows, 4, start=seed), "loss_scale": np.array(1, "<f4")}
    return naive.save_run(folder, tensors, {NAME: Cut((4,), (0, -1))})


def reshard(source, output, *more):
    return ["reshard", source, "--mp", 2, "-o", output, *(more or FIXED)]


def weights(folder):
    return {n: data for n, data in snapshot(folder).items() if not n.startswith(".stratckpt")}


@pytest.fixture
def a(tmp_path):
    return experiment(tmp_path / "a", 1)


@pytest.fixture
def b(tmp_path):
    return experiment(tmp_path / "b", 2)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("seed", range(6))
def test_whatever_happens_it_is_one_commands_output_or_unfinished(seed, a, b, out, tmp_path):
    dice, source = random.Random(seed), tmp_path / "source"
    forms = dice.sample(["safetensors", "checkpoint2", "ckpt"], 2)
    choices = [[*order, "--as", form] for order in (FIXED, FUSED) for form in forms]
    clean = []
    for run in (a, b):
        for options in choices:
            cli(*reshard(run, tmp_path / "clean", *options), "--force")
            clean.append(weights(tmp_path / "clean"))
    run, options = None, choices[0]
    for _ in range(14):
        if run is None or dice.random() < 0.25:
            run = dice.choice([a, b])
            shutil.copytree(run, source, dirs_exist_ok=True)
        options = dice.choice(choices) if dice.random() < 0.3 else options
        words = reshard(source, out, *options) + ["--force"] * (dice.random() < 0.6)
        words += dice.choice([[], ["--ranks", 0], ["--ranks", 1]])
        if dice.random() < 0.5:
            log = tmp_path / "log"
            saboteur.exit_code(saboteur.start(words, log, saboteur.kill, dice.randrange(75)))
            assert "internal error" not in log.read_text()
        else:
            cli(*words, code=None)
        if out.exists() and cli("validate", "--deep", out, code=None).code == 0:
            assert weights(out) in clean
        elif out.exists():
            cli("merge", "--weights", out, *FIXED, "-o", tmp_path / "never.ckpt", code=2)
    cli(*reshard(source, out, *options), "--force")
    assert weights(out) == clean[len(choices) * (run == b) + choices.index(options)]
    assert not (out / ".stratckpt").exists()


def test_a_share_of_another_source_or_plan_is_refused(a, b, out):
    cli(*reshard(a, out), "--ranks", 0)
    before = snapshot(out)
    fails(*reshard(b, out), "--ranks", 1, saying=["another source", "net_rank_0", "--force"])
    fails(*reshard(a, out, *FUSED), "--ranks", 1, saying="target or options")
    assert snapshot(out) == before


def test_a_large_file_is_told_apart_by_a_sample(tmp_path, out):
    first, second = (experiment(tmp_path / str(n), n, rows=48 << 10) for n in (1, 2))
    cli(*reshard(first, out), "--ranks", 0)
    fails(*reshard(second, out), "--ranks", 1, saying="another source")


def test_a_copy_of_the_source_elsewhere_is_the_same_source(a, out, tmp_path):
    cli(*reshard(a, out), "--ranks", 0)
    copy = shutil.copytree(a, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    ranks = report("reshard", *reshard(copy, out), "--jobs", 1, "--memory", "4K")["ranks"]
    assert [rank["was_finished"] for rank in ranks] == [True, False]
    cli("validate", "--deep", out)


def test_a_finished_output_mends_a_lost_rank_only_from_its_own_source(a, b, out):
    cli(*reshard(a, out))
    whole = snapshot(out)
    fails(*reshard(a, out), saying="the output exists")
    naive.rank_file(out, 1).unlink()
    fails(*reshard(b, out), "--ranks", 1, saying="written with another source")
    cli(*reshard(a, out), "--ranks", 1)
    assert snapshot(out) == whole
    cli("validate", "--deep", out)


def test_the_record_has_the_source_options_and_checksums(a, out):
    cli(*reshard(a, out, *FUSED))
    record = json.loads((out / RECORD / "record.json").read_text())
    assert (record["about"]["source"], record["about"]["step"]) == (str(a), "1_10")
    assert record["about"]["known"]["fused"] == {"layers.*.w_qkv.weight": "1:1:1"}
    found = {name: (out / name).read_bytes() for name in record["files"]}
    assert len(found) == 2
    for name, sums in record["files"].items():
        assert (sums["size"], sums["crc32"]) == (len(found[name]), zlib.crc32(found[name]))


def test_deep_validation_finds_any_changed_byte(tmp_path, out):
    cli(*reshard(experiment(tmp_path / "a", 1, rows=48 << 10), out))
    with naive.rank_file(out, 0).open("r+b") as file:
        file.seek(5001)
        file.write(b"\1\2")
    assert "RUN011" not in cli("validate", out).out
    assert "RUN011" in cli("validate", "--deep", "--select", "RUN", out, code=1).out


def test_a_file_of_another_output_is_refused_unless_unverified(a, b, out, tmp_path):
    cli(*reshard(a, out))
    cli(*reshard(b, tmp_path / "other"))
    shutil.copyfile(naive.rank_file(tmp_path / "other", 1), naive.rank_file(out, 1))
    merge = "merge", "--weights", out, "-o", tmp_path / "w.ckpt"
    fails(*merge, saying=["rank_1", "record"])
    cli(*merge, "--no-verify")


def train_on(run, *, keep):
    for rank in range(2):
        saved = naive.rank_file(run, rank)
        later = saved.with_name(saved.name.replace("1_10", "1_20"))
        naive.save(later, {**naive.load(saved), NAME: counting(24, 4, start=rank + 7)})
        (saved.parent / "meta.json").unlink()
        if not keep:
            saved.unlink()


@pytest.mark.parametrize("keep", [True, False])
def test_training_may_add_and_remove_steps(keep, a, out, tmp_path):
    for rank in range(2):  # Each node has a disk of its own.
        cli(*reshard(a, tmp_path / f"node{rank}"), "--ranks", rank)
        shutil.copytree(tmp_path / f"node{rank}", out, dirs_exist_ok=True)
    train_on(out, keep=keep)
    cli("validate", "--deep", "--select", "RUN009,RUN011,RUN012", out)
    assert report("show", "show", out)["step"] == "1_20"


@pytest.mark.parametrize("form", ["safetensors", "checkpoint2", "unified"])
def test_force_never_orphans_a_training_save(form, a, out):
    cli(*reshard(a, out))
    train_on(out, keep=True)
    before = snapshot(out)
    fails(*reshard(a, out), "--as", form, "--force", saying="like a training folder")
    assert snapshot(out) == before


def test_force_removes_only_what_the_record_lists(a, out):
    cli(*reshard(a, out), "--as", "checkpoint2")
    [saved] = (out / "checkpoint").glob("iteration_*")
    later = snapshot(shutil.copytree(saved, saved.with_name("iteration_00000099")))
    cli(*reshard(a, out), "--force")
    assert not saved.exists()
    assert snapshot(saved.with_name("iteration_00000099")) == later


def test_force_does_not_rewind_the_tracker_past_later_iterations(a, out):
    cli(*reshard(a, out), "--as", "checkpoint2")
    [saved] = (out / "checkpoint").glob("iteration_*")
    shutil.copytree(saved, saved.with_name("iteration_00000999"))
    before = snapshot(out)
    fails(*reshard(a, out), "--as", "checkpoint2", "--force", saying="iteration_00000999")
    assert snapshot(out) == before


@pytest.mark.parametrize("begun", [[], ["--ranks", 0]])
def test_an_abandoned_write_leaves_no_rank_folder_to_be_counted(begun, a, out):
    cli("reshard", a, "--mp", 4, "--dp", 2, *FIXED, "--ranks", 1, "-o", out)
    cli(*reshard(a, out), "--dp", 1, "--force", *begun)
    cli(*reshard(a, out), "--dp", 1, "--force")
    assert sorted(path.name for path in (out / "checkpoint").iterdir()) == ["rank_0", "rank_1"]


def test_a_record_cannot_name_a_file_outside_its_folder(a, out, tmp_path):
    cli(*reshard(a, out))
    (tmp_path / "precious").write_text("mine")
    path = out / RECORD / "record.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "documents": ["../precious"]}))
    fails(*reshard(a, out), "--force", saying="outside the folder")
    assert (tmp_path / "precious").exists()


def test_force_does_not_replace_the_target_strategy(tmp_path):
    new = copy_of("dp2_mp4", tmp_path)
    before = snapshot(new)
    arguments = "reshard", RUNS["dp2_mp4_opt"], "--to", new / "strategy", "-o", new, "--force"
    fails(*arguments, "--as", "unified", "--global-batch-size", 8, saying="another input")
    assert snapshot(new) == before


@pytest.mark.parametrize("link", [None, os.symlink])
def test_a_single_output_is_never_an_input(link, tmp_path):
    run = copy_of("dp2_mp2_pp2_opt", tmp_path)
    before, merged = snapshot(run), run / "merged_strategy.json"
    own = run / "strategy" / "ckpt_strategy_rank_4.ckpt"
    if link:
        link(own, own := tmp_path / "link.ckpt")
    for words in (
        ["reshard", run / "strategy", "--mp", 4, "-o", own],
        ["reshard", RUNS["dp2_mp4"] / "strategy", "--mp", 2, "--like", run, "-o", own],
        ["merge", run / "strategy", "-o", own],
        ["merge", "--weights", run, "-o", own],
        ["convert", merged, "--shapes-from", run, "-o", own],
        ["show", run, "--svg", own],
    ):
        fails(*words, "--force", saying="another input")
    assert snapshot(run) == before


def test_an_interrupted_folder_conversion_is_unfinished_and_carries_on(tmp_path, out):
    for n in range(3):
        naive.save(
            tmp_path / f"hf/model-0000{n + 1}-of-00003.safetensors", {f"w{n}": counting(4, 4)}
        )
    words = "convert", tmp_path / "hf", "--as", "ckpt", "-o", out
    saboteur.exit_code(
        saboteur.start(words, tmp_path / "log", saboteur.kill, 2, among="os.truncate")
    )
    [first, _] = (path.stat() for path in sorted(out.glob("*.ckpt")))
    fails("merge", "--weights", out, "-o", tmp_path / "w.ckpt", saying="unfinished")
    cli(*words)
    assert os.path.samestat(first, min(out.glob("*.ckpt")).stat())
    cli("diff", "--values", tmp_path / "hf", out)
    fails(*words, saying="the output exists")
