"""tests/data/make_run.py gives the runs that are checked in."""

import subprocess

import pytest

import stratckpt
from tests import naive
from tests.support import ORACLE, ROOT, RUNS

pytestmark = pytest.mark.oracle


def make(run, rank, folder):
    command = [ORACLE, "-m", "tests.data.make_run", run, str(rank), folder]
    subprocess.run(command, cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("run", "rank"),
    [
        ("dp2_mp2_pp2_opt", 5),
        ("dp1_mp4_pp2_tied", 6),
        ("dp2_mp4_nested", 3),
        ("dp4_mp2_opt2_dedup", 2),
        ("frozen_dp2_mp4", 1),
    ],
)
def test_a_rank_is_made_again(run, rank, tmp_path):
    make(run, rank, tmp_path)
    saved = naive.rank_file(RUNS[run], rank)
    assert naive.load(tmp_path / saved.relative_to(RUNS[run])) == naive.load(saved)
    strategy = f"strategy/ckpt_strategy_rank_{rank}.ckpt"
    assert stratckpt.diff(tmp_path / strategy, RUNS[run] / strategy).equal


def test_the_unsharded_model_is_made_again(tmp_path):
    make("single", 0, tmp_path)
    assert naive.load(tmp_path / "full.ckpt") == naive.load(RUNS["single"] / "full.ckpt")
