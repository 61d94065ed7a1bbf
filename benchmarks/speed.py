"""`reshard` against `cp -r` and MindSpore."""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import stratckpt
from benchmarks.llama import Llama
from benchmarks.measure import STRATCKPT
from benchmarks.race import race
from tests import naive

MINDSPORE = "import sys, mindspore as m; m.transform_checkpoints(*sys.argv[1:6], 1, sys.argv[6])"
CASES = ["pp2", "pp2-ckpt", "mp8", "checksums", "cold", "link"]


def compare(title, source, target, arguments, *options, cold=False, against_mindspore=False):
    folder = source.parent
    strategy, output = target.save_strategy(folder / "target.ckpt"), folder / "output"
    tools = {"stratckpt": [*STRATCKPT, "reshard", source, "--to", strategy, "-o", output, *options]}
    if arguments.mindspore and against_mindspore:
        paths = source / "checkpoint", output / "checkpoint", "llama"
        strategies = source / "strategy" / "merged_strategy.ckpt", strategy
        form = "ckpt" if source.name == "ckpt" else "safetensors"
        tools["MindSpore"] = [arguments.mindspore, "-c", MINDSPORE, *paths, *strategies, form]
    title = f"to dp {target.dp}, mp {target.mp}, pp {target.pp}, {title}"

    def is_exact(_):
        return target.holds_its_values(output / "checkpoint")

    return race(title, source, output, tools, rounds=arguments.rounds, cold=cold, is_exact=is_exact)


def run_case(case, model, source, arguments):
    staged, folder = replace(model, mp=2, pp=2), source.parent
    if case == "pp2":
        return compare(".safetensors", source, staged, arguments, against_mindspore=True)
    if case == "pp2-ckpt":
        stratckpt.convert(source, folder / "ckpt", form="ckpt")
        return compare(".ckpt", folder / "ckpt", staged, arguments, against_mindspore=True)
    if case == "mp8":
        wide = replace(model, mp=8)
        return compare(".safetensors", source, wide, arguments, against_mindspore=True)
    if case == "checksums":
        summed = model.save_run(folder / "summed")
        for path in summed.glob("checkpoint/*/*"):
            naive.save(path, naive.load(path), checksum=True)
        return compare("from files with checksums", summed, staged, arguments)
    if case == "cold":
        return compare("from a cold cache", source, staged, arguments, cold=True)
    replicated = replace(model, dp=4, mp=2, optimizer_sharding=False)
    return compare("no optimizer sharding, --link", source, replicated, arguments, "--link")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--folder", type=Path, help="where to put 14 GB of files")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mindspore", metavar="PYTHON", help="an interpreter that has it")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        model = Llama(2, 4, layers=arguments.layers)
        source = model.save_run(Path(name) / "safetensors")
        print(f"from dp 2, mp 4, on {os.cpu_count()} cores")
        exact = [run_case(case, model, source, arguments) for case in arguments.cases or CASES]
    raise SystemExit(0 if all(exact) else "stratckpt wrote wrong values")


if __name__ == "__main__":
    main()
