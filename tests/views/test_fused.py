import numpy as np
import pytest

from stratckpt import StratckptError, compat
from tests import naive
from tests.naive import Cut, counting
from tests.support import cli, fails

FUSED = "--fused", "*.w_qkv.weight=4:1:1"


def model(mp):
    """Each model-parallel rank's rows are its share of q, then of k, then of v."""

    def grouped(*columns, start):
        segments = np.split(counting(144, *columns, start=start), [96, 120])
        shares = [np.split(segment, mp) for segment in segments]
        return np.concatenate([share[rank] for rank in range(mp) for share in shares])

    return {
        "l.0.w_qkv.weight": grouped(5, start=0),
        "l.0.w_qkv.bias": grouped(start=1000),
        "adam_m.l.0.w_qkv.weight": grouped(5, start=2000),
        "l.0.wo.weight": counting(144, 5),
    }


def stage(dp, mp, opt=0):
    return {n: Cut((dp, mp), (0, -1)[: tensor.ndim], opt) for n, tensor in model(1).items()}


@pytest.mark.parametrize(
    ("old", "new"),
    [((1, 4), (1, 2)), ((2, 2, -1), (1, 8)), ((1, 3), (2, 4, -1)), ((2, 2), (4, 2, -1))],
)
def test_rows_follow_the_model_parallel_degree(old, new, tmp_path):
    source = naive.save_run(tmp_path / "run", model(old[1]), stage(*old))
    target, out = naive.save_strategy(tmp_path / "t.ckpt", stage(*new)), tmp_path / "out"
    cli("reshard", source, "--to", target, *FUSED, "--memory", "4K", "-o", out)
    assert naive.load_run(out) == naive.slices(model(new[1]), stage(*new))
    cli("diff", "--values", source, out, *FUSED)
    cli("diff", "--values", source, out, code=0 if old[1] == new[1] else 2)


@pytest.mark.parametrize("form", ["safetensors", "checkpoint2"])
def test_a_merge_has_one_group_in_every_format(form, tmp_path):
    source = naive.save_run(tmp_path / "run", model(4), stage(2, 4, -1))
    counters = [
        f"--counter={n}=1" for n in ("epoch_num", "step_num", "global_step", "global_batch_size")
    ]
    cli("reshard", source, "--as", form, *counters, "-o", tmp_path / "out")
    cli("merge", "--weights", tmp_path / "out", *FUSED, "-o", tmp_path / "w.ckpt")
    merged = naive.load(tmp_path / "w.ckpt")
    assert all(merged[name] == naive.Stored.of(tensor) for name, tensor in model(1).items())


def test_a_name_that_looks_fused_stops_until_told(tmp_path):
    source = naive.save_run(tmp_path / "run", model(4), stage(1, 4))
    arguments = "reshard", source, "--mp", 2, "-o", tmp_path / "out"
    fails(*arguments, saying=["from 4 to 2", "w_qkv", "--fused 'GLOB=RATIO'", "--fused-fixed '*'"])
    fails(*arguments, "--fused", "*.w_qkv.weight=4:2:1", saying="do not divide as 4:2:1")
    fails(*arguments, "--fused", "w_qkv=4:1:1", saying="matches no tensor")
    cli(*arguments, "--fused-fixed", "*.w_qkv.weight")
    assert naive.load_run(tmp_path / "out") == naive.slices(model(4), stage(1, 2))
    cli("reshard", source, "--dp", 2, "-o", tmp_path / "same degree")


def test_compat_needs_the_order_too(tmp_path):
    source = naive.save_run(tmp_path / "run", model(4), stage(1, 4))
    arguments = source / "checkpoint", tmp_path, "w", source / "strategy"
    with pytest.raises(StratckptError, match="row order"):
        compat.transform_checkpoints(*arguments)
    compat.transform_checkpoints(*arguments, fused=[FUSED[1]])
    merged = naive.load(tmp_path / "rank_0" / "w0.ckpt")
    assert merged == {name: naive.Stored.of(tensor) for name, tensor in model(1).items()}


def test_columns_move_where_columns_are_cut(tmp_path):
    def transposed(mp):
        tensors = {name: array.T.copy() for name, array in model(mp).items()}
        return tensors, {
            name: Cut((mp,), (-1, 0)[-array.ndim :]) for name, array in tensors.items()
        }

    source = naive.save_run(tmp_path / "run", *transposed(4))
    arguments = "reshard", source, "--mp", 2, "-o", tmp_path / "out"
    fails(*arguments, saying="--fused-fixed")
    cli(*arguments, *FUSED)
    assert naive.load_run(tmp_path / "out") == naive.slices(*transposed(2))


def test_a_weight_that_is_cut_on_two_dims_is_refused(tmp_path):
    name = "l.0.w_qkv.weight"
    source = naive.save_run(tmp_path / "run", {name: counting(48, 48)}, {name: Cut((2, 2), (1, 0))})
    fails("merge", "--weights", source, *FUSED, "-o", tmp_path / "w.ckpt", saying="which of them")


@pytest.mark.parametrize(("ratio", "code"), [("8:2:2", 2), ("32:8:8", 0), ("4:1:1", 0)])
def test_a_cut_through_a_kv_head_is_refused(ratio, code, tmp_path):
    source = naive.save_run(tmp_path / "run", model(2), stage(1, 2))
    words = "reshard", source, "--mp", 8, "--fused", f"*.w_qkv.weight={ratio}", "--dry-run"
    assert ("cut through its 2 KV heads" in cli(*words, code=code).said) == bool(code)
