import json
import shutil
from xml.etree import ElementTree

import pytest

import stratckpt
from tests import naive
from tests.support import (
    HOSTILE,
    PUBLIC_STRATEGIES,
    ROOT,
    RUNS,
    assert_golden,
    cli,
    copy_of,
    fails,
    layout,
    report,
    strategy,
)

HEALTHY = [path for name, path in RUNS.items() if "frozen" not in name]


@pytest.fixture
def broken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layouts = {f"layers.{n}.wq": layout(tensor_map=[0, 0]) for n in range(80)}
    strategy(
        tmp_path, layouts | {HOSTILE: layout(tensor_shape=[6, 8]), "b": layout(tensor_shape=None)}
    )
    (tmp_path / "empty.ckpt").touch()
    return "s.json", "empty.ckpt"


@pytest.mark.parametrize("run", HEALTHY, ids=lambda path: path.name)
def test_healthy_runs_and_each_of_their_files_raise_no_alarm(run):
    assert not stratckpt.validate(run, deep=True).findings
    for path in run.rglob("*"):
        if path.suffix != ".md" and not path.name.startswith("rank_"):
            assert not stratckpt.validate(path).findings, path


@pytest.mark.parametrize("path", PUBLIC_STRATEGIES)
def test_public_strategies_raise_no_alarm(path):
    cli("validate", path, "--strict")


def test_the_frozen_runs_unlisted_slice_is_a_finding():
    [finding] = report("validate", "validate", RUNS["frozen_dp2_mp4"], code=1)["findings"]
    assert (finding["code"], finding["item"]) == ("RUN006", "layers.0.wq")


@pytest.mark.parametrize("form", ["text", "github"])
def test_one_cause_is_one_entry_and_names_stay_text(form, broken):
    assert_golden(f"validate.{form}.txt", cli("validate", *broken, "--format", form, code=1).out)


def test_json_has_every_finding_with_its_values(broken):
    findings = report("validate", "validate", *broken, code=1)["findings"]
    assert len(findings) == 83
    assert HOSTILE in [finding["item"] for finding in findings]
    assert {(f["actual"], f["expected"]) for f in findings if f["code"] == "LAY002"} == {(2, 1)}


def test_junit_parses_and_counts_errors_as_failures(broken):
    paths = *broken, RUNS["dp2_mp4"] / "strategy_json"
    suites = ElementTree.fromstring(cli("validate", *paths, "--format", "junit", code=1).out)
    assert (suites.get("tests"), suites.get("failures")) == ("84", "82")
    assert len(suites.findall("testsuite/testcase/failure")) == 82


def test_rules_are_chosen_by_code_prefix_or_name(broken):
    def codes(*options, code=1):
        found = report("validate", "validate", *broken, *options, code=code)["findings"]
        return {finding["code"] for finding in found}

    assert codes("--select", "lay") == {"LAY002", "LAY005"}
    assert codes("--ignore", "axis-reused,FIL", "--ignore", "LAY005", code=0) == {"SCH003"}
    assert codes("--select", "SCH", "--strict") == {"SCH003"}
    fails("validate", *broken, "--select", "LAY999", saying="no rule 'LAY999'")


def test_a_missing_path_or_an_empty_folder_is_no_pass(tmp_path):
    fails("validate", tmp_path / "absent.ckpt", saying="No such file")
    fails("validate", tmp_path, saying="nothing to validate")
    (tmp_path / "config.json").write_text("{}")
    fails("validate", tmp_path, saying="no strategy, group or weight files")


def test_every_damaged_file_of_a_run_is_reported(tmp_path):
    run = copy_of("dp2_mp4_opt", tmp_path)
    paths = [naive.rank_file(run, rank) for rank in (2, 5)]
    for path in paths:
        path.write_bytes(path.read_bytes()[:-1])
    found = [(f.code, f.file) for f in stratckpt.validate(run).findings]
    assert found == [("FIL001", str(path)) for path in paths]


def test_different_jobs_in_one_folder_do_not_conflict(tmp_path):
    for name in ("dp2_mp2_pp2_opt", "dp1_mp2_pp4"):
        shutil.copy(RUNS[name] / "merged_strategy.ckpt", tmp_path / f"strategy_{name}.ckpt")
    cli("validate", tmp_path, "--strict")


def test_the_rule_reference_is_generated_from_the_rules():
    assert (ROOT / "docs" / "rules.md").read_text() == cli("rules", "--format", "markdown").out
    [rule] = report("rules", "rules", "LAY002")["rules"]
    assert rule["explanation"] in cli("rules", "axis-reused").said


@pytest.mark.parametrize("path", sorted((ROOT / "schemas").glob("*.json")), ids=lambda p: p.name)
def test_schemas_are_valid_2020_12(path):
    from jsonschema import Draft202012Validator

    schema = json.loads(path.read_text())
    assert schema["$schema"] == Draft202012Validator.META_SCHEMA["$id"]
    Draft202012Validator.check_schema(schema)
