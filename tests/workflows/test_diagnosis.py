"""`show --steps --stats`: where a run went wrong."""

import os

import numpy as np
import pytest

import stratckpt
from stratckpt.checkpoint.forward_order import in_forward_order
from tests import naive
from tests.forms.support import counters, launch, save_ranks
from tests.naive import Cut
from tests.support import cli, report

LAYER = """input_layernorm self_attention.linear_qkv self_attention.q_layernorm
    self_attention.linear_proj pre_mlp_layernorm mlp.router mlp.linear_fc1 mlp.linear_fc2""".split()
NAMES = [
    "embedding.word_embeddings.weight",
    *(f"decoder.layers.{n}.{part}.weight" for n in (2, 10) for part in LAYER),
    "decoder.final_layernorm.weight",
    "mtp.layers.0.eh_proj.weight",
    "output_layer.weight",
]


def save(run, step, changed=()):
    tensors = {name: np.full(4, 1 + step / 1000, "<f4") for name in NAMES}
    tensors |= {f"adam_v.{name}": np.full(4, 7, "<f4") for name in NAMES}
    for name, factor in dict(changed).items():
        tensors[name] *= factor
    path = run / f"checkpoint/rank_0/m_rank_0-1_{step}.safetensors"
    return naive.save(path, tensors | counters(step))


def test_names_come_in_the_order_of_the_forward_pass():
    assert in_forward_order(sorted(NAMES), {}) == NAMES


def test_a_healthy_run_has_each_saves_norm_of_the_weights_alone(tmp_path):
    for step in (10, 20, 30):
        save(tmp_path, step)
    found = report("show-steps-stats", "show", tmp_path, "--steps", "--stats")
    expected = [(1 + step / 1000) * (4 * len(NAMES)) ** 0.5 for step in (30, 20, 10)]
    assert [one["norm"] for one in found["steps"]] == pytest.approx(expected)
    assert (found["first_bad"], found["jumps"]) == (None, [])
    [*_, first] = stratckpt.diagnose(tmp_path, param="output_layer.*").steps
    assert first.norm == pytest.approx(2.02)


def test_a_spike_and_the_first_bad_save_are_named(tmp_path):
    bad = [NAMES[3], f"adam_v.{NAMES[3]}", NAMES[9], NAMES[-1]]
    changes = {30: {NAMES[5]: 8}, 50: dict.fromkeys(bad, np.nan), 60: {NAMES[0]: np.inf}}
    for step in range(10, 70, 10):
        save(tmp_path, step, changes.get(step, ()))
    os.truncate(save(tmp_path, 70), 100)
    found = report("show-steps-stats", "show", tmp_path, "--steps", "--stats", code=1)
    assert [one["finite"] for one in found["steps"]] == [None, False, False, *[True] * 4]
    assert (found["first_bad"]["global_step"], found["first_bad"]["tensors"]) == (50, bad)
    assert [(one["global_step"], one["tensor"]) for one in found["jumps"]] == [(30, NAMES[5])]
    said = cli("show", tmp_path, "--steps", "--stats", code=1).said
    assert "10 to 60: ▁▁█▁!!" in said
    assert f"first NaN or infinity at global step 50: {NAMES[3]}" in said


def test_a_rollback_is_no_jump(tmp_path):
    first = launch(tmp_path, 1)
    for step, value in ((10, 1), (20, 1.01), (30, 50)):
        save_ranks(first, step, value)
    save_ranks(launch(tmp_path, 2, 20, is_rollback=True), 40, 1.02)
    assert stratckpt.diagnose(tmp_path).jumps == ()


def test_a_nan_in_any_replica_is_found(tmp_path):
    values = np.ones((512, 256), "<f4")
    run = naive.save_run(tmp_path, {"w": values}, {"w": Cut((3, 2), (0, -1))})
    cli("show", run, "--stats")
    values[101, 77] = np.nan
    naive.save(naive.rank_file(run, 5), {"w": values[:256]})
    [found] = report("show-stats", "show", run, "--stats", code=1)["tensors"]
    assert found["nan"] == 1
    naive.save(naive.rank_file(run, 5), {"w": np.zeros((256, 256), "<f4")})
    assert report("show-stats", "show", run, "--stats", code=1)["contradicted"] == ["w"]
