"""The manual's restart scripts run as they are written, around stand-ins for the cluster."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT
from tests.workflows.resume.trainer import Launch, State, write_job

STAND_INS = {
    "stratckpt": f'exec "{sys.executable}" -m stratckpt "$@"',
    "scontrol": 'if [ "$1" = show ]; then printf "a1\\na2\\n"; else echo "$*" >> scontrol.log; fi',
    "srun": """while [ "${1#-}" != "$1" ]; do shift; done
        for node in $(seq 0 $((SLURM_JOB_NUM_NODES - 1))); do
            SLURM_NODEID=$node "$@" || exit
        done""",
    "msrun": 'echo "$*" >> msrun.log; exit "${CRASHES:-0}"',
}


def script(language):
    page = (ROOT / "docs" / "restarting.md").read_text()
    [found] = re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    return found


def run(language, folder, stand_ins=STAND_INS, **variables):
    """Run the page's script in that language, in `folder`. Gives its exit code."""
    (programs := folder / "bin").mkdir(exist_ok=True)
    for name, body in stand_ins.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    environment |= {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    command = [language, "-c", script(language)]
    return subprocess.run(command, cwd=folder, env=environment, check=False).returncode


def launched():
    """The options of each msrun since the last call."""
    lines = Path("msrun.log").read_text().splitlines()
    Path("msrun.log").unlink()
    return [dict(re.findall(r"--(\w+) (\S+)", line)) for line in lines]


def test_the_two_lines(tmp_path, fixed_models):
    write_job("ranks")
    assert run("sh", tmp_path, DEVICES=3) == 2 and not Path("msrun.log").exists()
    assert run("sh", tmp_path, DEVICES=4) == 0
    [options] = launched()
    assert Launch(options["config"], 4, fixed_models).state == State()


def test_the_slurm_script(tmp_path, restart, fixed_models):
    write_job("ranks")
    saved = restart(4).train(2)
    job = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "a[1-2]", "SLURM_JOB_NUM_NODES": 2}
    assert run("bash", tmp_path, **job, CRASHES=1) == 1
    launched()
    assert run("bash", tmp_path, **job, SLURM_RESTART_COUNT=1) == 0
    assert Path("scontrol.log").read_text() == "requeue 7\n"
    first, second = launched()
    assert second == first | {"node_rank": "1"}
    assert (first["worker_num"], first["master_addr"]) == ("16", "a1")
    assert Launch(first["config"], 16, fixed_models).state == saved
