"""The restart script around MindFormers' real graph trainer, on one CPU.

STRATCKPT_ORACLE must be able to import MindFormers too. A launch takes about 30 s.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import ORACLE, SHARED, cli, needs_shared
from tests.workflows.resume.test_scripts import STAND_INS, run
from tests.workflows.resume.trainer import poison, read_yaml

pytestmark = [pytest.mark.oracle, needs_shared]
TRAINER = SHARED / "oracle" / "train_job.py"
MSRUN = f'for job; do :; done; exec "{ORACLE}" "{TRAINER}" "$job" > steps.jsonl 2> trainer.log'


def write_job(folder, *, preempted_after=None, **keys):
    """The sample job of 6 steps, saved every 2, and after a launch's last."""
    job = read_yaml(TRAINER.with_suffix(".yaml")) | {"load_ckpt_format": "safetensors"} | keys
    job["callbacks"][0]["save_checkpoint_steps"] = 2
    if preempted_after:
        job["callbacks"].append({"type": "TrainCallBack", "stop_step": preempted_after})
    (folder / "job.yaml").write_text(yaml.safe_dump(job))


def rows(text):
    """Each step's loss, gradient norm and learning rate, in all their digits."""
    return [json.loads(line) for line in text.splitlines()]


def by_hand(folder):
    command = [ORACLE, TRAINER, "job.yaml"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return rows(done.stdout)


def by_script(folder):
    code = run("sh", folder, STAND_INS | {"msrun": MSRUN}, DEVICES=1)
    assert code == 0, (folder / "trainer.log").read_text()[-4000:]
    return rows((folder / "steps.jsonl").read_text())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The output folder and the rows of a run that was never stopped."""
    folder = tmp_path_factory.mktemp("unbroken")
    write_job(folder)
    found = by_hand(folder)
    assert [row["step"] for row in found] == [1, 2, 3, 4, 5, 6]
    return folder / "output", found


def test_three_launches_have_the_losses_of_one(unbroken, tmp_path):
    write_job(tmp_path, preempted_after=2)
    assert [row for _ in range(3) for row in by_script(tmp_path)] == unbroken[1]


def test_a_nan_in_the_newest_save_is_trained_over(unbroken, tmp_path):
    shutil.copytree(unbroken[0], "output")
    [newest] = Path("output").glob("checkpoint/rank_0/*-1_6.safetensors")
    newest.chmod(0o644)
    poison(newest)
    write_job(tmp_path)
    assert by_script(tmp_path) == unbroken[1][4:]


def test_a_skip_outlasts_two_restarts(unbroken, tmp_path):
    (reference := tmp_path / "reference").mkdir()
    loading = {"load_checkpoint": str(unbroken[0] / "checkpoint"), "use_parallel": True}
    name = "tiny_rank_0-1_2.safetensors"
    write_job(reference, **loading, resume_training=name, data_skip_steps=3)
    expected = by_hand(reference)
    assert len(expected) == 3 and expected[0]["loss"] != unbroken[1][2]["loss"]

    shutil.copytree(unbroken[0], "output")
    # As Checkpoint 2.0, so that the first launch reshards and the others load in place.
    write_job(tmp_path, preempted_after=1, checkpoint={"prefix": "tiny"})
    cli("resume", "job.yaml", "--devices", 1, "--step", 2, "--skip-batches", 1)
    assert [row for _ in range(3) for row in by_script(tmp_path)] == expected


def test_a_new_batch_goes_on_at_the_same_learning_rate_from_either_form(tmp_path, monkeypatch):
    found = []
    for name, keys in (("ranks", {}), ("checkpoint2", {"checkpoint": {"prefix": "tiny"}})):
        (folder := tmp_path / name).mkdir()
        monkeypatch.chdir(folder)
        write_job(folder, **keys)
        by_hand(folder)
        cli("resume", "job.yaml", "--devices", 1, "--step", 4, "--new-batch", 4)
        found.append(by_script(folder))
    assert [row["step"] for row in found[0]] == [3] and found[0] == found[1]
