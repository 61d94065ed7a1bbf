"""Opt-in: STRATCKPT_TRANSFORMERS names an interpreter that has torch and transformers."""

import subprocess
from pathlib import Path

import pytest

from tests.support import cli, report
from tests.views.support import BOTH_WAYS, PAIRS, TRANSFORMERS

pytestmark = pytest.mark.skipif(not TRANSFORMERS, reason="STRATCKPT_TRANSFORMERS is not set")


def in_transformers(*words):
    script = Path(__file__).with_name("in_transformers.py")
    return subprocess.check_output([TRANSFORMERS, script, *words], text=True).strip()


def test_a_real_model_comes_back_from_six_ranks(tmp_path):
    model = in_transformers("download", "HuggingFaceTB/SmolLM2-135M-Instruct")
    run, back = tmp_path / "run", tmp_path / "back"
    options = "--names", "mindformers", "--model-option", "qkv_concat=true"
    cli("reshard", model, *options, "--mp", 3, "--pp", 2, "-o", run)
    assert report("show", "show", run)["devices"] == 6
    cli("reshard", run, "--as", "huggingface", "--model", model, "--part-size", "100MB", "-o", back)
    assert "Paris" in in_transformers("compare", model, back)


def test_a_config_that_is_made_from_the_record_gives_the_same_model(tmp_path):
    folders = []
    for pair in (*BOTH_WAYS, "deepseek_v4"):
        model, run, back = PAIRS / pair / "hf", tmp_path / pair, tmp_path / f"{pair}_back"
        cli("reshard", model, "--dp", 1, "--mp", 2, "-o", run)
        cli("reshard", run, "--as", "huggingface", "-o", back)
        folders += model, back
    in_transformers("compare", *folders)
