"""What tests share: the command line as a function, and where the data is."""

import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import pytest
from typer.testing import CliRunner

from stratckpt.cli.app import app

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
EXAMPLES = ROOT / "examples"
SHARED = ROOT.parent / "shared"
RECORD = ".stratckpt-record"
ORACLE = os.environ.get("STRATCKPT_ORACLE")
"""A Python interpreter that can import MindSpore and run its compiler."""

needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="no reference data beside the checkout"
)
PROGRAM = [sys.executable, "-m", "stratckpt"]
RUNS = {
    path.name: path
    for folder in (SHARED / "runs", DATA / "runs", EXAMPLES)
    for path in sorted(folder.glob("*/"))
    if path.name != "cases" and path.is_dir()
}
"""What MindSpore saved, by folder name. The reference data has a few more than the project."""


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def said(self):
        """Both streams, without the line breaks of wrapping."""
        return " ".join(f"{self.out} {self.err}".split())


def cli(*args, code=0, stdin=None):
    """Run `stratckpt` at 80 columns. It must exit with `code`, unless that is None."""
    result = CliRunner().invoke(
        app, list(map(str, args)), input=stdin, env={"COLUMNS": "80"}, catch_exceptions=False
    )
    outcome = Outcome(result.exit_code, result.stdout, result.stderr)
    assert "internal error" not in outcome.err, outcome.err
    assert code is None or outcome.code == code, outcome
    return outcome


def assert_golden(name, text):
    """Compare with tests/golden/NAME, or a whole path. STRATCKPT_UPDATE_GOLDEN=1 rewrites it."""
    path = ROOT / "tests" / "golden" / name
    if os.environ.get("STRATCKPT_UPDATE_GOLDEN"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert text == path.read_text()


def report(schema, *args, code=0):
    """A command's JSON report, which must conform to its published schema."""
    document = cli(*args, "--format", "json", code=code).json
    published = json.loads((ROOT / "schemas" / f"{schema}-report.schema.json").read_text())
    jsonschema.validate(document, published)
    assert document.keys() == published["properties"].keys()
    return document


def fails(*args, saying):
    """The command must exit 2 with a message that has all these phrases."""
    outcome = cli(*args, code=2)
    for phrase in [saying] if isinstance(saying, str) else saying:
        assert phrase in outcome.said, outcome
    return outcome


def copy_of(name, folder):
    """A run that a test may damage."""
    return Path(shutil.copytree(RUNS[name], folder / name, copy_function=shutil.copyfile))


def snapshot(folder):
    """Every file but an output's record, which says how and from where it was written."""
    files = (p for p in folder.rglob("*") if p.is_file() and p.parent.name != RECORD)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
