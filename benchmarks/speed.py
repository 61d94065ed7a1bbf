"""`reshard` against `cp -r` and MindSpore. It needs four times the run's size on the disk."""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import stratckpt
from benchmarks.llama import Llama
from benchmarks.race import entrants, options, race_on_disk
from tests import naive

MINDSPORE = "import sys, mindspore as m; m.transform_checkpoints(*sys.argv[1:6], 1, sys.argv[6])"
CASES = ["pp2", "pp2-ckpt", "mp8", "replicas", "checksums", "cold", "link"]


def compare(title, source, target, arguments, *flags, cold=False, against_mindspore=False):
    folder = source.parent
    strategy, output = target.save_strategy(folder / "target.ckpt"), folder / "output"
    tools = entrants(arguments, "reshard", source, "--to", strategy, "-o", output, *flags)
    if arguments.mindspore and against_mindspore:
        paths = source / "checkpoint", output / "checkpoint", "llama"
        strategies = source / "strategy" / "merged_strategy.ckpt", strategy
        form = "ckpt" if source.name == "ckpt" else "safetensors"
        tools["MindSpore"] = [arguments.mindspore, "-c", MINDSPORE, *paths, *strategies, form]
    return race_on_disk(
        f"to dp {target.dp}, mp {target.mp}, pp {target.pp}, {title}",
        source,
        output,
        tools,
        rounds=arguments.rounds,
        cold=cold,
        is_exact=lambda: target.holds_its_values(output / "checkpoint"),
    )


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
    if case == "replicas":  # Half the layers, each saved twice.
        twice = replace(model, layers=max(2, model.layers // 2), optimizer_sharding=False)
        title, target = "both without optimizer sharding", replace(twice, mp=2, pp=2)
        return compare(title, twice.save_run(folder / "twice"), target, arguments)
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
    parser = options(__doc__, CASES, rounds=9)
    parser.add_argument("--layers", type=int, default=4, help="an even number, of 0.62 GB each")
    parser.add_argument("--mindspore", metavar="PYTHON", help="an interpreter that has it")
    arguments = parser.parse_args()
    exact = []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        model = Llama(2, 4, layers=arguments.layers)
        source = model.save_run(Path(name) / "safetensors")
        print(f"from dp 2, mp 4, on {os.cpu_count()} cores")
        for case in arguments.cases or CASES:
            exact.append(run_case(case, model, source, arguments))
            for folder in set(Path(name).glob("*/")) - {source}:
                shutil.rmtree(folder, ignore_errors=True)
    raise SystemExit(0 if all(exact) else "stratckpt wrote wrong values")


if __name__ == "__main__":
    main()
