"""`reshard` against `cp -r` and MindSpore, each timed until its output is on the disk."""

import argparse
import os
import shutil
import statistics
import tempfile
from pathlib import Path

import stratckpt
from benchmarks.llama import Llama
from benchmarks.measure import STRATCKPT, measure

CASES = [((2, 2, 2), "safetensors"), ((2, 2, 2), "ckpt"), ((2, 8, 1), "safetensors")]
MINDSPORE = "import sys, mindspore as m; m.transform_checkpoints(*sys.argv[1:6], 1, sys.argv[6])"


def prepare(source, output, cold):
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    for path in source.glob("checkpoint/*/*"):
        with path.open("rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(1 << 20):
                pass


def compare(source, target, form, folder, arguments):
    strategy, output = target.save_strategy(folder / "target.ckpt"), folder / "output"
    tools = {
        "cp -r": ["cp", "-r", source, output],
        "stratckpt": [*STRATCKPT, "reshard", source, "--to", strategy, "-o", output],
    }
    if arguments.mindspore:
        paths = source / "checkpoint", output / "checkpoint", "llama"
        strategies = source / "strategy" / "merged_strategy.ckpt", strategy
        tools["MindSpore"] = [arguments.mindspore, "-c", MINDSPORE, *paths, *strategies, form]
    costs, exact = {name: [] for name in tools}, {"cp -r": ""}
    for _ in range(arguments.rounds):
        for name, command in tools.items():
            prepare(source, output, arguments.cold)
            costs[name].append(measure(*command, sync=True))
            if name not in exact:
                exact[name] = "exact" if target.holds_its_values(output / "checkpoint") else "WRONG"
    print(f"\nto dp {target.dp}, mp {target.mp}, pp {target.pp}, .{form}")
    for name, own in costs.items():
        ratios = [a.seconds / b.seconds for a, b in zip(own, costs["cp -r"], strict=True)]
        print(
            f"  {name:10} {statistics.median(cost.seconds for cost in own):5.1f} s  "
            f"{statistics.median(ratios):5.2f} × cp ({min(ratios):.2f} to {max(ratios):.2f})  "
            f"{max(cost.peak_mib for cost in own):6,.0f} MiB  {exact[name]}",
            flush=True,
        )
    return exact["stratckpt"] == "exact"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to put 11 GB of files")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cold", action="store_true", help="read the source from the disk")
    parser.add_argument("--mindspore", metavar="PYTHON", help="an interpreter that has it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        source = Llama(2, 4, layers=arguments.layers).save_run(folder / "safetensors")
        written = stratckpt.convert(source, folder / "ckpt", form="ckpt")
        print(f"from dp 2, mp 4: {written.bytes / 1e9:.2f} GB, {os.cpu_count()} cores")
        exact = [
            compare(folder / form, Llama(*degrees, arguments.layers), form, folder, arguments)
            for degrees, form in CASES
        ]
    raise SystemExit(0 if all(exact) else "stratckpt wrote wrong values")


if __name__ == "__main__":
    main()
