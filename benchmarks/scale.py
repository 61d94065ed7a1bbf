"""Planning and strategy commands at many ranks. The weights are sparse files."""

import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.llama import Llama
from benchmarks.measure import STRATCKPT, measure

LARGE = Llama(64, 8, layers=74, hidden=6144, ffn=18432, vocabulary=49152)
ROUNDS = 3


def report(label, *command, code=0):
    costs = [measure(*command, code=code) for _ in range(ROUNDS)]
    seconds = statistics.median(cost.seconds for cost in costs)
    print(f"  {label:32} {seconds:5.2f} s  {costs[0].peak_mib:4.0f} MiB", flush=True)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"{len(LARGE.stages[0]):,} tensors")
        report("importing the dependencies", sys.executable, "-c", "import numpy, rich, typer")
        other = replace(LARGE, dp=48).save_strategy(folder / "384.ckpt")
        for model in (LARGE, replace(LARGE, dp=4096)):
            for suffix in ("ckpt", "json"):
                print(f"{model.devices:,} devices, .{suffix}")
                path = model.save_strategy(folder / f"strategy.{suffix}")
                report("show", *STRATCKPT, "show", path)
                report("validate", *STRATCKPT, "validate", path)
                report("diff", *STRATCKPT, "diff", path, other, code=1)
                report("convert", *STRATCKPT, "convert", path, "-o", "-")
        print("512 ranks to 384")
        run = LARGE.save_run(folder / "run", sparse=True)
        plan = "reshard", run, "--to", other, "-o", folder / "out", "--dry-run"
        report("reshard --dry-run", *STRATCKPT, *plan)


if __name__ == "__main__":
    main()
