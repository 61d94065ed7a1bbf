"""Opening and planning at many ranks. Most weights are sparse files.

python -m benchmarks.scale [strategies] [metadata] [planning]
"""

import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.llama import Llama
from benchmarks.measure import STRATCKPT, Cost, measure

LARGE = Llama(64, 8, layers=74, hidden=6144, ffn=18432, vocabulary=49152)
NARROW = Llama(32, 8, 8, layers=128, hidden=256, ffn=256, vocabulary=256)
DEEP = Llama(8, 8, 16, layers=1667, hidden=1024, ffn=2048, vocabulary=4096)
ROUNDS = 3
JSON_LOAD = sys.executable, "-c", "import json, sys; json.load(open(sys.argv[1]))"


def report(label, *command, code=0, rounds=ROUNDS):
    costs = [measure(*command, code=code) for _ in range(rounds)]
    cost = Cost(statistics.median(cost.seconds for cost in costs), costs[0].peak_mib)
    print(f"  {label:32} {cost.seconds:5.2f} s  {cost.peak_mib:4.0f} MiB", flush=True)
    return cost


def print_ratio(label, cost, base):
    ratios = f"{cost.seconds / base.seconds:5.2f} ×  {cost.peak_mib / base.peak_mib:4.2f} ×"
    print(f"  {label:32} {ratios}", flush=True)


def strategies(folder):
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
    report("reshard --dry-run", *STRATCKPT, "reshard", run, "--to", other, "--dry-run")


def metadata(folder):
    """Opening a Checkpoint 2.0 folder, weight files' headers too, against json.load alone."""
    run = replace(NARROW, dp=1, mp=1).save_run(folder / "run", sparse=True)
    target = NARROW.save_strategy(folder / "target.ckpt")
    for options in ((), ("--remove-redundancy",)):
        output = folder / f"out{len(options)}"
        print(f"Checkpoint 2.0 of {NARROW.devices:,} ranks", *options)
        command = *STRATCKPT, "reshard", run, "--to", target, "--as", "checkpoint2", *options
        report("reshard --dry-run", *command, "--dry-run", rounds=1)
        report("reshard", *command, "-o", output, rounds=1)
        [path] = output.rglob("metadata.json")
        base = report(f"json.load of {path.stat().st_size >> 20} MiB", *JSON_LOAD, path)
        print_ratio("show / json.load", report("show", *STRATCKPT, "show", output), base)


def planning(folder):
    """A dry run, against one whose output has a quarter of the shards."""
    half = replace(DEEP, dp=DEEP.dp // 2, layers=DEEP.layers // 2)
    costs = []
    for model in (half, DEEP):
        own = folder / str(model.devices)
        run, wider = model.save_run(own / "run", sparse=True), replace(model, dp=2 * model.dp)
        target = wider.save_strategy(own / "target.ckpt")
        tensors = sum(map(len, model.stages))
        print(f"{tensors:,} tensors, {model.devices:,} ranks to {wider.devices:,}")
        command = *STRATCKPT, "reshard", run, "--dry-run", "-o", own / "out"
        costs.append(report("reshard --dry-run --to", *command, "--to", target))
        report("reshard --dry-run --dp", *command, "--dp", wider.dp, rounds=1)
    print_ratio("for 4 × the shards", costs[1], costs[0])


def main():
    parts = {part.__name__: part for part in (strategies, metadata, planning)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
