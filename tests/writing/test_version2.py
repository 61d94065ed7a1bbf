"""What format version 2 wrote still opens whole, and the same command carries on with it."""

import json
import os
import shutil

import pytest

from tests import naive
from tests.support import DATA, RECORD, cli, fails, report, snapshot

OLD = DATA / "version2"
COMMANDS = json.loads((OLD / "commands.json").read_text())
UNFINISHED = [name for name in COMMANDS if name.startswith("unfinished")]
FINISHED = [name for name in COMMANDS if name not in UNFINISHED]


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Copies one output and its source. git keeps no times, which receipts know a file by."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(OLD / "source", "source")
    shutil.copy(OLD / "train.yaml", tmp_path)

    def copy(name):
        output = shutil.copytree(OLD / name, tmp_path / name)
        for receipt in output.glob(".stratckpt/receipts/*"):
            tickets = json.loads(receipt.read_text())[2]
            times = dict(map(int, ticket["stamp"].split()) for ticket in tickets)
            for path in output.rglob("*.safetensors"):
                os.utime(path, ns=(times[path.stat().st_size],) * 2)
        return output

    return copy


def command(name, *more):
    return *COMMANDS[name].split(), "-o", name, *more


def written_afresh(name, output):
    """At the same path, which job.yaml names."""
    shutil.rmtree(output)
    cli(*command(name))
    return snapshot(output)


@pytest.mark.parametrize("name", FINISHED)
def test_an_output_opens_whole(copy, name):
    cli("validate", "--deep", output := copy(name))
    if name == "huggingface":
        cli(*COMMANDS[name].split(), "-o", "today")
        cli("diff", "--values", "today", output)
    else:  # The order of fused rows comes from its record.
        (output / "job.yaml").unlink()
        cli("reshard", output, "--to", "train.yaml", "--as", "safetensors", "-o", "back")
        cli("diff", "--values", "source", "back")


@pytest.mark.parametrize("name", FINISHED)
def test_its_record_still_finds_a_changed_byte(copy, name):
    output = copy(name)
    path = output / min(json.loads((output / RECORD / "record.json").read_text())["files"])
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    assert "RUN011" in cli("validate", "--deep", output, code=1).out


@pytest.mark.parametrize("name", UNFINISHED)
def test_the_same_command_keeps_the_finished_rank(copy, name):
    output = copy(name)
    assert "RUN009" in cli("validate", output, code=1).out
    first, *others = report("reshard", *command(name))["ranks"]
    assert first["was_finished"] and others and not any(rank["was_finished"] for rank in others)
    cli("validate", "--deep", output)
    assert snapshot(output) == written_afresh(name, output)


def test_another_share_completes_it(copy):
    output = copy(name := "unfinished_safetensors")
    cli(*command(name, "--ranks", 1))
    assert snapshot(output) == written_afresh(name, output)


def test_the_same_command_begins_again_where_its_bytes_have_changed(copy):
    output = copy(name := "unfinished_cast")
    for path in output.rglob("part-*.json"):
        part = json.loads(path.read_text())
        part["identity"]["plan"]["stage 0"] = "other bytes"
        path.write_text(json.dumps(part))
    assert not any(rank["was_finished"] for rank in report("reshard", *command(name))["ranks"])
    assert snapshot(output) == written_afresh(name, output)


def test_another_command_is_refused(copy):
    copy(name := "unfinished_cast")
    fails(*command(name, "--dtype", "float16"), saying="another source, step, target or options")


def test_a_lost_rank_is_mended_and_the_job_is_left_alone(copy):
    whole = snapshot(output := copy("safetensors"))
    naive.rank_file(output, 1).unlink()
    cli(*command("safetensors", "--ranks", 1))
    assert snapshot(output) == whole


def test_force_keeps_a_copy_of_a_job_that_may_have_been_edited(copy):
    old = ((output := copy("ckpt")) / "job.yaml").read_text()
    assert "job.yaml.old" in cli(*command("ckpt", "--force")).said
    assert (output / RECORD / "job.yaml.old").read_text() == old
