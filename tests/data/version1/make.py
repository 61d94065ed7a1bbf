"""make.py CHECKOUT: write this folder with format version 1, from a checkout of 055c4a1."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[2]))
from tests import naive  # noqa: E402

FORMS = ("ckpt", "safetensors", "unified", "checkpoint2")


def version1(*words, report=None):
    environment = {**os.environ, "PYTHONPATH": sys.argv[1]}
    command = [sys.executable, "-m", "stratckpt", *words, *(["--format", "json"] if report else [])]
    done = subprocess.run(command, cwd=HERE, env=environment, stdout=subprocess.PIPE, check=False)
    assert done.returncode < 2
    if report:
        (HERE / "reports").mkdir(exist_ok=True)
        (HERE / "reports" / f"{report}.json").write_bytes(done.stdout)


def main():
    tensors = {
        "layers.0.w": naive.counting(8, 4),
        "adam_m.layers.0.w": naive.counting(8, 4, start=50),
    }
    stage = dict.fromkeys(tensors, naive.Cut((2,), (0, -1)))
    tensors |= dict.fromkeys(("epoch_num", "step_num", "global_batch_size"), np.array(10))
    tensors |= {"epoch_num": np.array(1), "global_step": np.array([10], "<i4")}
    naive.save_run(HERE / "source", tensors | {"loss_scale": np.array(1, "<f4")}, stage)
    for form in FORMS:
        version1("reshard", "source", "--mp", "4", "--as", form, "-o", form)
    for form in ("safetensors", "checkpoint2"):
        version1(
            "reshard",
            "source",
            "--mp",
            "4",
            "--as",
            form,
            "--ranks",
            "0-1",
            "-o",
            f"unfinished_{form}",
        )
    version1("convert", "../runs/special/group_info_rank_1.pb", "-o", "groups.json")
    version1("show", "ckpt", report="show")
    version1("validate", "unified", "groups.json", report="validate")
    version1("diff", "source", "ckpt", report="diff")
    version1("diff", "--values", "source", "checkpoint2", report="diff-values")
    version1("reshard", "source", "--mp", "4", "-o", "new", "--dry-run", report="reshard")
    version1("infer", "degrees", "source", "--devices", "4", report="infer-degrees")


if __name__ == "__main__":
    main()
