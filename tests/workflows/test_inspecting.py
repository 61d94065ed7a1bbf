import os

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import stratckpt
from stratckpt import Reading, StratckptError
from tests import naive
from tests.naive import Cut, counting
from tests.support import RUNS, cli, report
from tests.views.support import PAIRS, ours

TENSORS = {"m": counting(12, 6, 100), "s": np.array(7), "flags": np.arange(4) > 1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slices")
    return naive.save_run(folder, TENSORS, {"m": Cut((2, 3, 2), (0, 1, -1), opt=-1)})


@settings(max_examples=200)
@given(data=st.data())
def test_any_basic_index_gives_what_numpy_gives(run, data):
    name = data.draw(st.sampled_from(["m", "m", "m", "s", "flags"]))
    index = data.draw(basic_indices(TENSORS[name].shape, allow_newaxis=True))
    with stratckpt.open(run) as tensors:
        found, expected = tensors[name][index], TENSORS[name][index]
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()


def test_it_is_a_read_only_mapping(run):
    with stratckpt.open(run) as tensors:
        assert (list(tensors), tensors.step, "x" in tensors) == (["flags", "m", "s"], "1_10", False)
        matrix = tensors["m"]
        assert (matrix.shape, len(matrix)) == ((12, 6, 100), 12)
        assert np.array_equal(matrix, TENSORS["m"])
        for index, error in ((12, IndexError), ((0,) * 4, IndexError), ([1, 2], TypeError)):
            with pytest.raises(error):
                matrix[index]
        with pytest.raises(KeyError):
            tensors["absent"]
    with pytest.raises(StratckptError, match="closed"):
        matrix[0]


@pytest.mark.parametrize(
    "index", [np.s_[10:12], np.s_[:, 5:7], np.s_[::200], np.s_[500:100:-90, 9]]
)
def test_only_the_slices_bytes_are_read(index, tmp_path, monkeypatch):
    matrix = counting(512, 512)
    tensor = stratckpt.open(naive.save_run(tmp_path, {"w": matrix}, {"w": Cut((2, 2), (0, 1))}))[
        "w"
    ]
    counts, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: counts.append(real(*given)) or counts[-1])
    assert np.array_equal(tensor[index], matrix[index])
    assert sum(counts) == matrix[index].nbytes


def test_a_slice_without_a_layout_is_not_passed_off_as_whole():
    with stratckpt.open(RUNS["frozen_dp2_mp4"]) as tensors, pytest.raises(StratckptError):
        dict(tensors)


def test_a_translated_model_is_sliced_too():
    name = "decoder.layers.1.mlp.linear_fc1.weight"
    tensor = stratckpt.open(PAIRS / "qwen3_tied/hf", reading=Reading(names="mindformers"))[name]
    assert tensor.dtype == ml_dtypes.bfloat16
    assert tensor[3:50, 2:].tobytes() == ours("qwen3_tied")[name].array[3:50, 2:].tobytes()


def test_statistics_are_over_the_finite_elements(tmp_path):
    values = np.random.default_rng(0).normal(3, 2, (64, 48)).astype(np.float32)
    values[5, :3], values[60, 40:42] = np.nan, [np.inf, -np.inf]
    tensors = {"w": values, "n": np.array([2**62, -3]), "void": np.full(2, np.nan, "<f2")}
    tensors["huge"] = np.array([3e200, -4e200])
    run = naive.save_run(tmp_path, tensors, {"w": Cut((2, 2), (-1, 0))})
    found = {
        one["name"]: one for one in report("show-stats", "show", run, "--stats", code=1)["tensors"]
    }
    finite = values[np.isfinite(values)].astype(np.float64)
    figures = [found["w"][key] for key in ("min", "max", "mean", "norm", "nan", "inf")]
    expected = [finite.min(), finite.max(), finite.mean(), np.linalg.norm(finite), 3, 2]
    assert figures == pytest.approx(expected, rel=1e-12)
    assert (found["n"]["min"], found["n"]["max"]) == (-3, 2**62)
    assert (found["void"]["mean"], found["void"]["nan"]) == (None, 2)
    assert found["huge"]["norm"] == pytest.approx(5e200)
    assert (
        "NaN or infinity in 1 tensor at step 1_10: w"
        in cli("show", run, "--stats", "--param", "w", code=1).out
    )
    [small] = stratckpt.statistics(run, param="w", memory=4096).tensors
    assert [small.mean, small.norm] == pytest.approx(expected[2:4], rel=1e-12)


def test_steps_say_which_saves_are_whole(tmp_path):
    run = naive.save_run(tmp_path, {"w": counting(8, 4)}, {"w": Cut((2,), (0, -1))})
    saved = [naive.rank_file(run, rank) for rank in range(2)]
    for step, paths, size in (("1_9", saved, None), ("2_5", saved[:1], None), ("1_20", saved, 100)):
        for path in paths:
            path.with_name(path.name.replace("1_10", step)).write_bytes(path.read_bytes()[:size])
    steps = report("show-steps", "show", run, "--steps")["steps"]
    expected = [("2_5", False), ("1_20", False), ("1_10", True), ("1_9", True)]
    assert [(one["step"], one["whole"]) for one in steps] == expected
    assert "not whole: missing rank 1" in cli("show", run, "--steps").out
