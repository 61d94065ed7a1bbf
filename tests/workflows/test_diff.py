import os
import shutil
import subprocess

import numpy as np
import pytest

import stratckpt
from tests import naive
from tests.naive import Cut, counting
from tests.support import (
    MANUAL,
    PROGRAM,
    RUNS,
    SHARED,
    cli,
    copy_of,
    fails,
    layout,
    needs_shared,
    report,
    strategy,
)

SAVED = [path for name, path in RUNS.items() if name.startswith("dp")]


def changes(tmp_path, old, new):
    a, b = (strategy(tmp_path, side, name=f"{n}.json") for n, side in enumerate((old, new)))
    result = stratckpt.diff(a, b)
    return [(c.kind, c.before, c.after) for c in result.changes], result.verdict


@pytest.mark.parametrize("run", SAVED, ids=lambda path: path.name)
def test_encoding_and_form_make_no_difference(run):
    for other in (run, run / "strategy_json", *run.glob("merged_strategy.*")):
        assert "loads as it is" in cli("diff", run / "strategy", other).out
    cli("diff", run / "strategy_json", run)


def test_nested_maps_equal_their_flattened_form_without_shapes(tmp_path):
    cli("merge", RUNS["dp2_mp4_nested"] / "strategy", "-o", tmp_path / "flat.json")
    cli("diff", RUNS["dp2_mp4_nested"] / "strategy", tmp_path / "flat.json")


@pytest.mark.parametrize(
    ("old", "new", "expected", "verdict"),
    [
        ({}, {"dev_matrix": [2, 1, 4, 1], "tensor_map": [1, 2]}, [], "loads"),
        ({"tensor_map": [-1, -1]}, {"dev_matrix": [8], "tensor_map": [-1, -1]}, [], "loads"),
        ({"opt_weight_shard_size": -1}, {"opt_weight_shard_size": 2}, [], "loads"),
        ({}, {"tensor_shape": None}, [], "loads"),
        ({}, {"tensor_map": [-1, 0]}, [("cut", "4×1", "1×4")], "reshard"),
        ({}, {"opt_weight_shard_size": -1}, [("optimizer", "1", "2")], "reshard"),
        ({}, {"dev_matrix": [4, 4]}, [("devices", "8", "16")], "reshard"),
        ({}, {"tensor_shape": [32, 8]}, [("shape", "16×8", "32×8")], "incompatible"),
        (
            {"tensor_shape": [20, 8]},
            MANUAL,
            [("manual", "none", "[3, 5, 4, 8] at [0, 3, 8, 12]")],
            "reshard",
        ),
        (
            {},
            {"dev_matrix": [4, 2], "tensor_map": [1, -1]},
            [("cut", "4×1 by map [0, -1] of mesh [2, 4]", "4×1 by map [1, -1] of mesh [4, 2]")],
            "reshard",
        ),
        (
            {"tensor_shape": [12, 8]},
            {"dev_matrix": [8], "tensor_shape": None},
            [("cut", "4×1", "8×1")],
            "incompatible",
        ),
    ],
)
def test_meaning_is_compared(old, new, expected, verdict, tmp_path):
    assert changes(tmp_path, {"w": layout(**old)}, {"w": layout(**new)}) == (expected, verdict)


def test_optimizer_state_on_one_side_still_loads(tmp_path):
    old = {"w": layout()}
    assert changes(tmp_path, old, old | {"adam_m.w": layout()})[1] == "loads"
    assert changes(tmp_path, old, old | {"v": layout()})[1] == "incompatible"


def test_layers_and_their_state_fold():
    arguments = "diff", RUNS["dp2_mp4_opt"], RUNS["dp2_mp2_pp2_opt"]
    folded, unfolded = (cli(*arguments, *flag, code=1).out for flag in ((), ["--verbose"]))
    assert "layers.{2..3}.*: stage 0 → 1" in folded
    assert "adam" not in folded
    assert "adam_v.layers.3.wq: stage 0 → 1" in unfolded
    only = report("diff", *arguments, "--param", "head.*", code=1)["changes"]
    assert {c["name"].endswith("head.weight") for c in only if c["subject"] != "job"} == {True}
    fails(*arguments, "--param", "wq", saying=["matches no tensor", "layers."])


@pytest.mark.filterwarnings("ignore:leaving out")
def test_the_verdict_counts_the_bytes_that_a_reshard_writes(tmp_path):
    a, b = RUNS["dp2_mp2_pp2_opt"], RUNS["dp2_mp4"] / "strategy"
    stratckpt.reshard(a, tmp_path, b)
    written = (t for held in naive.load_run(tmp_path) for name, t in held.items() if "." in name)
    assert stratckpt.diff(a, b).reshard_bytes == sum(len(tensor.data) for tensor in written)


def test_operator_strategy_files_differ_in_their_layout_sections():
    plain, laid_out = sorted(RUNS["special"].glob("operator_*.json"))
    assert {change.kind for change in stratckpt.diff(plain, laid_out).changes} == {"cut", "layout"}


@needs_shared
def test_the_pangu_pair_fits_a_screen_or_two():
    a = SHARED / "public/pangu-alpha/pangu_alpha_2.6B_ckpt_strategy.ckpt"
    b = SHARED / "public/mpangu-alpha-53/ckpt_strategy_exp4.ckpt"
    assert len(cli("diff", a, b, code=1).out.splitlines()) < 120


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_it_serves_as_a_git_diff_driver(tmp_path):
    def git(*arguments):
        environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        return subprocess.run(["git", *arguments], check=True, **options).stdout

    git("init")
    driver = f"""sh -c '{" ".join(PROGRAM)} diff "$2" "$5"; test $? -lt 2' --"""
    git("config", "diff.stratckpt.command", driver)
    (tmp_path / ".gitattributes").write_text("*strategy*.ckpt diff=stratckpt\n")
    shutil.copyfile(RUNS["dp1_mp2_pp4"] / "merged_strategy.ckpt", tmp_path / "strategy.ckpt")
    git("add", "strategy.ckpt")
    assert "head.weight: added" in git("diff", "--cached")
    shutil.copyfile(RUNS["dp2_mp2_pp2_opt"] / "merged_strategy.ckpt", tmp_path / "strategy.ckpt")
    assert "stages: 4 → 2" in git("diff")


@pytest.mark.parametrize("run", [p for p in SAVED if "tied" not in p.name], ids=lambda p: p.name)
def test_values_are_equal_across_shardings_and_formats(run):
    assert report("diff-values", "diff", "--values", run, RUNS["single"] / "full.ckpt")["equal"]


def test_a_differing_tensor_is_named_with_count_index_and_size(tmp_path):
    full = counting(64, 64)
    changed = full.copy()
    changed[40, 3] += 0.5
    changed[9, 60] -= 2
    a = naive.save_run(tmp_path / "a", {"w": full, "v": full}, {"w": Cut((4,), (-1, 0))})
    b = naive.save_run(tmp_path / "b", {"w": changed, "v": full}, {"w": Cut((2,), (0, -1))})
    arguments = "diff", "--values", a, b, "--memory", "4K"
    [found] = report("diff-values", *arguments, code=1)["differences"]
    facts = [found[key] for key in ("name", "count", "first_index", "max_difference")]
    assert facts == ["w", 2, [9, 60], 2.0]
    assert "w: 1 of 4,096 differ" in cli(*arguments, "--atol", 1, code=1).out
    cli(*arguments, "--rtol", 0.004)
    cli(*arguments, "--param", "v")


@pytest.mark.parametrize(
    ("a", "b", "largest", "within_one"),
    [
        (np.array([0.0]), np.array([-0.0]), 0, True),
        (np.array([0x7FC0], "<u2").view("V2"), np.array([0x7FC1], "<u2").view("V2"), 0, True),
        (np.array([0x3F80], "<u2").view("V2"), np.array([0x4040], "<u2").view("V2"), 2, False),
        (np.array([np.nan]), np.array([1.0]), np.nan, False),
        (np.array([1.0]), np.array([np.inf]), np.inf, False),
        (np.array([2**62]), np.array([2**62 + 2]), 2, False),
        (np.array([-128], "i1"), np.array([127], "i1"), 255, False),
        (naive.Stored("Int4", (1,), b"\x70"), naive.Stored("Int4", (1,), b"\x60"), 1, True),
    ],
)
def test_values_are_bits_unless_loosened(a, b, largest, within_one, tmp_path):
    paths = [naive.save(tmp_path / f"{n}.ckpt", {"w": side}) for n, side in enumerate((a, b))]
    [found] = stratckpt.diff_values(*paths).differences
    assert found.max_difference == pytest.approx(largest, nan_ok=True)
    assert stratckpt.diff_values(*paths, atol=1, rtol=1e-30).equal == within_one


def test_tensors_that_cannot_be_compared_differ(tmp_path):
    w = counting(4)
    a = naive.save(tmp_path / "a.ckpt", {"a": w, "shape": w, "type": w, "accu_grads.a": w})
    b = naive.save(tmp_path / "b.ckpt", {"b": w, "shape": w[:2], "type": w.view("<i4")})
    kinds = [found.kind for found in stratckpt.diff_values(a, b).differences]
    assert kinds == ["only_a", "only_b", "shape", "dtype"]


def test_one_wrong_replica_is_a_difference(tmp_path):
    run = copy_of("dp2_mp4", tmp_path)
    naive.edit(naive.rank_file(run, 7), lambda t: t.update({"head.weight": counting(24, 24)}))
    assert "rank 3 and rank 7" in cli("diff", "--values", RUNS["dp2_mp4"], run, code=1).out
