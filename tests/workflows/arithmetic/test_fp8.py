"""`--quantize fp8`, and checking it with `diff --values`."""

import json

import numpy as np
import pytest

from tests.support import cli, fails, report, snapshot
from tests.views.support import altered
from tests.workflows.arithmetic.support import LORA, arrays, base, exported

FP8 = "--quantize", "fp8"
UP = "model.layers.0.mlp.up_proj.weight"


def test_the_projections_of_a_release_are_quantized(tmp_path):
    found = exported(base("deepseek_v3"), tmp_path / "out", *FP8)
    kinds = {name.split(".")[-2] for name in found if name.endswith("_scale_inv")}
    release = arrays(base("deepseek_v3_fp8"))
    assert kinds == {name.split(".")[-2] for name in release if name.endswith("_scale_inv")}
    for name, one in arrays(base("deepseek_v3")).items():
        if f"{name}_scale_inv" not in found:
            assert found[name].tobytes() == one.tobytes()
    settings = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert (settings["quant_method"], settings["weight_block_size"]) == ("fp8", [128, 128])
    assert {"lm_head", "model.layers.1.mlp.gate"} <= set(settings["modules_to_not_convert"])


def test_a_tolerance_compares_dequantized_values(tmp_path):
    exported(base("qwen3"), tmp_path / "out", *FP8)
    words = "diff", "--values", tmp_path / "out", base("qwen3")
    cli(*words, "--rtol", 0.07, "--atol", 1e-5)
    kinds = report("diff-values", *words, "--rtol", 0.01, code=1)["differences"]
    assert {one["kind"] for one in kinds} == {"values"}


@pytest.mark.parametrize(("value", "saying"), [(np.nan, "a NaN"), (-np.inf, "an infinity")])
def test_a_value_that_is_not_finite_is_refused(value, saying, tmp_path):
    weight = arrays(base("qwen3"))[UP].copy()
    weight[3, 5] = value
    model, out = altered("qwen3", tmp_path, {UP: weight}), tmp_path / "out"
    fails("reshard", model, "--as", "huggingface", *FP8, "-o", out, saying=[UP, saying])
    assert not list(out.glob("*.safetensors"))


def test_only_a_hugging_face_model_is_quantized(tmp_path):
    fails("reshard", base("qwen3"), "--mp", 2, *FP8, "-o", tmp_path, saying="--as huggingface")


def test_a_merged_and_quantized_average_has_the_same_bytes_however_it_is_run(tmp_path):
    words = "reshard", LORA / "qwen3" / "output", "--config", LORA / "qwen3" / "job.yaml"
    words += "--average", "last:2", "--as", "huggingface", "--model", base("qwen3"), *FP8
    words += "--part-size", "30KB"
    cli(*words, "-o", tmp_path / "a")
    parts = len(list(tmp_path.glob("a/*.safetensors")))
    for ranks in "0", f"1-{parts - 1}":
        cli(*words, "--ranks", ranks, "--memory", "4KiB", "--jobs", 1, "-o", tmp_path / "b")
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
