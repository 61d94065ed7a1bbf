"""The diff driver and the pre-commit hook, in real repositories."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import PROGRAM, ROOT, RUNS, cli, layout, strategy

[HOOK] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
FOUR_STAGES = RUNS["dp1_mp2_pp4"] / "strategy"
FIRST = "strategy/ckpt_strategy_rank_0.ckpt"


def git(*arguments):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    return subprocess.check_output(["git", *identity, *arguments], text=True)


def commit():
    git("add", "--all")
    git("commit", "--message", "Save")


def hook(*options, code):
    """As pre-commit runs it: with the staged files that match, but for deleted ones."""
    git("add", "--all")
    staged = git("diff", "--staged", "--name-only", "--diff-filter=d").splitlines()
    names = [name for name in staged if re.search(HOOK["files"], name)]
    assert names or HOOK["always_run"]
    return cli(*HOOK["entry"].split()[1:], *options, *names, code=code).said


def delete_ranks(*ranks):
    for rank in ranks:
        Path(f"strategy/ckpt_strategy_rank_{rank}.ckpt").unlink()


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)  # Under a git hook, these point to the project's own repository.
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.chdir(tmp_path)
    git("init", "--initial-branch=main")
    shutil.copytree(FOUR_STAGES, "strategy", copy_function=shutil.copyfile)


def test_the_driver_names_each_file_whether_changed_added_deleted_or_broken():
    git("config", "diff.strategy.command", f"{shlex.join(PROGRAM)} git-diff --")
    Path(".gitattributes").write_text("*strategy*.ckpt diff=strategy\n")
    commit()
    shutil.copyfile(RUNS["dp2_mp4"] / FIRST, FIRST)
    shutil.copyfile(RUNS["dp2_mp4_opt"] / FIRST, "strategy/new_strategy.ckpt")
    Path("strategy/ckpt_strategy_rank_2.ckpt").write_text("damaged")
    delete_ranks(7)
    git("add", "--all")
    changed, broken, deleted, added = re.split(
        r"(?m)^(?=(?:modified|deleted|added): )", git("diff", "--staged", "--no-renames")
    )[1:]
    assert changed.startswith(f"modified: {FIRST}\n")
    assert "2×1 → 4×1" in changed
    assert broken == "modified: strategy/ckpt_strategy_rank_2.ckpt\n\n"
    assert deleted.startswith("deleted: strategy/ckpt_strategy_rank_7.ckpt\n")
    assert "head.weight" in deleted
    assert added.startswith("added: strategy/new_strategy.ckpt\n")
    assert "+ layers.{0..3}.*: added" in added
    assert "reshard" not in deleted + added
    assert "git-blob" not in changed + deleted + added


def test_the_driver_takes_renamed_and_unmerged_files():
    side = FIRST, "0" * 40, "100644"
    renamed = cli("git-diff", "--", "-a", *side, *side, "b", "similarity index 100%").out
    assert renamed.startswith("renamed: -a → b\nno differences")
    assert cli("git-diff", "a").out == "unmerged: a\n"


def test_the_hook_passes_a_first_commit_and_one_without_strategies():
    assert "ok: 0 errors, 0 warnings in 8 paths" in hook("--devices", "8", code=0)
    commit()
    Path("notes.txt").write_text("Hello")
    assert "in 0 paths" in hook(code=0)


def test_the_hook_checks_a_changed_file_against_its_folder():
    commit()
    shutil.copyfile(RUNS["dp2_mp4"] / FIRST, FIRST)
    cli("validate", FIRST)
    assert hook(code=1).count("STG002") == 1


@pytest.mark.parametrize(
    ("ranks", "message"), [((6, 7), "stage 3 is in git's HEAD"), ((2, 3), "describes stage 1")]
)
def test_the_hook_notices_a_deleted_stage(ranks, message):
    commit()
    delete_ranks(*ranks)
    assert message in hook(code=1)
    hook("--ignore", "STG001", code=0)


def test_the_hook_allows_deletions_that_lose_no_stage():
    commit()
    delete_ranks(7)
    hook(code=0)
    delete_ranks(*range(7))
    hook(code=0)
    shutil.copyfile(RUNS["dp2_mp4"] / FIRST, FIRST)  # One stage now has every parameter.
    hook(code=0)


def test_the_hook_takes_strategies_and_leaves_other_json_and_other_jobs_alone():
    folder = Path("strategies")
    folder.mkdir()
    strategy(folder, {"w": layout(tensor_map=[0, 0])}, name="old.json")
    commit()
    for name in ("param_groups.json", "strategies/param_groups.json", "strategies/notes.json"):
        Path(name).write_text('[{"params": ["w"], "lr": 0.1}]')
    strategy(folder, {"w": layout()}, name="x.json")
    assert "ok: 0 errors, 0 warnings in strategies/x.json" in hook(code=0)
    assert not re.search(HOOK["files"], "param_groups.json")
    strategy(folder, {"w": layout(tensor_map=[0, 0])}, name="x.json")
    assert "strategies/x.json: w: error LAY" in hook(code=1)
