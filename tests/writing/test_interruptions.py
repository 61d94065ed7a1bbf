"""Whenever a reshard is stopped, nothing is lost or half there, and the same command carries on."""

import itertools
import os
import resource
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

from tests import naive, saboteur
from tests.naive import Cut, noise
from tests.support import PROGRAM, cli, fails, report, snapshot

STATE = ".stratckpt"
SOURCE = {"a": Cut((2, 2), (0, -1), opt=-1), "b": Cut((2, 2), (-1, 0))}
TARGET = [{"a": Cut((2,), (-1, 0))}, {"b": Cut((2,), (0, -1))}]
EXIT_CODES = {saboteur.kill: -signal.SIGKILL, saboteur.interrupt: 130, saboteur.fill_disk: 2}


def save_source(folder, seed=0):
    tensors = {"a": noise(32, 64, seed=seed), "b": noise(32, 64, seed=seed + 1)}
    counters = dict.fromkeys(("epoch_num", "step_num", "global_step", "global_batch_size"), 8)
    tensors |= {name: np.array(value) for name, value in counters.items()}
    tensors["loss_scale"] = np.array(1, "<f4")
    return naive.save_run(folder, tensors, SOURCE)


@pytest.fixture
def source(tmp_path):
    return save_source(tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def command(tmp_path, source, out):
    target = naive.save_strategy(tmp_path / "target.ckpt", *TARGET)
    return ["reshard", source, "--to", target, "-o", out]


def visible(folder):
    return {name: data for name, data in snapshot(folder).items() if not name.startswith(STATE)}


def clean_output(command, out):
    cli(*command)
    files = snapshot(out)
    shutil.rmtree(out)
    return files


def mishaps(command, log, mishap, stride, prepare):
    """Run the command again and again, stopping it later each time, until it gets through."""
    for moment in itertools.count(0, stride):
        prepare()
        code = saboteur.exit_code(saboteur.start(command, log, mishap, moment))
        said = log.read_text()
        assert "Traceback" not in said and "internal error" not in said, said
        if "mishap" not in said:
            assert code == 0 and moment > 20, said
            return
        assert code in (EXIT_CODES[mishap], 0), said  # Tidying up may fail unremarked.
        yield


@pytest.mark.parametrize(
    ("mishap", "form", "stride"),
    [
        (saboteur.kill, "safetensors", 2),
        (saboteur.kill, "ckpt", 7),
        (saboteur.kill, "checkpoint2", 3),
        (saboteur.kill, "unified", 3),
        (saboteur.interrupt, "safetensors", 5),
        (saboteur.fill_disk, "safetensors", 3),
    ],
)
def test_the_same_command_carries_on(command, source, out, log, mishap, form, stride):
    command += ["--as", form]
    before, whole = snapshot(source), clean_output(command, out)
    for _ in mishaps(command, log, mishap, stride, lambda: shutil.rmtree(out, ignore_errors=True)):
        files = visible(out)
        assert files.items() <= whole.items()
        if any(name.endswith((".safetensors", f".{form}")) for name in whole.keys() - files.keys()):
            assert cli("diff", "--values", source, out, code=None).code == 2
        if files != whole:
            cli(*command)
            assert snapshot(out) == whole
    assert snapshot(source) == before


@pytest.mark.parametrize(("mishap", "stride"), [(saboteur.kill, 3), (saboteur.fill_disk, 7)])
def test_force_keeps_the_old_output_until_the_new_is_whole(
    command, tmp_path, source, out, log, mishap, stride
):
    new = clean_output(command, out)
    cli("reshard", save_source(tmp_path / "older", seed=5), "--as", "safetensors", "-o", out)
    (out / "notes.txt").write_bytes(b"the user's")
    new["notes.txt"], old = b"the user's", snapshot(out)
    kept = shutil.move(out, tmp_path / "kept")
    weights = {name for name in new if name.endswith(".safetensors")}

    def prepare():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(kept, out)

    for _ in mishaps([*command, "--force"], log, mishap, stride, prepare):
        files = visible(out)
        assert files.items() <= old.items() or files.items() <= new.items()
        if files != old:
            assert {new[name] for name in weights} <= set(snapshot(out).values())
        if files != old and not weights <= files.keys():
            assert cli("diff", "--values", source, out, code=None).code == 2
        cli(*command, "--force")
        assert snapshot(out) == new


def stop_halfway(command, log):
    """Kill it as it begins its third rank."""
    process = saboteur.start(command, log, saboteur.kill, 2, among="os.truncate")
    assert saboteur.exit_code(process) == -signal.SIGKILL


def test_finished_ranks_are_not_written_again(command, out, log):
    stop_halfway(command, log)
    first = naive.rank_file(out, 0).stat()
    ranks = report("reshard", *command)["ranks"]
    assert [rank["was_finished"] for rank in ranks] == [True, True, False, False]
    assert os.path.samestat(first, naive.rank_file(out, 0).stat())


def test_a_finished_rank_that_was_tampered_with_is_written_again(command, out, log):
    whole = clean_output(command, out)
    stop_halfway(command, log)
    path = naive.rank_file(out, 1)
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    cli(*command)
    assert snapshot(out) == whole


def test_a_changed_source_is_not_mixed_in(command, source, out, log):
    stop_halfway(command, log)
    save_source(source, seed=9)
    fails(*command, saying=["source files that have changed", "--force"])
    cli(*command, "--force")
    cli("diff", "--values", source, out)


def test_a_changed_plan_is_not_mixed_in(command, tmp_path, source, out, log):
    stop_halfway(command, log)
    naive.save_strategy(tmp_path / "target.ckpt", {"a": Cut((2,), (0, -1))}, TARGET[1])
    fails(*command, saying="another source, step, target or options")
    cli(*command, "--force")
    cli("diff", "--values", source, out)


def test_a_file_size_limit_is_one_message(command, out):
    whole = clean_output(command, out)
    result = subprocess.run(
        [*PROGRAM, *command],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048)),
    )
    assert result.returncode == 2
    assert "rank_0" in result.stderr and "too large" in result.stderr
    cli(*command)
    assert snapshot(out) == whole


@pytest.fixture
def paused(command, log):
    """Ranks 0 and 1, stopped in the middle of a write."""
    process = saboteur.start([*command, "--ranks", "0-1"], log, saboteur.pause, 2, among="write")
    while process.is_alive() and not (log.exists() and "mishap" in log.read_text()):
        time.sleep(0.01)
    yield process
    process.kill()


def resume(process):
    while process.is_alive():
        os.kill(process.pid, signal.SIGCONT)
        process.join(0.05)
    return process.exitcode


def test_two_commands_do_not_write_the_same_ranks(command, source, out, paused):
    fails(*command, saying="another command is writing")
    fails(*command, "--ranks", "1-2", "--force", saying="another command is writing")
    fails(*command, "--ranks", "2-3", "--as", "ckpt", "--force", saying="a different job")
    assert "ranks 0-1" in cli(*command, "--ranks", "2-3").said
    assert resume(paused) == 0
    cli("diff", "--values", source, out)
    assert not (out / STATE).exists()


def test_a_source_that_changes_during_the_copy_stops_it(source, out, log, paused):
    save_source(source, seed=9)
    assert resume(paused) == 2
    assert "changed while it was being read" in log.read_text()
    assert not list(out.glob("checkpoint/*/*"))


@pytest.mark.parametrize("place", ["source", "source/checkpoint", "source/checkpoint/rank_1", "."])
def test_an_output_that_overlaps_the_source_is_refused(command, tmp_path, source, place):
    before = snapshot(tmp_path)
    fails(*command[:-1], tmp_path / place, "--force", saying="overlaps the source")
    assert snapshot(tmp_path) == before


def test_a_link_to_the_source_is_refused(command, source, out):
    out.mkdir()
    (out / "checkpoint").symlink_to(source / "checkpoint")
    fails(*command, "--force", saying="overlaps the source")


def test_a_whole_output_is_replaced_only_with_force(command, out):
    cli(*command)
    fails(*command, saying=["the output exists", "--force"])


def test_force_does_not_replace_a_training_folder(command, out):
    cli(*command)
    saved = naive.rank_file(out, 0)
    shutil.copy(saved, saved.with_name(saved.name.replace("1_10", "1_20")))
    fails(*command, "--force", saying="like a training folder")
