"""job.yaml comes last and keeps its edits; failed and damaged writes do not block the next."""

import json
import os
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from stratckpt.storage.documents import schema_path
from tests import naive
from tests.support import DATA, RECORD, cli, fails, snapshot

OUT, JOB = Path("out"), Path("out/job.yaml")
EDIT = "# Mine.\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DATA / "version2/source", "source")
    shutil.copy(DATA / "version2/train.yaml", tmp_path)


def reshard(*more):
    return "reshard", "source", "--config", "train.yaml", "--dp", 2, "--mp", 1, "-o", OUT, *more


def edit(path):
    path.write_text(text := path.read_text() + EDIT)
    return text


@pytest.mark.parametrize("form", ["safetensors", "checkpoint2"])
def test_the_job_is_there_only_while_the_output_is_whole(monkeypatch, form):
    def watched(change):
        def call(*paths, **named):
            change(*paths, **named)
            if JOB.exists():
                states.append({k: v for k, v in snapshot(OUT).items() if not k.startswith(".")})

        return call

    states = []
    monkeypatch.setattr(os, "replace", watched(os.replace))
    monkeypatch.setattr(os, "unlink", watched(os.unlink))
    cli(*reshard("--as", form, "--ranks", 1))
    assert not states
    cli(*reshard("--as", form, "--ranks", 0))
    first = snapshot(OUT)
    cli(*reshard("--as", "ckpt", "--force"))
    assert states and all(state in (first, snapshot(OUT)) for state in states)


def test_nodes_folders_get_their_job_once_they_are_together():
    for rank in range(2):
        cli(*reshard("--ranks", rank))
        shutil.copytree(OUT, "gathered", dirs_exist_ok=True)
        shutil.rmtree(OUT)
    Path("gathered").rename(OUT)
    cli(*reshard("--ranks", 0))
    assert JOB.exists() and not (OUT / ".stratckpt").exists()


def test_force_refuses_an_edited_job_until_it_is_moved():
    cli(*reshard())
    cli(*reshard("--force"))
    edit(JOB)
    before = snapshot(OUT)
    fails(*reshard("--as", "ckpt", "--force"), saying="mv out/job.yaml out/job.yaml.old")
    assert snapshot(OUT) == before
    JOB.rename("out/job.yaml.old")
    cli(*reshard("--as", "ckpt", "--force"))
    assert EDIT not in JOB.read_text() and EDIT in Path("out/job.yaml.old").read_text()


def test_an_edit_made_while_the_new_output_is_staged_is_kept_too():
    cli(*reshard())
    cli(*reshard("--as", "ckpt", "--force", "--ranks", 0))
    edited = edit(JOB)
    fails(*reshard("--as", "ckpt", "--force", "--ranks", 1), saying="it was edited")
    assert JOB.read_text() == edited


def test_mending_a_rank_leaves_an_edited_job_alone():
    cli(*reshard())
    edited = edit(JOB)
    naive.rank_file(OUT, 1).unlink()
    cli(*reshard("--ranks", 1))
    assert JOB.read_text() == edited
    fails(*reshard("--force"), saying="it was edited")


def test_an_edited_config_is_copied_before_it_is_replaced():
    export = "reshard", "source", "--config", "train.yaml", "--as", "huggingface", "-o", OUT
    cli(*export)
    edited = edit(OUT / "config.json")
    assert "config.json.old" in cli(*export, "--force").said
    assert (OUT / RECORD / "config.json.old").read_text() == edited
    assert "config.json.old" not in cli(*export, "--force").said


@pytest.mark.parametrize("shares", [[()], [("--ranks", 0), ("--ranks", 1)]])
def test_a_cast_that_overflows_in_a_late_rank_does_not_block_another(shares):
    values = np.array([[1], [1e9]], "<f4")
    naive.save_run(Path("run"), {"w": values}, {"w": naive.Cut((2,), (0, -1))})
    cast = "reshard", "run", "-o", OUT, "--dtype"
    assert [cli(*cast, "float16", *share, code=None).code for share in shares][-1] == 2
    assert OUT.exists() == (len(shares) > 1)
    cli(*cast, "bfloat16")
    assert [rank["w"].type for rank in naive.load_run(OUT)] == ["BFloat16"] * 2


@pytest.mark.parametrize("text", ["", "[1]", '{"0": [1, 2, 3, 4, 5, 6]}'])
@pytest.mark.parametrize(
    "notes", ["claims/*", "job.json", "unfinished.json", "receipts/*", f"../{RECORD}/*"]
)
def test_force_gets_past_damaged_notes(notes, text):
    cli(*reshard("--ranks", 0))
    [path] = (OUT / ".stratckpt").glob(notes)
    path.write_text(text)
    if cli(*reshard(), code=None).code:
        fails(*reshard(), saying="--force")
        cli(*reshard("--force"))
    cli("validate", "--deep", "--select", "RUN", OUT)
    assert JOB.exists() and not (OUT / ".stratckpt").exists()


def test_notes_conform_to_their_schemas():
    cli(*reshard("--ranks", 0))
    for schema, pattern in {"record": f"{RECORD}/*", "unfinished": "*/unfinished.json"}.items():
        [path] = OUT.glob(pattern)
        jsonschema.validate(*(json.loads(p.read_text()) for p in (path, schema_path(schema))))


def test_a_share_compares_the_source_with_its_record():
    cli(*reshard("--mp", 2, "--dp", 1))
    path = naive.rank_file(OUT, 1)
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    fails("reshard", OUT, "--as", "ckpt", "--ranks", 1, "-o", "new", saying=["rank_1", "record"])


@pytest.mark.parametrize("linked", ["checkpoint", "checkpoint/*/", "checkpoint/*/*"])
def test_a_save_read_through_links_keeps_its_record(linked):
    cli(*reshard("--as", "checkpoint2"))
    best = Path("elsewhere/best")
    for target in OUT.glob(linked):
        link = best / target.name if target.is_file() else best
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target.resolve())
    path = min(OUT.rglob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    assert "RUN011" in cli("validate", "--deep", best, code=1).out
