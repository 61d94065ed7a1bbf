"""`diff --values` across types, and in order of change."""

import numpy as np
import pytest

from tests import naive
from tests.support import cli, fails, report

WEIGHT = np.linspace(1, 2, 64, dtype="f4").reshape(8, 8)


def files(folder, a, b):
    paths = naive.save(folder / "a.safetensors", a), naive.save(folder / "b.safetensors", b)
    return "diff", "--values", *paths


def test_a_tolerance_compares_across_types(tmp_path):
    ids = np.arange(4)
    words = files(
        tmp_path, {"w": WEIGHT, "ids": ids}, {"w": WEIGHT.astype("f2"), "ids": ids.astype("i4")}
    )
    assert "Float32 → Float16" in cli(*words, code=1).out
    cli(*words, "--rtol", 2**-11)
    [found] = report("diff-values", *words, "--atol", 1e-4, code=1)["differences"]
    gaps = np.abs(WEIGHT.astype(float) - WEIGHT.astype("f2"))
    assert (found["count"], found["max_difference"]) == ((gaps > 1e-4).sum(), gaps.max())


def test_a_nan_matches_only_a_nan(tmp_path):
    a, b = np.array([np.nan, np.inf, np.nan], "f4"), np.array([np.nan, np.inf, 1], "f2")
    words = *files(tmp_path, {"w": a}, {"w": b}), "--atol", 10
    assert report("diff-values", *words, code=1)["differences"][0]["first_index"] == [2]


def test_the_tensor_that_moved_furthest_comes_first(tmp_path):
    one_row = np.concatenate([WEIGHT[:7], 2 * WEIGHT[7:]])
    before = {"a": 100 * WEIGHT, "b": WEIGHT, "c": WEIGHT, "d": WEIGHT, "e": WEIGHT, "f": WEIGHT}
    after = {"a": 101 * WEIGHT, "b": one_row, "c": WEIGHT[:4], "d": WEIGHT * np.nan, "e": WEIGHT}
    words = *files(tmp_path, before, after | {"f": -WEIGHT}), "--sort", "change"
    found = report("diff-values", *words, code=1)["differences"]
    assert [one["name"] for one in found] == ["d", "f", "b", "a", "c"]
    share = np.linalg.norm(WEIGHT[7]) / np.linalg.norm(WEIGHT)
    changes = [one["relative_change"] for one in found]
    assert changes[1:4] == pytest.approx([2, share, 0.01], rel=1e-5)
    fails("diff", *words[2:], saying="go with --values")
