"""How the program behaves on a terminal, in a pipe, and in a shell."""

import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import PROGRAM, RUNS

RUN = RUNS["dp2_mp4_opt"]
PLAIN = {name: value for name, value in os.environ.items() if "COLOR" not in name}
COLOUR = re.compile(r"\x1b\[(\d+;)*(3[0-8]|9[0-7])[;m]")


def on_a_terminal(*args, **environment):
    ours, theirs = pty.openpty()
    environment = {**PLAIN, "TERM": "xterm-256color", "COLUMNS": "80", **environment}
    seen = b""
    with subprocess.Popen([*PROGRAM, *args], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while chunk := os.read(ours, 1 << 16):
                seen += chunk
    os.close(ours)
    return seen.decode()


def test_progress_counts_bytes_on_a_terminal_alone(tmp_path):
    command = "reshard", RUN, "--mp", "2", "--force", "-o", tmp_path
    assert re.search(r"writing .*[0-9.]+/[0-9.]+ KiB.*[0-9]:[0-9]{2}", on_a_terminal(*command))
    assert subprocess.run([*PROGRAM, *command], capture_output=True, env=PLAIN).stderr == b""


def test_no_color_turns_colour_off():
    command = "show", RUN, "--param", "*embed*"
    assert COLOUR.search(on_a_terminal(*command))
    assert not COLOUR.search(on_a_terminal(*command, NO_COLOR="1"))


@pytest.mark.parametrize(
    "args",
    [
        ["show", RUN],
        ["show", RUN, "--param", "*"],  # Drawn by rich.
        ["validate", RUN, "--devices", "4"],  # It would exit 1.
        ["rules"],
        ["rules", "--format", "json"],
        ["--help"],
        ["--version"],
    ],
)
def test_a_closed_pipe_ends_quietly(args):
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([*PROGRAM, *args], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


def test_an_error_into_a_closed_pipe_ends_quietly_too():
    reading, writing = os.pipe()
    os.close(reading)
    assert subprocess.call([*PROGRAM, "show", "absent"], stdout=writing, stderr=writing) == 141
    os.close(writing)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_report_that_cannot_be_written_is_a_failure():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*PROGRAM, "show", RUN], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 2
    assert result.stderr.startswith(b"error: No space left")


def test_completion_can_be_installed(tmp_path):
    environment = {**os.environ, "HOME": str(tmp_path)}
    # typer finds the shell among the parent processes, so bash must outlive the command.
    script = f"{shlex.join(PROGRAM)} --install-completion; exit $?"
    subprocess.run(["bash", "-c", script], env=environment, check=True)
    assert "complete_bash" in (tmp_path / ".bash_completions/stratckpt.sh").read_text()


@pytest.mark.parametrize(
    ("args", "also_unloaded"),
    [
        (["--help"], {"google.protobuf", "stratckpt.api", "rich"}),
        (["reshard", "--help"], {"google.protobuf", "stratckpt.cli.show", "rich"}),
        (["rules"], {"rich", "stratckpt.operators.families"}),
        (["show", RUN, "--step", "120", "--format", "text"], {"stratckpt.operators.families"}),
        (["validate", RUN / "strategy", "--devices", "8"], {"rich"}),
        (["diff", RUN, RUN], set()),
    ],
)
def test_small_commands_load_no_library_that_they_can_do_without(args, also_unloaded):
    command = [sys.executable, "-v", *PROGRAM[1:], *args]
    result = subprocess.run(command, capture_output=True, text=True, env=PLAIN, check=True)
    loaded = set(re.findall(r"^import '([\w.]+)'", result.stderr, re.MULTILINE))
    slow = {"pydantic", "rich.console", "jsonschema", "numpy", "yaml", "botocore", "dask"}
    assert "typer" in loaded
    assert loaded & (slow | also_unloaded) == set()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("stratckpt re", ["resume", "reshard"]),
        ("stratckpt infer o", ["op", "overlap"]),
        ("stratckpt reshard run --stage", ["--stage-layers"]),
        ("stratckpt reshard run --as c", ["ckpt", "checkpoint2"]),
    ],
)
def test_the_shell_completes(typed, offered):
    request = {"COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    environment = {**os.environ, **request, "_STRATCKPT_COMPLETE": "complete_bash"}
    result = subprocess.run(PROGRAM, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.split() == offered
