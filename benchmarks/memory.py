"""Peak resident memory of the commands that stream, as the model grows."""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.llama import Llama
from benchmarks.measure import STRATCKPT, measure

MODELS = {
    "4 layers": Llama(2, 4),
    "43 layers": Llama(2, 4, layers=43),
    "1 GiB tensors": Llama(2, 4, layers=2, vocabulary=131_072),
}


def peaks(model, folder, *options):
    """Each command's peak in MiB, on a run of `model`."""
    run, output, whole = model.save_run(folder / "run"), folder / "out", folder / "whole.ckpt"
    target = replace(model, mp=2, pp=2).save_strategy(folder / "target.ckpt")

    def peak(*words):
        return measure(*STRATCKPT, *words, *options).peak_mib

    found = {
        "reshard": peak("reshard", run, "--to", target, "-o", output),
        "diff --values": peak("diff", "--values", run, output),
        "validate --deep": peak("validate", "--deep", output),
    }
    shutil.rmtree(run)
    found["merge --weights"] = peak("merge", "--weights", output, "-o", whole)
    shutil.rmtree(output)
    found["convert"] = peak("convert", whole, "-o", whole.with_suffix(".safetensors"))
    return whole.stat().st_size, found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to put 54 GB of files")
    arguments = parser.parse_args()
    for name, model in MODELS.items():
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            size, found = peaks(model, Path(folder))
        figures = ", ".join(f"{command} {peak:.0f}" for command, peak in found.items())
        print(f"{name}, {size / 1e9:.1f} GB: {figures} MiB", flush=True)


if __name__ == "__main__":
    main()
