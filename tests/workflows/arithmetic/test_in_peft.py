"""Opt-in: STRATCKPT_TRANSFORMERS names an interpreter that has torch, transformers and peft."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests import naive
from tests.support import cli
from tests.views.support import altered
from tests.workflows.arithmetic.support import LORA, arrays, base, exported, v4_with_adapters
from tests.workflows.arithmetic.test_adapters import PYNATIVE, RUNS, job_of

PYTHON = os.environ.get("STRATCKPT_TRANSFORMERS")
pytestmark = pytest.mark.skipif(not PYTHON, reason="STRATCKPT_TRANSFORMERS is not set")


def gaps(checks):
    script, text = Path(__file__).with_name("in_peft.py"), json.dumps(checks, default=str)
    printed = subprocess.check_output([PYTHON, script], input=text, text=True)
    return json.loads(printed.splitlines()[-1])


def test_merged_models_and_adapters_give_the_trainers_logits(tmp_path):
    checks = []
    for name, (pair, truth) in RUNS.items():
        merged, adapter = tmp_path / name, tmp_path / f"{name}_adapter"
        options = *job_of(name), "--model", base(pair)
        exported(LORA / name / "output", merged, *options)
        exported(LORA / name / "output", adapter, *options, form="peft")
        logits = LORA / truth / "logits.safetensors"
        checks += [logits, merged], [logits, [base(pair), adapter]]

    model, merged, adapter = base("deepseek_v3_concat"), tmp_path / "merged", tmp_path / "experts"
    options = *job_of("pynative"), "--model", model, "--accept", "FIT003"
    exported(PYNATIVE / "checkpoint", adapter, *options, form="peft")
    exported(model, merged, "--adapter", adapter)
    *found, alone = gaps([*checks, [merged, [model, adapter]], [merged, model]])
    # The trainer runs Qwen3's attention in 16 bits. With alpha 10% off, the gap is 0.02 or more.
    assert max(found) < 2e-3 and found[-1] < 1e-5 and alone > 0.01


def test_peft_loads_deepseek_v4s_adapter(tmp_path):
    model, run = base("deepseek_v4"), v4_with_adapters(tmp_path)
    merged, adapter = tmp_path / "merged", tmp_path / "adapter"
    exported(run, merged, "--model", model)
    exported(run, adapter, "--model", model, form="peft")
    adapted, alone = gaps([[merged, [model, adapter]], [merged, model]])
    assert adapted < 1e-4 and alone > 0.01


def test_transformers_dequantizes_fp8(tmp_path):
    """Its CPU loader takes only whole blocks, so the samples are widened to those."""
    checks, dice = [], np.random.default_rng(0)
    for pair, ffn in ("qwen3", "intermediate_size"), ("qwen3_moe", "moe_intermediate_size"):
        config = json.loads((base(pair) / "config.json").read_text())
        new = {"hidden_size": 256, "head_dim": 128, ffn: 384}
        lengths = {config[key]: length for key, length in new.items()}
        tensors = {}
        for name, one in arrays(base(pair)).items():
            shape = [lengths.get(length, length) for length in one.shape]
            if "_proj" in name and "self_attn" in name:
                dim = int("o_proj" in name)
                shape[dim] = one.shape[dim] // config["head_dim"] * 128
            tensors[name] = dice.normal(one.ndim == 1, 0.03, shape).astype("f4")
        model = altered(pair, tmp_path / pair, **new)
        naive.save(model / "model.safetensors", tensors)
        fp8, back = tmp_path / pair / "fp8", tmp_path / pair / "back"
        exported(model, fp8, "--quantize", "fp8")
        cli("reshard", fp8, "--as", "huggingface", "--dtype", "float32", "-o", back)
        checks += [back, fp8], [model, fp8]
    found = gaps(checks)
    assert max(found[::2]) < 0.02 and max(found[1::2]) < 0.2, found
