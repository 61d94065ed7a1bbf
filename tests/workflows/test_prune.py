"""`prune` removes what is not wanted, and nothing that a run needs."""

import itertools
import os
import shutil

import numpy as np
import pytest

import stratckpt
from tests import saboteur
from tests.forms.support import launch, save_iteration, save_ranks, value_of
from tests.storage.conftest import bucket, proxy, servers  # noqa: F401
from tests.support import cli, fails, report, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::stratckpt.StratckptWarning")
both_forms = pytest.mark.parametrize("save", [save_ranks, save_iteration])


def left(run, **options):
    stratckpt.prune(run, yes=True, **options)
    return [(x.global_step, "copy") if x.copy else x.global_step for x in stratckpt.list_steps(run)]


def rolled_back(run, save):
    """100, 200 and an abandoned 300; then from a copy of 200, 250; then from 250 in place, 400."""
    first = launch(run, 1, has_job=False)
    for step in (100, 200, 300):
        save(first, step)
    save(launch(run, 2, 200, is_rollback=True, copies=True), 250)
    save(launch(run, 3, 250), 400)
    return run


@both_forms
def test_saves_are_thinned_across_launches(save, tmp_path):
    run = rolled_back(tmp_path, save)
    before = snapshot(run)
    listed = report("prune", "prune", run, "--keep-last", 1)
    assert [x["global_step"] for x in listed["saves"] if x["kept"]] == [400, 250]
    assert "would remove 4 saves" in cli("prune", run, "--keep-last", 1).out
    assert snapshot(run) == before
    assert left(run) == [400, 250, 200, 100]
    assert not (run / "launch_0002/start").exists()
    assert left(run, keep_every=200) == [400, 250, 200]
    assert value_of(run, step=200) == value_of(run / "launch_0001") == 200
    assert left(run, keep_last=0) == [400, 250]


def test_the_copy_that_the_current_job_loads_is_spared_even_in_a_moved_run(tmp_path):
    run = tmp_path / "run"
    save_ranks(launch(run, 1, has_job=False), 100)
    save_ranks(launch(run, 2, 100, copies=True), 200)
    assert left(run.rename(tmp_path / "moved"), keep_last=1) == [200, (100, "copy")]


@both_forms
def test_the_newest_sound_save_and_one_being_written_are_spared(save, tmp_path):
    for step, value in ((100, 100), (200, 200), (300, np.nan), (400, np.inf)):
        save(tmp_path, step, value)
    options = {"is_tracked": False} if save is save_iteration else {}
    os.truncate(save(tmp_path, 500, **options)[-1], 30)
    assert left(tmp_path, keep_last=1) == [500, 400, 200]


def test_nothing_goes_unless_a_save_is_sound(tmp_path):
    for step in (100, 200):
        save_ranks(tmp_path, step, np.nan)
    assert left(tmp_path, keep_last=1) == [200, 100]


@both_forms
def test_only_a_saves_own_files_go(save, tmp_path):
    [path, *_] = save(tmp_path, 100)
    save(tmp_path, 200)
    for name in ("notes.txt", "best.pt"):
        path.with_name(name).write_text("mine")
    for _ in range(2):
        stratckpt.prune(tmp_path, keep_last=1, yes=True)
    assert not path.exists()
    assert [path.with_name(name).read_text() for name in ("notes.txt", "best.pt")] == ["mine"] * 2


def test_a_linked_save_is_not_followed(tmp_path):
    run = tmp_path / "run"
    folder = save_iteration(run, 100)[0].parent
    folder.symlink_to(folder.rename(tmp_path / "archive"))
    save_iteration(run, 200)
    assert left(run, keep_last=1) == [200, 100]


def test_the_launch_that_a_shared_strategy_is_of_stays_known(tmp_path):
    save_ranks(tmp_path, 100)
    save_ranks(tmp_path, 150, restart=1)
    save_ranks(tmp_path / "launch_0001", 250)
    launch(tmp_path, 1, 150)
    (tmp_path / "launch_0001/job.yaml").write_text("parallel_config: {data_parallel: 2}\n")
    assert left(tmp_path, keep_every=100) == [250, 150, 100]


def test_a_fork_a_part_of_a_run_and_bad_counts_are_refused(tmp_path):
    save_ranks(tmp_path, 200)
    save_ranks(tmp_path, 100, restart=1)
    fails("prune", tmp_path, "--yes", saying="rollback or a false start")
    save_ranks(launch(tmp_path, 1, 200, is_rollback=True), 300)
    for part in ("checkpoint", "launch_0001", "launch_0001/checkpoint"):
        fails("prune", tmp_path / part, saying="only a part of a run")
    fails("prune", tmp_path, "--keep-every", 0, saying="at least 1")


def test_a_kill_at_any_moment_leaves_every_save_whole_or_plainly_not(tmp_path):
    run = tmp_path / "run"
    save_ranks(first := launch(run, 1, has_job=False), 200)
    save_ranks(first, 300)
    save_iteration(launch(run, 2, 200, is_rollback=True), 250)
    save_iteration(launch(run, 3, 250, copies=True), 400)
    save_ranks(launch(run, 4, 400), 500)
    original = shutil.copytree(run, tmp_path / "original")
    expected = left(run, keep_every=200)
    assert expected == [500, 400, 200]
    for moment in itertools.count():
        shutil.rmtree(run)
        shutil.copytree(original, run)
        words = "prune", run, "--keep-every", 200, "--yes"
        if not saboteur.exit_code(saboteur.start(words, tmp_path / "log", saboteur.kill, moment)):
            break
        assert value_of(run) == 500
        for one in stratckpt.list_steps(run):
            assert one.abandoned or one.global_step != 300
            if one.whole:
                with stratckpt.open(run, reading=stratckpt.Reading(step=one.name)) as tensors:
                    assert (tensors["w"][7, 0], tensors["moments.w"][7, 0]) == (one.global_step, 1)
        stratckpt.prune(run, keep_every=200, yes=True)
        assert {path.stat().st_size > 0 for path in run.rglob("*.safetensors")} == {True}
        assert len([x for x in stratckpt.list_steps(run) if x.bytes]) == len(expected)
    assert moment > 15


def test_a_mirror_in_a_bucket_is_listed_and_pruned(tmp_path, bucket):  # noqa: F811
    url = bucket.upload(rolled_back(tmp_path, save_ranks), "run")
    assert value_of(url) == 400
    assert left(url, keep_every=200) == [400, 250, 200]
    assert not bucket.keys("run/launch_0002/start") + bucket.keys("run/.stratckpt-lock")
