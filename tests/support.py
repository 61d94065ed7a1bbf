"""What tests share: where the data is, the command line as a function, and strategy builders."""

import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import pytest
import typer
from typer.testing import CliRunner

from stratckpt.cli.app import app
from stratckpt.strategy.descriptors import message_class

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


def _shared(folder, *names):
    """Reference data is taken by name, so that an addition to it cannot change the suite."""
    return [SHARED / folder / name for name in names] if SHARED.is_dir() else []


RUNS = {
    path.name: path
    for path in sorted(
        [
            *_shared("runs", "dp4_mp2_opt", "dp4_mp2_opt2", "dp8_mp3"),
            *(DATA / "runs").glob("*/"),
            *(EXAMPLES / name for name in ("dp2_mp2_pp2_opt", "dp2_mp4_opt", "frozen_dp2_mp4")),
        ],
        key=lambda path: path.name,
    )
}
"""What MindSpore saved, by folder name."""
PUBLIC_STRATEGIES = _shared(
    "public",
    "golden-stick/ckpt_strategy_rank_0.ckpt",
    "mindformers/strategy_4_npus.ckpt",
    "mindformers/strategy_8_npus.ckpt",
    "mpangu-alpha-53/ckpt_strategy_exp4.ckpt",
    "pangu-alpha/pangu_alpha_13B_cktp_strategy.ckpt",
    "pangu-alpha/pangu_alpha_2.6B_ckpt_strategy.ckpt",
)
PUBLIC = PUBLIC_STRATEGIES + _shared(
    "public",
    "golden-stick/llama2-13b-fp16/rank_0/checkpoint_0.ckpt",
    "golden-stick/llama2-13b-fp16/rank_1/checkpoint_1.ckpt",
    "golden-stick/test_linears_woq_predict_2stage_fp32.ckpt",
    "mindarmour/checkpoint_lenet-10_1875.ckpt",
    "mindformers/golden_moe.ckpt",
    "mindscience/example_net_10000.ckpt",
    "mindscience/model_epoch_5000.ckpt",
)
"""Strategy and weight files from other projects."""

STRATEGY = message_class("mindspore.straspb.ParallelStrategyMap")
MANUAL = {"param_split_shape": [3, 5, 4, 8], "indices_offset": [0, 3, 8, 12]}
"""The keys that give a `layout` a manual split."""
HOSTILE = "[bold]w\x1b[2J\n::error::<&>%"
"""A tensor name that rich, a terminal, GitHub and XML could each take for markup."""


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


def all_commands(group=None, words=()):
    """The program and each command below it, after the words that call it."""
    group = group or typer.main.get_command(app)
    yield words, group
    for name, member in getattr(group, "commands", {}).items():
        yield from all_commands(member, (*words, name))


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


def layout(**changes):
    """One tensor's entry in a JSON strategy. A change to None removes that key."""
    entry = {"dev_matrix": [2, 4], "tensor_map": [0, -1], "tensor_shape": [16, 8], "field": 0}
    return {key: value for key, value in (entry | changes).items() if value is not None}


def sharded(size, step=4, **changes):
    """The keys that give a `layout` an optimizer shard."""
    return {"opt_weight_shard_size": size, "opt_weight_shard_step": step, **changes}


def strategy(folder, layouts, operators=(), name="s.json"):
    """Write a JSON strategy file. Each operator is (name, cuts, stage)."""
    items = {op: {"parallel_strategy": cuts, "stage": stage} for op, cuts, stage in operators}
    document = {
        "current_stage": 2,
        "parallel_layout_item": layouts,
        "parallel_strategy_item": items,
    }
    (folder / name).write_text(json.dumps(document))
    return folder / name
