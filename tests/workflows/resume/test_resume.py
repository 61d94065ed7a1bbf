"""`stratckpt resume`, around a stand-in for the trainers."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

import stratckpt
from stratckpt.checkpoint.checks import finite
from stratckpt.storage.location import Location
from stratckpt.workflows.resume import starting
from tests.storage.conftest import bucket, proxy, servers  # noqa: F401
from tests.support import PROGRAM, cli, fails, report, snapshot
from tests.workflows.resume.trainer import (
    BATCH,
    JOBS,
    MODEL,
    Launch,
    State,
    poison,
    read_yaml,
    whole_model,
    write_job,
)

each_kind = pytest.mark.parametrize("kind", JOBS)
each_trainer = pytest.mark.parametrize("kind", ["ranks", "pynative"])
LINE = "resume", "job.yaml", "--devices"
OUTPUT = Path("output")


@pytest.fixture
def trained(restart):
    """A run of rank folders, with saves at steps 2 and 4. Gives their states."""
    write_job("ranks")
    launch = restart(4)
    return launch.train(2), launch.train(2)


@each_kind
def test_a_run_goes_through_launches_as_if_unbroken(kind, restart):
    text = write_job(kind).read_text()
    first = report("resume", *LINE, 4)
    assert (first["global_step"], first["resharded"]) == (None, False)
    for number, (devices, is_copied) in enumerate([(4, False), (4, False), (2, True), (8, True)]):
        found = report("resume", *LINE, devices)
        assert (found["global_step"] or 0, found["resharded"]) == (2 * number, is_copied)
        assert Path(found["job"]).with_name("start").exists() == is_copied
        assert restart(devices).train(2) == State().after(2 * number + 2)
    assert Path("job.yaml").read_text() == text
    assert {path.name for path in Path().iterdir()} == {"job.yaml", "output"}


def test_repeating_changes_nothing_until_the_launch_saves(trained, restart):
    launch = restart(2)
    before = snapshot(OUTPUT)
    assert report("resume", *LINE, 2)["was_prepared"]
    Path("job.yaml").write_text("# A remark.\n" + Path("job.yaml").read_text())
    assert restart(2).path == launch.path and snapshot(OUTPUT) == before
    launch.train(1, killed=True)
    again = restart(2)  # In the same folder, it would write over that half of a save.
    assert again.path != launch.path and again.state == trained[1]
    assert again.job["load_checkpoint"] == launch.job["load_checkpoint"]


def test_nodes_at_once_get_one_launch(trained):
    nodes = [subprocess.Popen([*PROGRAM, *LINE, "2"], stdout=subprocess.PIPE) for _ in range(3)]
    [printed] = {node.communicate()[0] for node in nodes}
    assert [node.returncode for node in nodes] == [0] * 3
    assert printed.decode() == f"{OUTPUT.resolve()}/launch_0002/job.yaml\n"
    assert sorted(path.name for path in OUTPUT.iterdir()) == ["launch_0001", "launch_0002"]


@pytest.mark.parametrize(
    ("name", "devices"), [("job.yaml", 2), ("launch.json", 4), ("launch.json", 8)]
)
def test_a_killed_command_leaves_nothing_in_the_way(name, devices, trained, restart, monkeypatch):
    write = Location.write

    def dying(path, *arguments, **options):
        if (path.parent.name, path.name) == ("launch_0002", name):
            raise KeyboardInterrupt
        write(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Location, "write", dying)
        stratckpt.resume("job.yaml", 2)
    launch = restart(devices)
    assert launch.state == trained[1] and "launch_0002" in launch.path
    assert Path(launch.path).with_name("start").exists() == (devices != 4)


@pytest.mark.parametrize("devices", [4, 2])
def test_a_nan_sends_the_launch_back(devices, trained, restart, monkeypatch):
    for path in OUTPUT.glob("*/checkpoint/rank_*/*-1_4.safetensors"):
        poison(path)
    scanned = []

    def counting(source, *rest):
        scanned.append(source)
        return finite.first_non_finite(source, *rest)

    monkeypatch.setattr(starting, "first_non_finite", counting)
    assert "global step 4 is not finite" in cli(*LINE, devices).said
    assert len(scanned) == (2 if devices == 4 else 0)  # A reshard looks as it copies.
    assert restart(devices).state == trained[0]
    fails(*LINE, devices, "--step", 4, saying=["NaN", "--accept DAT005"])


def test_a_nan_that_appears_in_a_prepared_save_is_seen(trained, restart):
    restart(4)
    for path in OUTPUT.glob("*/checkpoint/rank_*/*-1_4.safetensors"):
        poison(path)
    assert restart(4).state == trained[0]


def test_a_run_that_has_been_further_is_not_started_afresh(trained, restart):
    saves = list(OUTPUT.glob("*/checkpoint/rank_*/*.safetensors"))
    restart(4)
    for path in saves:
        poison(path)
    fails(*LINE, 4, saying="no save is finite")
    shutil.rmtree(OUTPUT / "launch_0001/checkpoint")
    fails(*LINE, 4, saying="went on from global step 4, but no save is left")


def test_saves_whose_ranks_are_out_of_sight_are_refused(trained):
    for rank in (1, 3):
        shutil.rmtree(OUTPUT / f"launch_0001/checkpoint/rank_{rank}")
    fails(*LINE, 4, saying="none of its saves is whole")


def test_saves_without_a_record_are_not_written_over(trained):
    (OUTPUT / "launch_0001/launch.json").unlink()
    fails(*LINE, 4, saying="holds saves, but no launch.json")


@each_trainer
def test_a_rollback_and_a_skip_are_remembered(kind, restart):
    write_job(kind)
    launch = restart(4)
    good, _, _ = (launch.train(2) for _ in range(3))
    expected = good.skipping(3)
    for options in (["--step", 2, "--skip-batches", 3], ["--skip-batches", 3], []):
        assert restart(4, *options).state == expected
    for devices in (2, 2, 8):
        expected = expected.after(1)
        assert restart(devices).train(1) == expected
    assert restart(8, "--skip-batches", 1).state == expected.skipping(1)
    assert report("resume", *LINE, 8)["skipped_batches"] == 4
    assert restart(8, "--skip-batches", 0).state == expected


def test_a_plain_reshard_keeps_a_skip(trained, restart, fixed_models):
    saved = restart(4, "--skip-batches", 3).train(2)
    shutil.rmtree(OUTPUT / "launch_0001")
    cli("reshard", OUTPUT, "--dp", 1, "-o", "moved")
    assert Launch("moved/job.yaml", 2, fixed_models).state == saved


def test_going_back_past_a_skip_is_not_done_unasked(trained, restart):
    restart(4, "--skip-batches", 3)
    for path in OUTPUT.glob("*/checkpoint/rank_*/*-1_4.safetensors"):
        poison(path)
    fails(*LINE, 4, saying=["before global step 4", "skipped there (3)", "FIT007"])
    assert restart(4, "--step", 2).state == trained[0]


def test_the_jobs_own_skip_counts_once(restart):
    write_job("ranks", data_skip_steps=5)
    assert restart(2).train(2) == State().skipping(5).after(2)
    assert restart(4).train(2) == State().skipping(5).after(4)
    write_job("ranks", data_skip_steps=20)
    fails(*LINE, 4, saying=["data_skip_steps", "--skip-batches N"])


@each_trainer
def test_a_new_batch_is_remembered_with_its_schedule(kind, restart):
    write_job(kind)
    saved = restart(4).train(4)
    for options in (["--new-batch", 16], []):
        launch = restart(2, *options)
        assert (launch.batch, launch.state) == (16, saved._replace(step=2))
    saved = launch.train(1)
    launch = restart(8)
    assert (launch.batch, launch.state) == (16, saved)
    assert 500 in (
        *launch.job.get("training", {}).values(),
        *launch.job.get("lr_schedule", {}).values(),
    )


@each_trainer
def test_a_skip_covers_the_same_data_under_a_new_batch(kind, restart):
    write_job(kind)
    saved = restart(4).train(4)
    restart(4, "--skip-batches", 3)
    for options in (["--new-batch", 4], []):
        assert restart(2, *options).state == saved.skipping(3)._replace(step=8)


def test_a_job_of_several_epochs_keeps_the_sink_mode_that_it_was_given(restart):
    runner = {"batch_size": 4, "sink_mode": False, "epochs": 3}
    write_job("ranks", runner_config=runner)
    restart(4).train(2)
    saved = (sunk := restart(4)).train(2)
    assert sunk.job["runner_config"]["sink_mode"]
    launch = restart(1)
    assert (launch.state, launch.job["runner_config"]["sink_mode"]) == (saved, True)


def test_the_yaml_in_git_stands_for_the_one_that_was_launched(trained, restart, fixed_models):
    saved = restart(2).train(2)
    cli("reshard", OUTPUT, "--config", "job.yaml", "--devices", 4, "-o", "moved")
    assert Launch(Path("moved/job.yaml"), 4, fixed_models).state == saved


def test_validate_takes_a_resharded_launch_for_one_that_resumes(trained, restart):
    launch = restart(2)
    cli("validate", launch.path, "--resumes", OUTPUT)
    launch.train(2)
    assert "FIT013" in cli("validate", launch.path, "--resumes", OUTPUT, code=1).said


def test_names_that_wrap_around_within_an_epoch_are_ordered_by_their_counters(restart):
    write_job("ranks")
    launch = restart(4)
    saved = [launch.train(2) for _ in range(3)][-1]
    for old, new in (("1_2", "3_6"), ("1_4", "3_2"), ("1_6", "3_4")):
        for path in launch.saves.glob(f"*/*-{old}.*"):
            path.rename(str(path).replace(old, new))
    for path in launch.saves.glob("*/meta.json"):
        path.unlink()
    assert restart(4).state == saved


def test_no_setting_names_the_counts_that_work(trained):
    before = snapshot(OUTPUT)
    fails(*LINE, 3, saying=["no setting fits 3 devices", "--devices 2 or --devices 4"])
    assert snapshot(OUTPUT) == before


def test_edits_of_the_job(trained, restart):
    schedule = JOBS["ranks"]["lr_schedule"] | {"total_steps": 2000}
    write_job("ranks", lr_schedule=schedule, parallel_config={"data_parallel": 4})
    launch = restart(4)
    assert (launch.state, launch.batch) == (trained[1], BATCH)
    assert (launch.job["lr_schedule"], launch.job["parallel_config"]["data_parallel"]) == (
        schedule,
        4,
    )

    write_job("ranks", runner_config={"batch_size": 16})
    fails(*LINE, 4, saying="--new-batch 32 or --new-batch 8")
    assert restart(4, "--new-batch", 8).batch == restart(2).batch == BATCH

    write_job("ranks", model={"model_config": MODEL | {"rope_theta": 5.0}})
    fails(*LINE, 4, saying=["rope_theta", "--accept FIT003"])
    assert restart(4, "--accept", "FIT003").state == restart(2).state == trained[1]


def test_an_edit_of_a_base_does_not_reach_an_earlier_launch(restart):
    write_job("ranks", "base.yaml")
    Path("job.yaml").write_text("base_config: base.yaml\n")
    restart(4).train(2)
    write_job("ranks", "base.yaml", model={"model_config": MODEL | {"rope_theta": 5.0}})
    fails(*LINE, 4, saying="rope_theta")


@each_kind
def test_it_takes_over_a_run_that_was_launched_by_hand(kind, restart, fixed_models):
    saved = Launch(write_job(kind), 4, fixed_models).train(2)
    assert not report("resume", *LINE, 4, "--dry-run")["resharded"]
    if kind == "pynative":
        write_job(kind, parallelism={"tensor_parallel": 1})
    else:
        write_job(kind, parallel_config={"data_parallel": 2})
    assert restart(2).state == saved


def test_it_follows_the_job_to_another_form(trained, restart):
    write_job("checkpoint2")
    launch = restart(4)
    assert (launch.kind, launch.state) == ("checkpoint2", trained[1])


def test_one_device_does_not_start_to_sink_for_the_loaders_sake(restart):
    """Rank folders of safetensors load only with `use_parallel`, whose compiler needs sinking."""
    runner = {"batch_size": BATCH, "sink_mode": False}
    write_job(
        "ranks", use_parallel=False, parallel_config={"data_parallel": 1}, runner_config=runner
    )
    for _ in range(2):
        saved = restart(1).train(2)
    launch = restart(1)
    assert (launch.state, launch.job["runner_config"]) == (saved, runner)
    assert launch.job["use_parallel"]
    assert launch.job["parallel"]["parallel_mode"] == "MANUAL_PARALLEL"
    cli("reshard", "output", "--dp", 2, "-o", "two")
    assert read_yaml("two/job.yaml")["parallel"]["parallel_mode"] == 1


def test_it_follows_the_job_to_the_other_trainer(trained, restart):
    restart(4, "--skip-batches", 2)
    cli("reshard", "job.yaml", "--trainer", "pynative", "-o", "new.yaml")
    shutil.move("new.yaml", "job.yaml")
    launch = restart(4)
    assert (launch.kind, launch.state) == ("pynative", trained[1].skipping(2))
    saved = launch.train(2)
    write_job("ranks")
    assert restart(2).state == saved


def test_launches_in_the_checkpoint_folder_are_the_runs(trained, restart):
    cli("reshard", "job.yaml", "--trainer", "pynative", "-o", "new.yaml")
    job = read_yaml("new.yaml")
    job["checkpoint"]["save_path"] = "output/checkpoint"
    Path("job.yaml").write_text(yaml.safe_dump(job))
    launch = restart(4)
    assert launch.state == trained[1] and "output/checkpoint/launch_0002" in launch.path
    launch.train(1)
    saved = launch.train(1)
    [taken] = [
        row
        for row in cli("show", OUTPUT, "--steps", "--format", "json").json["steps"]
        if row["taken"]
    ]
    assert taken["global_step"] == saved.step
    cli("prune", OUTPUT, "--keep-last", 1, "--yes")
    assert len(list(OUTPUT.glob("checkpoint/launch_*/checkpoint/iteration_*"))) == 1
    write_job("ranks")
    assert restart(2).state == saved


def test_validate_takes_the_launches_for_one_run(trained):
    [finding] = stratckpt.validate(OUTPUT, devices=16).findings
    assert finding.code == "LAY009" and "launch_0001/strategy" in finding.file
    assert stratckpt.validate(OUTPUT, deep=True).ok


def test_another_place_is_searched_and_not_forgotten(trained, restart):
    OUTPUT.rename("mirror")
    fails(*LINE, 4, "--from", "miror", saying="--from names no such folder")
    launch = restart(4, "--from", "mirror")
    assert launch.state == trained[1] and "launch_0002" in launch.path
    assert restart(2).state == trained[1]
    shutil.rmtree("mirror")
    assert restart(8).state == trained[1]


def test_a_save_in_a_bucket_is_copied_although_it_fits(bucket, restart):  # noqa: F811
    write_job("checkpoint2")
    options = "--from", f"{bucket.url}/run"
    saved = restart(2, *options).train(2)
    bucket.upload(OUTPUT, "run")
    shutil.rmtree(OUTPUT)
    launch = restart(2, *options)
    assert launch.state == saved and "launch_0002/start" in launch.job["checkpoint"]["load_path"]
    assert restart(2, *options).path == restart(2).path == launch.path
    assert launch.train(2) == restart(2, *options).state


def test_a_job_that_resumes_from_its_own_folder_can_start(restart):
    write_job("ranks", load_checkpoint="output/checkpoint", resume_training=True)
    assert restart(4).train(2) == State().after(2)
    assert restart(4).state == State().after(2)


@pytest.mark.parametrize(("resumes", "index"), [(True, 1), ("tiny_rank_0-1_2.safetensors", 0)])
def test_a_job_that_resumes_from_another_run_does(resumes, index, trained, restart):
    OUTPUT.rename("old")
    write_job("ranks", load_checkpoint="old/launch_0001/checkpoint", resume_training=resumes)
    assert restart(4).state == restart(2).state == trained[index]
    assert restart(2).train(1) == restart(2).state


@pytest.mark.parametrize("kind", ["ranks", "checkpoint2"])
def test_pretrained_weights_are_cut_for_the_first_launch(kind, restart):
    whole = whole_model("whole.safetensors")
    cli(
        "reshard",
        whole,
        "--to",
        write_job(kind),
        "--fused-fixed",
        "*",
        "--no-optimizer",
        "-o",
        "base",
    )
    loading = {"checkpoint": {"load_path": "base/checkpoint", "no_load_optim": True}}
    if kind == "ranks":
        loading = {"load_checkpoint": "base/checkpoint", "resume_training": False}
    write_job(kind, **loading)
    assert [report("resume", *LINE, n)["resharded"] for n in (4, 1)] == [False, True]
    launch = restart(1)
    assert launch.state == State() and "launch_0002/start" in yaml.safe_dump(launch.job, width=999)
    assert launch.train(2) == restart(2).state


def test_pretrained_weights_of_other_degrees_are_cut_for_the_jobs_own(trained, restart):
    OUTPUT.rename("old")
    degrees = {"data_parallel": 4}
    write_job("ranks", load_checkpoint="old/launch_0001/checkpoint", parallel_config=degrees)
    assert restart(4).state == State(value=trained[1].value)


def test_missing_pretrained_weights_are_refused():
    write_job("pynative", checkpoint={"save_path": "output", "load_path": "absent"})
    fails(*LINE, 4, saying="to start from")


def test_every_folder_that_the_job_saves_in_becomes_the_launchs():
    saver = {"type": "CheckpointMonitor", "directory": "elsewhere"}
    write_job("checkpoint2", checkpoint={"save_path": "elsewhere"}, callbacks=[saver])
    path = stratckpt.resume("job.yaml", 4).job
    assert "elsewhere" not in path.read_text()
    assert read_yaml(path)["checkpoint"]["save_path"] == str(path.parent / "checkpoint")


def test_a_dry_run_writes_nothing(trained):
    poison(next(OUTPUT.glob("*/checkpoint/rank_0/*-1_4.safetensors")))
    before = snapshot(OUTPUT)
    planned = report("resume", *LINE, 2, "--dry-run")
    assert (planned["global_step"], planned["resharded"]) == (2, True)
    assert snapshot(OUTPUT) == before and not (OUTPUT / "launch_0002").exists()


def test_a_relative_folder_is_not_taken_for_a_new_run_elsewhere(trained, monkeypatch):
    Path("other").mkdir()
    monkeypatch.chdir("other")
    fails("resume", "../job.yaml", "--devices", 4, saying="has this job's launches")


@pytest.mark.parametrize(
    ("kind", "sections", "options", "saying"),
    [
        ("ranks", {}, ["--step", 2], "no step 2"),
        ("ranks", {}, ["--skip-batches", -1], "--skip-batches is -1"),
        ("ranks", {"run_mode": "predict"}, [], "does not train"),
        ("ranks", {"output_dir": "job.yaml"}, [], "is not a folder"),
        (
            "ranks",
            {"train_dataset": {"data_loader": {"streaming": True}}},
            ["--skip-batches", 1],
            "streaming",
        ),
        ("pynative", {"checkpoint": {}}, [], "checkpoint.save_path"),
        ("pynative", {}, ["--skip-batches", 1], "skips data only on a resume"),
    ],
)
def test_refusals(kind, sections, options, saying):
    write_job(kind, **sections)
    fails(*LINE, 4, *options, saying=saying)
