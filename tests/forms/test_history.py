"""Which save a command reads, in a run of several launches."""

import os
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stratckpt
from stratckpt import Reading, StratckptError
from stratckpt.forms.history import History, job_of
from stratckpt.forms.registry import form_of_checkpoint
from stratckpt.storage.local import LocalStore
from stratckpt.storage.location import locate
from tests import naive
from tests.forms.support import counters, launch, save_iteration, save_ranks, value_of
from tests.naive import Cut, counting
from tests.support import cli, fails, report

pytestmark = pytest.mark.filterwarnings("ignore::stratckpt.StratckptWarning")
both_forms = pytest.mark.parametrize("save", [save_ranks, save_iteration])


def line_of(run, *also):
    history = History(locate(run), Reading(), map(locate, also))
    return [save.global_step for save in history.candidates()]


def test_a_resumed_job_numbers_its_files_afresh(tmp_path):
    for step in (20, 100):
        save_ranks(tmp_path, step)
    save_ranks(tmp_path, 120, restart=1, named=20)
    assert [value_of(tmp_path, step=step) for step in (None, 20, 120, "1_100")] == [
        120,
        20,
        120,
        100,
    ]
    with pytest.raises(StratckptError, match=r"several launches(.|\n)*step=120.*step=20"):
        value_of(tmp_path, step="1_20")


def test_a_number_is_not_a_name_where_saves_count_their_steps(tmp_path):
    save_ranks(tmp_path, 120, named=20)
    save_ranks(tmp_path, 140, named=40)
    fails("show", tmp_path, "--step", 20, saying=["no step 20", "global steps are 140, 120"])


@both_forms
def test_a_larger_batch_lowers_the_global_step(save, tmp_path):
    save(tmp_path, 100)
    save(tmp_path, 200)
    save(tmp_path, 150, batch=16, **({"restart": 1} if save is save_ranks else {}))
    assert line_of(tmp_path) == [150, 200, 100]


def test_the_fused_optimizer_counts_from_minus_one(tmp_path):
    for path in save_ranks(tmp_path, 100):
        naive.edit(path, lambda held: held.update(global_step=np.array([99], "<i4")))
    assert line_of(tmp_path) == [100]


@pytest.mark.parametrize("step", [50, 150])
def test_the_furthest_of_two_forms_is_read(step, tmp_path):
    save_ranks(tmp_path, 100)
    save_iteration(tmp_path, step)
    assert value_of(tmp_path) == max(step, 100)


def test_a_new_prefix_is_a_later_launch(tmp_path):
    save_ranks(tmp_path, 100, prefix="z")
    save_ranks(tmp_path, 120, prefix="a", named=20)
    assert line_of(tmp_path) == [120, 100]


@both_forms
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 200)])
def test_a_save_that_is_cut_short_is_passed_over(save, harm, tmp_path):
    save(tmp_path, 100)
    harm(save(tmp_path, 200)[-1])
    with pytest.warns(stratckpt.StratckptWarning, match="200 .*using global step 100"):
        assert value_of(tmp_path) == 100
    steps = report("show-steps", "show", tmp_path, "--steps")["steps"]
    assert [(x["global_step"], x["whole"], x["taken"]) for x in steps] == [
        (200, False, False),
        (100, True, True),
    ]


def test_nothing_saved_is_no_error_but_saves_that_all_lack_ranks_are(tmp_path):
    assert line_of(tmp_path / "absent") == line_of(tmp_path) == []
    save_ranks(tmp_path, 100)[1].unlink()
    assert line_of(tmp_path) == []
    save_ranks(tmp_path, 200)[1].unlink()
    with pytest.raises(StratckptError, match="none of its saves is whole"):
        line_of(tmp_path)


def test_a_launch_whose_ranks_are_out_of_sight_is_not_gone_back_past(tmp_path):
    save_ranks(launch(tmp_path, 1), 100)
    second = launch(tmp_path, 2, 100)
    for step in (200, 300, 400):
        save_ranks(second, step)
    shutil.rmtree(second / "checkpoint/rank_1")
    with pytest.raises(StratckptError, match="none of its saves is whole"):
        line_of(tmp_path)


def test_two_abandoned_saves_of_one_step_are_both_named(tmp_path):
    save_ranks(first := launch(tmp_path, 1), 100)
    save_ranks(first, 200)
    save_ranks(launch(tmp_path, 2, 100, is_rollback=True), 200, -200)
    launch(tmp_path, 3, 100, is_rollback=True)
    fails("show", tmp_path, "--step", 200, saying=["launch_0001/", "launch_0002/"])


def test_the_tracker_says_what_is_finished(tmp_path):
    save_iteration(tmp_path, 100, is_tracked=False)
    with pytest.raises(StratckptError, match="no save is known to have finished"):
        line_of(tmp_path)
    save_iteration(tmp_path, 200)
    save_iteration(tmp_path, 300, is_tracked=False)
    assert (line_of(tmp_path), value_of(tmp_path, step=300)) == ([200, 100], 300)
    own = launch(tmp_path, 1, 200)
    for step in (400, 500):
        save_iteration(own, step)
    (own / "checkpoint/latest_checkpointed_iteration.txt").write_text("")
    assert line_of(tmp_path) == [400, 200, 100]


def test_a_launch_that_is_behind_is_a_fork_until_it_overtakes_or_is_chosen(tmp_path):
    for step in (100, 200, 300):
        save_ranks(tmp_path, step)
    save_ranks(tmp_path, 200, -200, restart=1)
    fails("show", tmp_path, saying="give --step 200 or --step 300")
    fails("show", tmp_path, "--step", 200, saying="--step checkpoint/m_1-1_200 or")
    assert value_of(tmp_path, step="checkpoint/m_1-1_200") == -200
    assert not any(one.taken for one in stratckpt.list_steps(tmp_path))
    launch(tmp_path, 1, 300, is_rollback=True)
    assert [value_of(tmp_path, step=step) for step in (None, 200)] == [300, 200]
    shutil.rmtree(tmp_path / "launch_0001")
    save_ranks(tmp_path, 350, restart=1)
    assert (line_of(tmp_path), value_of(tmp_path, step=200)) == ([350, 200, 100], -200)


def test_a_job_that_shrinks_leaves_ranks_and_strategies_behind(tmp_path):
    save_ranks(tmp_path, 100, ranks=4)
    save_ranks(tmp_path, 200, restart=1, named=100)
    assert value_of(tmp_path) == 200
    assert stratckpt.list_steps(tmp_path)[0].reason == ""
    fails("show", tmp_path, "--step", 100, saying=["overwritten its strategy", "--strategy"])


def test_a_lost_stage_is_not_taken_for_an_earlier_launchs_ranks(tmp_path):
    cut = Cut((2,), (0, -1))
    tensors = {"a": counting(8, 4), "b": counting(8, 4)}
    run = naive.save_run(tmp_path / "run", tensors, {"a": cut}, {"b": cut})
    cli("reshard", run, "--as", "safetensors", "-o", tmp_path / "out")
    for rank in (2, 3):
        shutil.rmtree(tmp_path / f"out/checkpoint/rank_{rank}")
    with pytest.raises(StratckptError, match="missing ranks 2-3"):
        stratckpt.open(tmp_path / "out")


def test_a_job_that_grows_numbers_its_new_ranks_from_zero(tmp_path):
    save_ranks(tmp_path, 100)
    save_ranks(tmp_path, 200, ranks=4, restart=[1, 1, 0, 0], named=100)
    assert value_of(tmp_path) == 200
    assert [one.global_step for one in stratckpt.list_steps(tmp_path)] == [200, 100]


def test_another_launchs_strategy_does_not_pass_by_its_shapes(tmp_path):
    whole = counting(4, 4)
    for step, ending, cuts in ((1, "", (0, 1)), (2, "_1", (1, 0))):
        stage = {"w": Cut((2, 2), cuts)}
        for folder in ("strategy", f"own{step}"):
            naive.save_strategy(tmp_path / folder / "merged.ckpt", stage)
        for rank, held in enumerate(naive.slices({"w": whole}, stage)):
            name = f"checkpoint/rank_{rank}/m_rank_{rank}{ending}-1_1.ckpt"
            naive.save(tmp_path / name, held | counters(step))
    fails("show", tmp_path, "--step", 1, saying="overwritten its strategy")
    for reading in Reading(), Reading(step=1, strategy=tmp_path / "own1"):
        assert np.array_equal(stratckpt.open(tmp_path, reading=reading)["w"], whole)


@both_forms
def test_a_rollback_abandons_later_saves_until_one_is_named(save, tmp_path):
    first = launch(tmp_path, 1)
    for step in (100, 200, 300):
        save(first, step)
    second = launch(tmp_path, 2, 100, is_rollback=True)
    assert line_of(tmp_path) == [100]
    save(second, 200, -200)
    launch(tmp_path, 3, 200)
    assert (line_of(tmp_path), value_of(tmp_path, step=200)) == ([200, 100], -200)
    launch(tmp_path, 4, 300, is_rollback=True)
    assert (line_of(tmp_path), value_of(tmp_path, step=200)) == ([300, 200, 100], 200)


def test_a_launch_that_never_saved_hides_nothing(tmp_path):
    save_ranks(first := launch(tmp_path, 1), 100)
    second = launch(tmp_path, 2, 100)
    save_ranks(first, 200)
    assert line_of(tmp_path) == [200, 100]
    save_ranks(second, 150)
    assert line_of(tmp_path) == [150, 100]


def test_a_copy_stands_in_for_its_original(tmp_path):
    paths = save_ranks(launch(tmp_path, 1, has_job=False), 100)
    launch(tmp_path, 2, 100, copies=True)
    rows = stratckpt.list_steps(tmp_path)
    assert [(one.copy, one.taken) for one in rows] == [(False, True), (True, False)]
    assert value_of(tmp_path, step=100) == 100
    for path in paths:
        path.unlink()
    assert value_of(tmp_path) == value_of(tmp_path, step=100) == 100


def test_other_places_mirror_a_run_or_come_before_it(tmp_path):
    run, mirror, old = tmp_path / "run", tmp_path / "mirror", tmp_path / "old"
    save_ranks(old, 50)
    assert line_of(run, old) == [50]
    [found] = History(locate(run), Reading(), [locate(old)]).candidates()
    assert value_of(run, step=found.name) == 50
    first = launch(run, 1)
    for step in (100, 200):
        save_ranks(first, step)
    save_ranks(launch(run, 2, 100, is_rollback=True), 150)
    shutil.copytree(run, mirror)
    shutil.rmtree(run / "launch_0002/checkpoint")
    assert line_of(run, mirror) == [150, 100, 100]
    assert line_of(tmp_path / "wiped", mirror) == [150, 100]


@settings(max_examples=12, deadline=None)
@given(data=st.data())
def test_the_line_is_what_training_went_through(data, tmp_path_factory):
    """Each save's value is unique, and `ancestry` has the values that led up to it."""
    run, ancestry, line = tmp_path_factory.mktemp("run"), {}, []
    for number in range(1, data.draw(st.integers(2, 4)) + 1):
        is_rollback = bool(line) and data.draw(st.booleans())
        if is_rollback:
            step = data.draw(st.sampled_from(sorted({step for step, _ in ancestry})))
            on_line = [one for one in line if one[0] == step]
            if len(rivals := on_line or [one for one in ancestry if one[0] == step]) > 1:
                return
            line = ancestry[rivals[0]]
        folder = launch(run, number, line[0][0] if line else None, is_rollback=is_rollback)
        save = data.draw(st.sampled_from([save_ranks, save_iteration]))
        for is_killed in [False] * data.draw(st.integers(0, 2)) + [True] * data.draw(st.booleans()):
            step, value = (line[0][0] if line else 0) + 10, len(ancestry) + 1
            paths = save(folder, step, value)
            if is_killed:
                os.truncate(paths[-1], 20)
            else:
                line = ancestry[step, value] = [(step, value), *line]
        history = History.of(locate(run), Reading())
        found = [(x.global_step, value_of(run, step=x.name)) for x in history.candidates()]
        assert found == line


@both_forms
def test_old_saves_are_not_read_for_the_newest_and_only_glanced_at_for_a_list(
    save, tmp_path, monkeypatch
):
    first = launch(tmp_path, 1)
    old = [save(first, step) for step in range(1, 21)]
    second = launch(tmp_path, 2, 20)
    newest = [save(second, step) for step in (21, 22)][-1]
    opened, real = Counter(), LocalStore.open
    monkeypatch.setattr(LocalStore, "open", lambda *args: opened.update([args[1]]) or real(*args))
    assert value_of(tmp_path) == 22
    assert {str(path) for path in opened if path.suffix == ".safetensors"} == set(map(str, newest))
    monkeypatch.undo()
    os.truncate(old[1][-1], 99)
    rows = stratckpt.list_steps(tmp_path)
    assert [(x.global_step, x.whole) for x in rows] == [(n, n != 2) for n in range(22, 0, -1)]


def test_a_saves_own_job_is_found_in_or_beside_its_run(tmp_path):
    def found(run, **reading):
        path = job_of(locate(run), Reading(**reading))
        return path and path.public

    run = tmp_path / "out"
    save_ranks(run, 100)
    (tmp_path / "other.yaml").write_text("parallel_config: {data_parallel: 2}\n")
    (tmp_path / "compose.yaml").write_text("services: [")
    assert found(run) is None
    (tmp_path / "mine.yaml").write_text("parallel_config: {data_parallel: 2}\noutput_dir: ./out\n")
    assert found(run) == found(run / "checkpoint") == tmp_path / "mine.yaml"
    save_ranks(run, 200, restart=1)
    assert found(run, step=100) is None
    save_ranks(own := launch(run, 1, 200), 300)
    assert (found(run), found(run, step=200)) == (own / "job.yaml", tmp_path / "mine.yaml")


@both_forms
def test_a_form_says_whether_a_trainer_would_load_a_save(save, tmp_path):
    def why_not(step, load_path=tmp_path / "checkpoint"):
        history = History.of(locate(tmp_path), Reading())
        checkpoint = history.open(history.at(step))
        return form_of_checkpoint(checkpoint).why_not_loaded(locate(load_path), checkpoint)

    save(tmp_path, 100)
    save(tmp_path, 200)
    assert why_not(200) is None
    assert "200" in why_not(100)
    assert "it loads" in why_not(200, tmp_path / "elsewhere")
