import ast
import inspect
import json
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import is_dataclass

import pytest

import stratckpt
from stratckpt import Degrees, Reading, StratckptError, compat, options, results
from stratckpt.keywords import as_keywords
from tests import naive
from tests.support import ROOT, RUNS, all_commands, assert_golden, fails

pytestmark = pytest.mark.filterwarnings("ignore::stratckpt.StratckptWarning")
PAIRS = [
    ("dp2_mp4_opt", "dp2_mp2_pp2_opt"),
    ("dp2_mp2_pp2_opt", "dp2_mp4_nested"),
    ("dp2_mp4", "dp1_mp2_pp4"),
]


def saved(name):
    return naive.load_run(RUNS[name], accumulators=False)


def shown(default):
    is_plain = type(default).__module__ == "builtins"
    is_empty = not is_plain and vars(default) == vars(type(default)())
    return f"{type(default).__name__}()" if is_empty else repr(default)


def surface_of(member):
    """Each parameter, with its position and default, and each other public attribute."""
    yield ""
    is_called = inspect.isfunction(member) or is_dataclass(member) or member is StratckptError
    parameters = inspect.signature(member).parameters if is_called else {}
    for position, one in enumerate(parameters.values()):
        default = "" if one.default is one.empty else f"={shown(one.default)}"
        place = "*" if one.kind is one.KEYWORD_ONLY else position
        yield f"({one.name}{default}) {place}"
    if isinstance(member, type):
        names = getattr(member, "__members__", vars(member))
        yield from (f".{name}" for name in names if name[0] != "_" and name not in parameters)


def test_the_public_surface_changes_only_on_purpose():
    """A result's fields are its constructor's parameters. `*` marks the keyword-only ones."""
    lines = [
        f"{module.__name__}.{name}{detail}\n"
        for module in (stratckpt, compat)
        for name in module.__all__
        for detail in surface_of(getattr(module, name))
    ]
    assert_golden("api.txt", "".join(sorted(lines)))


@pytest.mark.parametrize("module", [results, options])
def test_every_result_and_option_type_imports_from_the_package(module):
    for name, member in inspect.getmembers(module, inspect.isclass):
        if member.__module__ == module.__name__ and not name.startswith("_"):
            assert getattr(stratckpt, name) is member


def test_errors_and_warnings_name_keywords_in_python_and_flags_in_a_shell(tmp_path):
    run, output = RUNS["dp2_mp4"], tmp_path / "s.json"
    with pytest.warns(stratckpt.StratckptWarning, match=r"`convert\(shapes_from=…\)` supplies"):
        stratckpt.merge(run, output)
    with pytest.raises(StratckptError, match="hint: force=True replaces it"):
        stratckpt.merge(run, output)
    fails("merge", run, "-o", output, saying="hint: --force replaces it")
    with pytest.raises(StratckptError, match=r"give Reading\(strategy=…\); or Reading\(whole=True"):
        stratckpt.merge_weights(
            shutil.copytree(run / "checkpoint", tmp_path / "a"), tmp_path / "w.ckpt"
        )


def messages_of(source):
    tree = ast.parse(source.read_text())
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [node.value for node in constants if node not in docstrings and type(node.value) is str]


def test_every_flag_in_a_message_becomes_a_keyword_that_exists():
    """If this fails, stratckpt/keywords.py needs a line for the flag."""
    members = (getattr(stratckpt, name) for name in stratckpt.__all__)
    functions = [member for member in members if inspect.isfunction(member)]
    keywords = {name for function in functions for name in inspect.signature(function).parameters}
    only_for_the_shell = {"cli", "report", "operators", "keywords.py"}
    flags = {
        flag
        for source in (ROOT / "stratckpt").rglob("*.py")
        if only_for_the_shell.isdisjoint(source.relative_to(ROOT).parts)
        for message in messages_of(source)
        for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]+", re.sub("`stratckpt [^`]*", "", message))
    }
    flags &= {flag for _, one in all_commands() for param in one.params for flag in param.opts}
    assert len(flags) > 20
    for flag in flags:
        owner, keyword = re.match(r"(?:(\w+)\()?(\w*)", as_keywords(flag)).groups()
        known = inspect.signature(getattr(stratckpt, owner)).parameters if owner else keywords
        assert keyword in known or (owner and not keyword), flag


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
