"""The CPU time of small commands, here and in an older checkout.

    python -m benchmarks.startup OLDER_CHECKOUT [--rounds N] [--terminal]

Both checkouts run on this interpreter, with their bytecode cached as it is after an install.
"""

import argparse
import os
import pty
import resource
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks.measure import STRATCKPT

ROOT = Path(__file__).parents[1]
RUN, OTHER = "examples/dp2_mp4_opt", "examples/dp2_mp2_pp2_opt"
COMMANDS = [
    "--version",
    "--help",
    "rules",
    f"show {RUN}",
    f"show {RUN}/strategy",
    f"validate {RUN}/strategy",
    f"validate {RUN}/strategy_json",
    f"diff {RUN}/strategy {OTHER}/strategy",
    f"convert {RUN}/strategy/ckpt_strategy_rank_0.ckpt -o -",
    f"infer degrees {RUN} --devices 4",
    "infer op examples/cases/matmul.json",
]


def cpu_seconds(checkout, command, cache, *, on_terminal):
    environment = {
        **os.environ,
        "PYTHONPATH": str(checkout),
        "PYTHONPYCACHEPREFIX": cache,
        "PYTHONDONTWRITEBYTECODE": "",
    }
    ours, theirs = pty.openpty() if on_terminal else os.pipe()
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with subprocess.Popen(
        [*STRATCKPT, *command.split()], cwd=checkout, env=environment, stdout=theirs, stderr=theirs
    ) as process:
        os.close(theirs)
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while os.read(ours, 1 << 16):
                pass
    os.close(ours)
    if process.returncode not in (0, 1):
        raise RuntimeError(f"`{command}` exited {process.returncode} in {checkout}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("older", type=Path, help="the checkout to compare with")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--terminal", action="store_true", help="print to a terminal, not a pipe")
    arguments = parser.parse_args()
    print("| Command | Older | This | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as cache:
        for command in COMMANDS:
            _, *rounds = [  # The first round fills the cache.
                [
                    cpu_seconds(checkout, command, cache, on_terminal=arguments.terminal)
                    for checkout in (arguments.older.resolve(), ROOT)
                ]
                for _ in range(arguments.rounds + 1)
            ]
            older, this = (1000 * median(times) for times in zip(*rounds, strict=True))
            ratio = median(new / old for old, new in rounds)
            print(f"| `{command}` | {older:.0f} ms | {this:.0f} ms | {ratio:.2f} |")


if __name__ == "__main__":
    main()
