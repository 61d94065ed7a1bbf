import inspect
import json
import pickle
import subprocess
import sys

import pytest

import stratckpt
from stratckpt import Degrees, Reading, StratckptError, compat
from tests import naive
from tests.support import RUNS, assert_golden

pytestmark = pytest.mark.filterwarnings("ignore::stratckpt.StratckptWarning")
PAIRS = [
    ("dp2_mp4_opt", "dp2_mp2_pp2_opt"),
    ("dp2_mp2_pp2_opt", "dp2_mp4_nested"),
    ("dp2_mp4", "dp1_mp2_pp4"),
]


def saved(name):
    return naive.load_run(RUNS[name], accumulators=False)


def test_the_public_surface_changes_only_on_purpose():
    lines = []
    for module in (stratckpt, compat):
        for name in module.__all__:
            member = getattr(module, name)
            is_error = isinstance(member, type) and issubclass(member, Exception)
            names = [] if is_error else inspect.signature(member).parameters
            lines.append(f"{module.__name__}.{name}({', '.join(names)})\n")
    assert_golden("api.txt", "".join(lines))


def test_functions_take_strings_and_report_progress(tmp_path):
    class Counting(stratckpt.Progress):
        def start(self, activity, total_bytes):
            self.left = [total_bytes]

        def advance(self, nbytes):
            self.left.append(-nbytes)

    progress, source = Counting(), str(RUNS["dp2_mp4_opt"])
    result = stratckpt.reshard(source, str(tmp_path), Degrees(mp=2, pp=2), progress=progress)
    assert (result.devices, str(result.derivation.source)[:16]) == (8, "dp 2, mp 4, pp 1")
    assert sum(progress.left) == 0
    assert stratckpt.diff_values(source, tmp_path).equal


def test_every_failure_is_one_type_that_survives_pickling(tmp_path):
    for call in (
        lambda: stratckpt.describe(tmp_path / "absent"),
        lambda: stratckpt.merge_weights(RUNS["frozen_dp2_mp4"], tmp_path / "w.ckpt"),
        lambda: stratckpt.reshard(RUNS["dp2_mp4"], tmp_path, form="pytorch"),
        lambda: stratckpt.describe(RUNS["single"] / "full.ckpt", param="x"),
        lambda: Reading(fused_fixed="*.qkv"),
        lambda: Degrees(mp=0),
    ):
        with pytest.raises(StratckptError) as caught:
            call()
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_help_loads_no_heavy_library():
    script = (
        "import sys; from stratckpt.cli.app import app\n"
        "for words in (['--help'], ['reshard', '--help']): app(words, standalone_mode=False)\n"
        "assert not {'numpy', 'google.protobuf', 'jsonschema'} & sys.modules.keys()"
    )
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    assert b"--stage-layers" in output


@pytest.mark.parametrize(("source", "target"), PAIRS)
@pytest.mark.parametrize("form", ["ckpt", "safetensors"])
def test_transform_checkpoints(source, target, form, tmp_path):
    strategies = (RUNS[name] / "strategy" for name in (source, target))
    compat.transform_checkpoints(
        RUNS[source] / "checkpoint", tmp_path, "ckpt_", *strategies, 1, form
    )
    assert [naive.load(tmp_path / f"rank_{n}/ckpt_{n}.{form}") for n in range(8)] == saved(target)


def test_no_strategy_means_unsplit(tmp_path):
    run = RUNS["dp2_mp2_pp2_opt"]
    compat.transform_checkpoints(
        run / "checkpoint", tmp_path / "a", "w", run / "merged_strategy.ckpt"
    )
    assert naive.load(tmp_path / "a/rank_0/w0.ckpt") == naive.load(RUNS["single"] / "full.ckpt")
    compat.transform_checkpoints(tmp_path / "a", tmp_path / "b", "w", None, run / "strategy")
    assert naive.load(tmp_path / "b/rank_6/w6.ckpt") == saved(run.name)[6]
    assert compat.rank_list_for_transform(6, None, run / "strategy") == [0]
    assert compat.rank_list_for_transform(0, run / "strategy") == list(range(8))
    with pytest.raises(StratckptError, match="differs between"):
        compat.transform_checkpoints(RUNS["dp2_mp4"] / "checkpoint", tmp_path / "c", "w")


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_the_listed_ranks_are_enough_for_one_rank(source, target, tmp_path):
    strategies = [RUNS[name] / "strategy" for name in (source, target)]
    for rank, expected in enumerate(saved(target)):
        needed = compat.rank_list_for_transform(rank, *strategies)
        files = {n: naive.rank_file(RUNS[source], n) for n in needed}
        compat.transform_checkpoint_by_rank(rank, files, tmp_path / "w.ckpt", *strategies)
        assert naive.load(tmp_path / "w.ckpt") == expected
    del files[needed[-1]]
    with pytest.raises(StratckptError, match=f"missing ranks? .*{needed[-1]}"):
        compat.transform_checkpoint_by_rank(rank, files, tmp_path / "w.ckpt", *strategies)


def test_merge_pipeline_strategys(tmp_path):
    compat.merge_pipeline_strategys(RUNS["dp1_mp2_pp4"] / "strategy", tmp_path / "m.ckpt")
    assert stratckpt.diff(tmp_path / "m.ckpt", RUNS["dp1_mp2_pp4"] / "merged_strategy.ckpt").equal


def test_unified_safetensors_drops_renames_and_splits(tmp_path, monkeypatch):
    monkeypatch.setattr("stratckpt.forms.unified.PART_BYTES", 30_000)
    run = RUNS["dp4_mp2_opt2_dedup"]

    def choose(name):
        return "lm_head.weight" if name == "head.weight" else "adam" not in name

    for machine in (2, 1):
        options = {"file_suffix": "3_120", "choice_func": choose, "split_dst_file": (machine, 2)}
        compat.unified_safetensors(run / "checkpoint", run / "strategy", tmp_path, False, **options)
    weight_map = json.loads((tmp_path / "param_name_map.json").read_text())["weight_map"]
    found = {name: naive.load(tmp_path / file)[name] for name, file in weight_map.items()}
    whole = naive.load(RUNS["single"] / "full.ckpt")
    whole["lm_head.weight"] = whole.pop("head.weight")
    assert found == {name: t for name, t in whole.items() if "." in name and "adam" not in name}


def test_restore_group_info_list():
    assert compat.restore_group_info_list(RUNS["special"] / "group_info_rank_1.pb") == [1, 5]
