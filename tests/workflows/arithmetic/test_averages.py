"""Which saves are averaged, with what coefficients, and what is left out."""

import shutil

import numpy as np
import pytest

import stratckpt
from stratckpt import Edits, StratckptError
from tests import naive
from tests.naive import Cut
from tests.support import cli, fails
from tests.workflows.arithmetic.support import LORA, arrays, assert_close, base, exported

TABLE = np.arange(6, dtype=np.int32)


def save(folder, step, **changes):
    """Two ranks, whose weight is the step."""
    tensors = {
        "fc.weight": np.full((4, 2), step, "f4"),
        "adam_m.fc.weight": np.ones((4, 2), "f4"),
        "router.table": TABLE,
        "global_step": np.array([step], "i4"),
        "loss_scale": np.array(step, "f4"),
    }
    cuts = {"fc.weight": Cut((2,), (0, -1)), "router.table": Cut((2,), (-1,))}
    cuts["adam_m.fc.weight"] = cuts["fc.weight"]
    naive.save_strategy(folder / "strategy" / "merged_strategy.ckpt", cuts)
    for rank, held in enumerate(naive.slices(tensors | changes, cuts)):
        name = f"rank_{rank}/net_rank_{rank}-1_{step}.safetensors"
        naive.save(folder / "checkpoint" / name, held)
    return folder


@pytest.fixture
def run(tmp_path):
    for step in 10, 20, 40, 80:
        save(tmp_path / "run", step)
    return tmp_path / "run"


def mean(run, *options):
    out = run.parent / "mean.safetensors"
    cli("merge", "--weights", run, *options, "-o", out, "--force")
    return arrays(out)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--average", "last:2"], 60),
        (["--average", "last:2", "--step", 40], 30),
        (["--average", "last:3", "--coefficients", "1,1,2"], 55),
        (["--average", "80,10", "--coefficients", "0.3,0.1"], 62.5),
        (["--average", "1_10, 20", "--coefficients=-1,2"], 30),
    ],
)
def test_the_chosen_saves_are_weighed_in_order(run, options, expected):
    found = mean(run, *options)
    assert found.keys() == {"fc.weight", "router.table"}
    assert (found["fc.weight"] == expected).all() and (found["router.table"] == TABLE).all()


def test_a_save_that_is_cut_short_is_not_among_the_last(run):
    next(run.glob("checkpoint/rank_1/*_80.*")).unlink()
    assert (mean(run, "--average", "last:2")["fc.weight"] == 30).all()


def test_several_runs_follow_one_flag_or_each_their_own(run, tmp_path):
    b, c = save(tmp_path / "b", 2), save(tmp_path / "c", 8)
    for options in ["--average-with", b, c], ["--average-with", b, "--average-with", c]:
        assert (mean(run, *options)["fc.weight"] == 30).all()


def test_the_python_api_takes_paths_and_iterators(run, tmp_path):
    edits = Edits(average_with=iter([save(tmp_path / "b", 2)]), coefficients=np.array([1, 2]))
    stratckpt.reshard(run, tmp_path / "out", form="safetensors", edits=edits)
    assert (naive.load_run(tmp_path / "out")[1]["fc.weight"].array == 28).all()
    with pytest.raises(StratckptError, match="average_with"):
        Edits(average_with=str(run))


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (["--average", "last:5"], "--average last:4"),
        (["--average", "last:0"], "names no saves"),
        (["--average", "last"], "names no saves"),
        (["--average", "10,30"], "there is no step 30"),
        (["--average", "10,1_10"], "twice"),
        (["--average", "10,20", "--step", 20], "leave out --step"),
        (["--average", "last:2", "--coefficients", "1,2,3"], "3 numbers, for 2 saves"),
        (["--average", "last:2", "--coefficients=1,-1"], "positive sum"),
        (["--average", "last:2", "--coefficients", "1,nan"], "finite"),
        (["--coefficients", "1,2"], "goes with --average"),
    ],
)
def test_a_choice_that_is_not_clear_is_refused(run, options, saying):
    fails("merge", "--weights", run, *options, "-o", run.parent / "m.safetensors", saying=saying)


@pytest.mark.parametrize(
    ("name", "value", "saying"),
    [
        ("router.table", TABLE[::-1], "Int32 values cannot be averaged"),
        ("router.table", TABLE[:4], "router.table has shape 6 in"),
        ("fc.bias", np.ones(4, "f4"), "1 tensor in only one"),
    ],
)
def test_saves_that_disagree_are_refused_until_the_tensor_is_left_out(run, name, value, saying):
    other = "--average-with", save(run.parent / "b", 20, **{name: value})
    fails("merge", "--weights", run, *other, "-o", run.parent / "m.safetensors", saying=saying)
    assert (mean(run, *other, "--exclude", name)["fc.weight"] == 50).all()


def test_a_nan_in_any_save_is_refused(run):
    save(run, 40, **{"fc.weight": np.full((4, 2), np.nan, "f4")})
    out = run.parent / "m.safetensors"
    fails("merge", "--weights", run, "--average", "last:2", "-o", out, saying=["fc.weight", "NaN"])
    assert not out.exists()


def test_a_damaged_replica_in_another_run_is_noticed(run):
    other = save(run.parent / "b", 2)
    naive.edit(naive.rank_file(other, 1), lambda held: held.update({"router.table": TABLE + 1}))
    out = run.parent / "m.safetensors"
    fails("merge", "--weights", run, "--average-with", other, "-o", out, saying="router.table")


def test_the_output_may_not_replace_another_input(run):
    other = save(run.parent / "b", 2)
    fails("reshard", run, "--average-with", other, "-o", other, "--force", saying=str(other.name))
    assert naive.load_run(other)[0]["fc.weight"].array[0, 0] == 2


def test_adapters_are_merged_before_they_are_averaged(tmp_path):
    run = LORA / "qwen3" / "output"
    options = "--config", LORA / "qwen3" / "job.yaml", "--model", base("qwen3")
    early = exported(run, tmp_path / "early", *options, "--step", 4)
    late = arrays(LORA / "qwen3" / "merged")
    expected = {name: (early[name] + late[name]) / 2 for name in late}
    assert_close(exported(run, tmp_path / "mean", *options, "--average", "last:2"), expected)


def test_a_run_averages_with_the_model_that_it_started_from(tmp_path):
    sample = LORA / "qwen3_dp2_mp2_opt"
    options = "--config", sample / "job.yaml", "--average-with", base("qwen3")
    cli("reshard", sample / "output", *options, "-o", tmp_path / "run")
    assert "resume_training: true" not in (tmp_path / "run" / "job.yaml").read_text().lower()
    start, end = arrays(base("qwen3")), arrays(LORA / "qwen3" / "merged")
    expected = {name: (start[name] + end[name]) / 2 for name in end}
    assert_close(exported(tmp_path / "run", tmp_path / "out", "--model", base("qwen3")), expected)


def test_fused_rows_are_brought_to_one_order_first(tmp_path):
    per_rank = "--model-option", "use_contiguous_weight_layout_attention=true"
    for name, options in ("a", [*per_rank, "--mp", 2]), ("b", ["--mp", 4]), ("c", per_rank):
        cli("reshard", base("qwen3"), "--names", "mindformers", *options, "-o", tmp_path / name)
    options = "--average-with", tmp_path / "b", tmp_path / "c", "--model", base("qwen3")
    assert_close(exported(tmp_path / "a", tmp_path / "out", *options), arrays(base("qwen3")))

    shutil.rmtree(tmp_path / "b" / ".stratckpt-record")
    (tmp_path / "b" / "job.yaml").unlink(missing_ok=True)
    words = "reshard", tmp_path / "a", *options, "--as", "huggingface", "-o", tmp_path / "no"
    fails(*words, saying="is unknown")
