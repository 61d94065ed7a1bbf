"""A skip of data outlasts a reshard."""

from pathlib import Path

import pytest

from tests.support import cli, fails
from tests.workflows.resume.trainer import Launch, read_yaml, write_job

OLD = {"load_checkpoint": "old/checkpoint", "resume_training": True}
OWN = {"load_checkpoint": "output/checkpoint", "resume_training": True}
KEYS = "data_skip_steps", "ignore_data_skip"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A folder with `old` at step 4, and `output` at step 10."""
    folder = tmp_path_factory.mktemp("runs")
    for name, steps in (("old", 4), ("output", 10)):
        job = write_job("ranks", folder / "job.yaml", output_dir=str(folder / name))
        Launch(job, 4, folder).train(steps)
    return folder


@pytest.fixture(autouse=True)
def in_runs(runs, monkeypatch):
    monkeypatch.chdir(runs)


def resharded(out, saved, *flags):
    write_job("ranks", **saved)
    cli("reshard", "output", "--config", "job.yaml", *flags, "-o", out)
    return read_yaml(Path(out) / "job.yaml")


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ({"data_skip_steps": 3}, (13, None)),
        (OLD | {"data_skip_steps": 7}, (13, None)),
        (OLD | {"data_skip_steps": 7, "data_skip_from_step": 1}, (13, None)),  # A stale note.
        (OWN | {"data_skip_steps": 7, "data_skip_from_step": 5}, (12, None)),
        (OLD | {"ignore_data_skip": True}, (6, None)),
        (OWN | {"ignore_data_skip": True, "data_skip_from_step": 10}, (None, True)),
        (OLD | {"data_skip_steps": 4}, (None, None)),
    ],
)
def test_the_data_goes_on_where_it_was(saved, expected, tmp_path):
    job = resharded(tmp_path, saved, "--dp", 1)
    assert tuple(job.get(key) or None for key in KEYS) == expected


def test_it_is_counted_in_the_new_batch(tmp_path):
    assert resharded(tmp_path, {"data_skip_steps": 3}, "--new-batch", 4)["data_skip_steps"] == 26


def test_the_new_job_may_name_another_place(tmp_path):
    new = write_job("ranks", tmp_path / "new.yaml", data_skip_steps=25)
    assert resharded(tmp_path / "out", {}, "--to", new)["data_skip_steps"] == 25


@pytest.mark.parametrize(
    ("saved", "saying"),
    [
        (OWN | {"data_skip_steps": 7}, "add `data_skip_from_step: STEP`"),
        (
            {"data_skip_steps": 3, "runner_config": {"batch_size": 4, "sink_size": 2}},
            "multiple of 16",
        ),
    ],
)
def test_a_place_that_cannot_be_kept_is_refused(saved, saying, tmp_path):
    write_job("ranks", **saved)
    fails("reshard", "output", "--config", "job.yaml", "--dp", 1, "-o", tmp_path, saying=saying)
