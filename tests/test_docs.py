"""The manual's examples run as they are written."""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import EXAMPLES, ROOT, Outcome, assert_golden, cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    for name in ("examples", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("USING_HASH_NAME", raising=False)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("console")
def test_commands_print_what_is_shown(page):
    for example in re.split(r"(?m)^\$ ", "".join(blocks(page, "console")))[1:]:
        command, *shown = example.replace("\\\n", "").splitlines()
        if not command.startswith("stratckpt "):
            printed = subprocess.check_output(command, shell=True, text=True)
            outcome = Outcome(0, printed, "")
        else:
            outcome = cli(*shlex.split(command)[1:], code=None)
        pattern = "".join("(.*\n)*" if line == "..." else f"{re.escape(line)}\n" for line in shown)
        assert re.fullmatch(pattern, outcome.err + outcome.out), (command, outcome)
        assert outcome.code < 2 or shown[0].startswith("error:"), (command, outcome)
    if page.name == "README.md":
        assert_golden(ROOT / "docs/images/shards.svg", Path("shards.svg").read_text())


@pages_with("pycon")
def test_python_examples_run(page):
    failed, attempted = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert attempted and not failed


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.skipif(not shutil.which("git"), reason="no git")
def test_the_git_driver_works():
    [recipe] = blocks(ROOT / "docs" / "comparing.md", "sh")
    before, after = (
        shlex.quote(str(EXAMPLES / run / "strategy" / "ckpt_strategy_rank_0.ckpt"))
        for run in ("dp2_mp4_opt", "dp2_mp2_pp2_opt")
    )
    script = f"""
        git init --quiet
        {recipe}
        cat {before} > strategy.ckpt
        git add strategy.ckpt
        git diff --cached
        cat {after} > strategy.ckpt
        git diff
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {"PATH": path, "PYTHONPATH": str(ROOT)}
    shown = subprocess.check_output(["sh", "-ec", script], env=environment, text=True)
    assert "layers.{0..3}.*: added" in shown and "embedding.table: 4×1 → 2×1" in shown
