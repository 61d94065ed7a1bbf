"""What format version 1 wrote still opens, resumes and reports the same."""

import json
import os
import shutil

import pytest

from tests import naive
from tests.support import DATA, cli, fails, report, snapshot

OLD = DATA / "version1"
FORMS = ["ckpt", "safetensors", "unified", "checkpoint2"]
REPORTS = {
    "show": ["show", "ckpt"],
    "validate": ["validate", "unified", "groups.json"],
    "diff": ["diff", "source", "ckpt"],
    "diff-values": ["diff", "--values", "source", "checkpoint2"],
    "reshard": ["reshard", "source", "--mp", "4", "-o", "new", "--dry-run"],
    "infer-degrees": ["infer", "degrees", "source", "--devices", "4"],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(OLD, tmp_path / "old"))
    return tmp_path / "old"


def command(form, output, *more):
    return "reshard", "source", "--mp", "4", "--as", form, "-o", output, *more


def with_its_times(output):
    """git keeps no times, and version 1's receipts know a file by its size and time."""
    for receipt in (output / ".stratckpt" / "receipts").iterdir():
        paths = sorted(output.rglob(f"*_{receipt.name}-1*")) or sorted(
            output.rglob(f"*-{int(receipt.name):07d}-*")
        )
        for path, (_, time) in zip(paths, json.loads(receipt.read_text())["files"], strict=True):
            os.utime(path, ns=(time, time))
    return output


@pytest.mark.parametrize("form", FORMS)
def test_an_output_opens_whole(form):
    cli("validate", "--deep", "--strict", form)
    cli("diff", "--values", "source", form)


@pytest.mark.parametrize("form", FORMS)
def test_force_replaces_an_output_that_has_no_record(form, folder):
    fails(*command(form, form), saying="the output exists")
    (folder / form / "notes.txt").write_text("mine")
    for output in (form, "fresh"):
        cli("reshard", "source", "--mp", "1", "--as", form, "-o", output, "--force")
    assert snapshot(folder / form) == {**snapshot(folder / "fresh"), "notes.txt": b"mine"}


def test_a_lost_rank_does_not_join_ranks_of_an_unknown_source(folder):
    naive.rank_file(folder / "ckpt", 2).unlink()
    fails(*command("ckpt", "ckpt", "--ranks", "2"), saying=["no record", "--force"])
    cli(*command("ckpt", "ckpt", "--force"))
    assert snapshot(folder / "ckpt") == snapshot(OLD / "ckpt")


def test_an_unfinished_output_keeps_its_finished_ranks(folder):
    output = with_its_times(folder / "unfinished_safetensors")
    assert "RUN009" in cli("validate", output, code=1).out
    result = report("reshard", *command("safetensors", output))
    assert [rank["was_finished"] for rank in result["ranks"]] == [True, True, False, False]
    assert snapshot(output) == snapshot(OLD / "safetensors")
    cli("validate", "--deep", output)


@pytest.mark.parametrize("form", ["safetensors", "checkpoint2"])
@pytest.mark.parametrize("shares", [["0-3"], ["0", "1-3"]])
def test_an_unfinished_output_carries_on_even_without_its_times(form, shares, folder):
    for ranks in shares:
        cli(*command(form, f"unfinished_{form}", "--ranks", ranks))
    cli(*command(form, "fresh"))
    assert snapshot(folder / f"unfinished_{form}") == snapshot(folder / "fresh")


def test_another_command_is_refused_by_an_unfinished_output():
    arguments = "reshard", "source", "--mp", "2", "-o", "unfinished_safetensors"
    fails(*arguments, saying="another source, step, target or options")
    cli(*arguments, "--force")
    cli("validate", "--deep", "unfinished_safetensors")


def test_group_json_converts_back(folder):
    cli("convert", "groups.json", "-o", "groups.pb")
    cli("convert", "groups.pb", "-o", "again.json")
    assert (OLD / "groups.json").read_text() == (folder / "again.json").read_text()


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.mark.parametrize("name", REPORTS)
def test_reports_keep_their_keys_and_values(name):
    old = json.loads((OLD / "reports" / f"{name}.json").read_text())
    old.pop("free_bytes", None)
    for setting in old.get("settings", ()):
        setting["bytes_per_rank"] *= 2  # It counts gradients and Adam's second moment too.
    new = cli(*REPORTS[name], "--format", "json", code=None).json
    assert is_within(old, new), new
