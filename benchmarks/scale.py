"""Opening, planning and writing at many ranks. Most weights are sparse files."""

import statistics
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.llama import Llama
from benchmarks.measure import STRATCKPT, Cost, measure
from benchmarks.race import entrants, options, race_on_disk
from stratckpt.checkpoint.counters import COUNTERS

LARGE = Llama(64, 8, layers=74, hidden=6144, ffn=18432, vocabulary=49152)
NARROW = Llama(32, 8, 8, layers=128, hidden=256, ffn=256, vocabulary=256)
DEEP = Llama(8, 8, 16, layers=1667, hidden=1024, ffn=2048, vocabulary=4096)
JSON_LOAD = sys.executable, "-c", "import json, sys; json.load(open(sys.argv[1]))"


def timed(label, *command, rounds, code=0):
    costs = [measure(*command, code=code) for _ in range(rounds)]
    cost = Cost(*map(statistics.median, zip(*costs, strict=True)))
    print(f"  {label:32} {cost.seconds:5.2f} s  {cost.peak_mib:4.0f} MiB", flush=True)
    return cost


def print_ratio(label, cost, base):
    ratios = f"{cost.seconds / base.seconds:5.2f} ×  {cost.peak_mib / base.peak_mib:4.2f} ×"
    print(f"  {label:32} {ratios}", flush=True)


def strategies(folder, arguments):
    report = partial(timed, rounds=arguments.rounds)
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


def metadata(folder, arguments):
    """Opening a Checkpoint 2.0 folder, weight files' headers too, against json.load alone."""
    report = partial(timed, rounds=arguments.rounds)
    run = replace(NARROW, dp=1, mp=1).save_run(folder / "run", sparse=True)
    target = NARROW.save_strategy(folder / "target.ckpt")
    for flags in ((), ("--remove-redundancy",)):
        output = folder / f"out{len(flags)}"
        print(f"Checkpoint 2.0 of {NARROW.devices:,} ranks", *flags)
        command = *STRATCKPT, "reshard", run, "--to", target, "--as", "checkpoint2", *flags
        command += tuple(f"--counter={name}=256" for name in COUNTERS)
        report("reshard --dry-run", *command, "--dry-run", rounds=1)
        report("reshard", *command, "-o", output, rounds=1)
        [path] = output.rglob("metadata.json")
        base = report(f"json.load of {path.stat().st_size >> 20} MiB", *JSON_LOAD, path)
        print_ratio("show / json.load", report("show", *STRATCKPT, "show", output), base)


def planning(folder, arguments):
    """A dry run, against one whose output has a quarter of the shards."""
    report = partial(timed, rounds=arguments.rounds)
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


def tiny(folder, arguments):
    """Writing 2,048 ranks of 0.4 MB each, against `cp -r` of the result."""
    run = replace(NARROW, dp=1, mp=1).save_run(folder / "run")
    words = "reshard", run, "--to", NARROW.save_strategy(folder / "target.ckpt"), "-o"
    result, output = folder / "result", folder / "output"
    measure(*STRATCKPT, *words, result)
    if not race_on_disk(
        f"to {NARROW.devices:,} ranks",
        run,
        output,
        entrants(arguments, *words, output),
        rounds=arguments.rounds,
        copied=result,
        is_exact=lambda: NARROW.holds_its_values(output / "checkpoint", every=61),
    ):
        raise SystemExit("stratckpt wrote wrong values")


def main():
    cases = {case.__name__: case for case in (strategies, metadata, planning, tiny)}
    arguments = options(__doc__, list(cases), rounds=3).parse_args()
    for name in arguments.cases or cases:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            cases[name](Path(folder), arguments)


if __name__ == "__main__":
    main()
