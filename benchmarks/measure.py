"""A command's wall time, CPU time and peak resident memory."""

import compileall
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

STRATCKPT = [sys.executable, "-m", "stratckpt"]
# An installed package has its bytecode, even where Python is told to write none.
compileall.compile_dir(Path(__file__).parent.parent / "stratckpt", quiet=1)

# Linux starts a child's peak at its parent's size, so a small process has to be the parent.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
code = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss, code)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float


def measure(*command, code=0, sync=False):
    """Run a command. With `sync`, the time runs until all that it wrote is on the disk."""
    launcher = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    result = subprocess.run(launcher, capture_output=True, text=True, check=True)
    started = time.perf_counter()
    if sync:
        os.sync()
    syncing = time.perf_counter() - started
    seconds, cpu_seconds, peak, found = result.stdout.split()
    if int(found) != code:
        raise RuntimeError(f"{command} exited {found}:\n{result.stderr[-2000:]}")
    unit = 1 << 20 if sys.platform == "darwin" else 1 << 10
    return Cost(float(seconds) + syncing, float(cpu_seconds), int(peak) / unit)
