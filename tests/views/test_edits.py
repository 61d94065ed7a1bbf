import ml_dtypes
import numpy as np
import pytest

import stratckpt
from stratckpt import Edits, StratckptError
from tests import naive
from tests.naive import Cut, Stored, counting
from tests.support import RUNS, cli, fails
from tests.views.support import PAIRS, ours

RUN = RUNS["dp2_mp2_pp2_opt"]
WHOLE = naive.load(RUNS["single"] / "full.ckpt")
COUNTERS = {name for name in WHOLE if "." not in name}


@pytest.fixture
def merged(tmp_path):
    def merge(*options, source=RUN):
        outcome = cli("merge", "--weights", source, *options, "-o", tmp_path / "w.ckpt", "--force")
        return naive.load(tmp_path / "w.ckpt"), outcome.said

    return merge


def test_state_follows_its_parameter_and_counters_stay(merged):
    found, _ = merged("--include", "layers.1.*", "--include", "head.*", "--exclude", "*.w1")
    kept = {n for n in WHOLE if ("layers.1." in n or "head." in n) and not n.endswith(".w1")}
    assert "adam_v.head.weight" in kept
    assert found == {name: WHOLE[name] for name in kept | COUNTERS}


def test_renames_apply_in_order_to_parameters_only(merged):
    found, _ = merged("--rename", r"^=net.", "--rename", r"^net\.layers\.(\d)=block\1")
    assert found["adam_m.block2.wq"] == WHOLE["adam_m.layers.2.wq"]
    assert found["net.head.weight"] == WHOLE["head.weight"]
    assert len(found) == len(WHOLE) and found.keys() >= COUNTERS


def test_a_sharded_output_gets_a_strategy_with_the_new_names(tmp_path):
    edits = "--rename", "^layers=blocks", "--exclude", "layers.3.*", "--vocab", 120
    cli("reshard", RUN, *edits, "--mp", 4, "--dp", 1, "-o", tmp_path / "out")
    cli("validate", "--deep", "--strict", tmp_path / "out")
    cli("merge", "--weights", RUN, *edits, "-o", tmp_path / "w.ckpt")
    cli("diff", "--values", tmp_path / "out", tmp_path / "w.ckpt")


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (["--include", "layer.*"], "matches no tensor"),
        (["--exclude", "nothing"], "matches no tensor"),
        (["--exclude", "*.*"], "no parameter is left"),
        (["--rename", "absent=x"], "matches no parameter"),
        (["--rename", r"layers\.\d=layers.0"], "would both be named"),
        (["--rename", "head.weight=step_num"], "would both be named"),
        (["--rename", "(=x"], "unterminated"),
        (["--rename", "head"], "is not REGEX=REPLACEMENT"),
        (["--vocab", 0], "expected a number of rows"),
    ],
)
def test_an_edit_that_cannot_be_meant_is_refused(options, saying, tmp_path):
    fails("merge", "--weights", RUN, *options, "-o", tmp_path / "w.ckpt", saying=saying)
    assert not list(tmp_path.iterdir())


def test_only_weights_are_cast(merged):
    found, _ = merged("--dtype", "bfloat16")
    for name, before in WHOLE.items():
        if name in COUNTERS or name.startswith("adam"):
            assert found[name] == before
        else:
            values = (
                before.array.view(ml_dtypes.bfloat16) if before.type == "BFloat16" else before.array
            )
            rounded = values.astype(np.float32).astype(ml_dtypes.bfloat16)
            assert found[name] == Stored("BFloat16", before.shape, rounded.tobytes())


@pytest.mark.parametrize(("pair", "kept"), [("deepseek_v3", "expert_bias"), ("llama", "norm")])
def test_what_a_model_keeps_in_float32_stays(pair, kept, merged):
    found, _ = merged("--dtype", "float16", source=PAIRS / pair / "mindformers.safetensors")
    assert {n for n, one in found.items() if one.type == "Float32"} == {
        n for n in ours(pair) if kept in n
    }


def test_an_overflow_leaves_no_output(tmp_path):
    run = naive.save_run(
        tmp_path / "run", {"a.w": counting(8, 4, start=65500)}, {"a.w": Cut((2,), (0, -1))}
    )
    arguments = "--dtype", "float16", "-o"
    fails(
        "reshard", run, "--mp", 1, *arguments, tmp_path / "out", saying=["a.w", "65520", "infinite"]
    )
    fails("merge", "--weights", run, *arguments, tmp_path / "w.ckpt", saying="infinite")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_fp8_is_not_cast_without_its_scales(tmp_path):
    arguments = "merge", "--weights", PAIRS / "deepseek_v3_fp8/hf", "-o", tmp_path / "w.ckpt"
    fails(*arguments, "--dtype", "bfloat16", saying="--names mindformers")


def test_a_vocabulary_is_padded_with_zeros_and_trimmed_again(merged, tmp_path):
    rows = WHOLE["head.weight"].shape[0]
    padded, _ = merged("--vocab", rows + 5)
    tables = {name for name in WHOLE if padded[name] != WHOLE[name]}
    assert tables == {
        p + n for p in ("", "adam_m.", "adam_v.") for n in ("head.weight", "embedding.table")
    }
    for name in tables:
        zeros = bytes(len(WHOLE[name].data) // rows * 5)
        assert padded[name].data == WHOLE[name].data + zeros
    source = naive.save(tmp_path / "padded.ckpt", padded)
    trimmed, said = merged("--vocab", rows, source=source)
    assert trimmed == WHOLE and "LOS002" not in said
    words = "merge", "--weights", source, "--vocab", rows - 1, "-o", tmp_path / "fewer.ckpt"
    fails(*words, saying=["drops trained rows", "--accept LOS002"])
    cli(*words, "--accept", "LOS002")


def test_a_vocabulary_must_be_unambiguous(tmp_path):
    tensors = {"embed.weight": counting(8, 2), "head.weight": counting(3, 2)}
    source = naive.save(tmp_path / "m.ckpt", tensors)
    with pytest.raises(StratckptError, match="cannot tell which rows"):
        stratckpt.merge_weights(source, tmp_path / "w.ckpt", edits=Edits(vocab=9))
