"""How the program behaves on a terminal, in a pipe, and in a shell."""

import os
import pty
import re
import subprocess
from contextlib import suppress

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


@pytest.mark.parametrize("args", [["show", RUN], ["rules"], ["rules", "--format", "json"]])
def test_a_closed_pipe_ends_quietly(args):
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([*PROGRAM, *args], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("stratckpt re", ["reshard"]),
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
