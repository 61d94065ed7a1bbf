"""What all commands share: help, usage errors, --debug, and options that do not apply."""

import re
from dataclasses import replace

import pytest

import stratckpt
from stratckpt import Degrees, Finding, Reading, Severity, Validation
from stratckpt.report import findings
from tests.support import EXAMPLES, RUNS, all_commands, cli, fails

RUN = RUNS["dp2_mp4_opt"]
STRATEGIES = RUN / "strategy"
FILE = STRATEGIES / "ckpt_strategy_rank_0.ckpt"


@pytest.mark.parametrize(
    ("words", "command"), [pytest.param(*one, id=" ".join(one[0])) for one in all_commands()]
)
def test_help_is_whole_and_clean_at_80_columns(words, command):
    page = cli(*words, "--help").out
    assert max(map(len, page.splitlines())) <= 80
    assert not re.search(r"<\w|\[\[[A-Z]|[{}]|None\b|\x1b", page)
    said = set(re.split(r"[\s,]+|\.\s", page))
    for parameter in command.params:
        choices = [choice.value for choice in parameter.type_descriptor.choices or ()]
        flags = [flag for flag in parameter.opts if flag.startswith("-")]
        assert parameter.help
        assert said >= {*flags, *choices}


def test_a_bare_command_prints_its_help():
    for words in ([], ["merge"], ["infer"], ["infer", "op"]):
        assert cli(*words, code=2).out == cli(*words, "-h").out


def test_a_usage_error_says_where_help_is():
    fails("shwo", saying=["Did you mean 'show'?", "see `stratckpt --help`"])
    fails("show", RUN, "--rank", "x", saying=["--rank", "integer", "see `stratckpt show --help`"])
    fails("show", RUN, "--format", "xml", saying=["--format", "'text', 'json'"])
    fails("convert", FILE, saying=["Missing option", "--output"])


def test_values_that_only_typer_converts_still_work():
    assert cli("show", RUN, "--rank", "1.0").out == cli("show", RUN, "--rank", "1").out


@pytest.mark.parametrize("position", range(4))
def test_debug_shows_a_traceback_wherever_it_stands(position):
    words = ["infer", "op", "absent.json"]
    assert "Traceback" not in cli(*words, code=2).err
    assert "Traceback" in cli(*words[:position], "--debug", *words[position:], code=2).err


@pytest.mark.parametrize(
    ("args", "unused"),
    [
        (["show", FILE], ["--step", "120"]),
        (["show", STRATEGIES], ["--whole"]),
        (["show", RUN], ["--force"]),
        (["show", RUN], ["--devices", "8"]),
        (["show", RUN, "--stats"], ["--rank", "1"]),
        (["show", RUN, "--steps"], ["--param", "*"]),
        (["show", RUN, "--format", "json"], ["--verbose"]),
        (["validate", STRATEGIES], ["--deep"]),
        (["diff", RUN, FILE], ["--step-b", "120"]),
        (["diff", RUN, RUN], ["--jobs", "2"]),
        (["diff", "--values", RUN, RUN], ["--verbose"]),
        (["infer", "degrees", FILE, "--devices", "4"], ["--strategy", FILE]),
        (["reshard", FILE, "--mp", "2", "-o", "s.json", "--force"], ["--keep-unlisted"]),
        (["convert", FILE, "-o", "s.json", "--force"], ["--no-verify"]),
        (["convert", FILE, "-o", "s.ckpt", "--force"], ["--pretty"]),
        (["merge", STRATEGIES, "-o", "s.json", "--force"], ["--memory", "1M"]),
        (["merge", "--weights", RUN, "-o", "w.ckpt", "--force"], ["--pretty"]),
    ],
)
def test_an_option_that_does_not_apply_is_a_usage_error(args, unused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fails(*args, *unused, saying=[f"{unused[0]} has no effect: ", f"leave out {unused[0]}"])
    assert not list(tmp_path.iterdir())
    assert cli(*args, code=None).code < 2


def test_options_that_apply_get_no_warning(tmp_path):
    assert not cli("show", RUN, "--step", "120", "--svg", tmp_path / "s.svg", "--force").err
    assert not cli("validate", FILE, RUN, "--deep", "--jobs", "1").err
    assert not cli("validate", RUNS["single"], "--deep").err
    assert not cli("convert", FILE, "-o", tmp_path / "s.json", "--pretty", "--shapes-from", RUN).err


def test_a_strategy_is_derived_for_a_jobs_yaml(tmp_path):
    example, derived = EXAMPLES / "qwen3_moe", tmp_path / "s.ckpt"
    job, source = example / "job.yaml", tmp_path / "source.json"
    stratckpt.derive(example / "output", source, Degrees(ep=1), reading=Reading(config=job))
    cli("reshard", source, "--to", job, "-o", derived)
    assert stratckpt.diff(source, example / "output").verdict == "reshard"
    assert stratckpt.diff(derived, example / "output").verdict == "loads"


def test_a_dry_run_needs_no_output():
    assert cli("reshard", RUN, "--mp", "2", "--dry-run", "--format", "json").json["output"] == ""
    fails("reshard", RUN, "--mp", "2", saying="there is no output")
    fails("reshard", FILE, "--mp", "2", saying="there is no output")


@pytest.mark.parametrize(
    "args",
    [
        ["convert", FILE, "-o"],
        ["merge", STRATEGIES, "-o"],
        ["merge", "--weights", RUN, "-o"],
        ["reshard", FILE, "--mp", "2", "-o"],
        ["show", RUN, "--svg"],
    ],
)
def test_a_folder_for_one_file_asks_for_a_file_name(args, tmp_path):
    fails(*args, f"{tmp_path}/new/", saying="add a file name")
    assert not list(tmp_path.iterdir())


def test_a_findings_line_is_in_every_format(capsys):
    finding = Finding("JOB001", "rule", Severity.ERROR, "job.yaml", "", "wrong", 1, 2, "", line=12)
    validation = Validation((finding, replace(finding, line=30)), ("job.yaml",))
    for printer, place in [
        (findings.print_text, "job.yaml:{}: error JOB001"),
        (findings.print_github, "::error file=job.yaml,line={},title=JOB001"),
        (findings.print_junit, 'file="job.yaml" line="{}"'),
    ]:
        printer(validation)
        printed = capsys.readouterr().out
        assert place.format(12) in printed
        assert place.format(30) in printed
