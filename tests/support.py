"""What tests share: the command line as a function, and where the data is."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stratckpt.cli.app import app

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
SHARED = ROOT.parent / "shared"
ORACLE = os.environ.get("STRATCKPT_ORACLE")
"""A Python interpreter that can import MindSpore and run its compiler."""

needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="no reference data beside the checkout"
)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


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
    """Compare with tests/golden/NAME. STRATCKPT_UPDATE_GOLDEN=1 rewrites the file instead."""
    path = ROOT / "tests" / "golden" / name
    if os.environ.get("STRATCKPT_UPDATE_GOLDEN"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert text == path.read_text()
