"""`reshard` from bucket to bucket, against rclone passing the same bytes through this machine.

The case `footprint` measures the memory and the disk that an output of 50 GB takes instead.
It needs the usual AWS_* variables, and `rclone` with the same service as its remote `s3:`.
"""

import argparse
import os
import resource
import statistics
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import stratckpt
from benchmarks.llama import Llama
from benchmarks.measure import STRATCKPT, measure

CASES = {
    "pp2": ((2, 2, 2), "safetensors"),
    "pp2-ckpt": ((2, 2, 2), "ckpt"),
    "mp8": ((2, 8, 1), "safetensors"),
}
RCLONE = "rclone --disable copy"


def rclone(*words, check=True):
    subprocess.run(["rclone", "--quiet", *map(str, words)], check=check, capture_output=not check)


def temporary_bytes(folder):
    """What our children hold open in `folder`. Such files have no name, so they are not listed."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(OSError):
            for link in Path(f"/proc/{child.pid}/fd").iterdir():
                total += link.stat().st_blocks * 512 * link.readlink().is_relative_to(folder)
    return total


@contextmanager
def watching_disk(folder):
    sizes, done = [0], threading.Event()

    def watch():
        while not done.wait(0.25):
            sizes.append(temporary_bytes(folder))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield sizes
    finally:
        done.set()
        watcher.join()


def cost_of(command, folder):
    """Seconds, seconds of the client's CPU, and the peak MiB of memory and of disk."""
    os.sync()
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with watching_disk(folder) as sizes:
        cost = measure("env", f"TMPDIR={folder}", *command)
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return cost.seconds, cpu, cost.peak_mib, max(sizes) / 2**20


def is_exact(target, output, folder):
    with tempfile.TemporaryDirectory(dir=folder) as copy:
        rclone("copy", f"s3:{output}", copy)
        return target.holds_its_values(Path(copy, "checkpoint"))


def compare(prefix, target, form, folder, rounds):
    source, output = f"{prefix}/{form}", f"{prefix}/output"
    to = "--to", target.save_strategy(folder / "target.ckpt")
    tools = {
        RCLONE: ["rclone", "copy", "--disable", "copy", f"s3:{source}", f"s3:{output}"],
        "stratckpt": [*STRATCKPT, "reshard", f"s3://{source}", *to, "-o", f"s3://{output}"],
    }
    costs, exact = {name: [] for name in tools}, None
    for _ in range(rounds):
        for name, command in tools.items():
            costs[name].append(cost_of(command, folder))
            if name != RCLONE and exact is None:
                exact = is_exact(target, output, folder)
            rclone("purge", f"s3:{output}")
    print(f"to dp {target.dp}, mp {target.mp}, pp {target.pp}, .{form}")
    for name, own in costs.items():
        seconds, cpu, memory, disk = zip(*own, strict=True)
        ratios = [a / b[0] for a, b in zip(seconds, costs[RCLONE], strict=True)]
        print(
            f"  {name:21} {statistics.median(seconds):5.1f} s  {statistics.median(ratios):4.2f} × "
            f"({min(ratios):.2f} to {max(ratios):.2f})  CPU {statistics.median(cpu):4.1f} s  "
            f"memory {max(memory):3.0f} MiB  disk {max(disk):3.0f} MiB",
            flush=True,
        )
    print("  exact" if exact else "  WRONG")
    return exact


def speed(prefix, folder, degrees, form, layers, rounds):
    with tempfile.TemporaryDirectory(dir=folder) as name:
        saved = Llama(2, 4, layers=layers).save_run(Path(name, "safetensors"))
        source = Path(name, form)
        if source != saved:
            stratckpt.convert(saved, source, form=form)
        size = stratckpt.describe(source).bytes
        rclone("copy", source, f"s3:{prefix}/{form}")
    print(f"from dp 2, mp 4: {size / 1e9:.2f} GB, {os.cpu_count()} cores")
    if not compare(prefix, Llama(*degrees, layers), form, folder, rounds):
        raise SystemExit("stratckpt wrote wrong values")


def footprint(prefix, folder, layers):
    """The source is local and sparse, so only the service needs room."""
    source = Llama(2, 4, layers=layers).save_run(folder / "run", sparse=True)
    target = Llama(2, 2, 2, layers).save_strategy(folder / "target.ckpt")
    (scratch := folder / "scratch").mkdir()
    command = *STRATCKPT, "reshard", source, "--to", target, "-o", f"s3://{prefix}"
    seconds, _, memory, disk = cost_of(command, scratch)
    size = stratckpt.describe(f"s3://{prefix}").bytes
    print(f"{size / 1e9:.1f} GB in {seconds:.0f} s  memory {memory:.0f} MiB  disk {disk:.0f} MiB")
    if not stratckpt.validate(f"s3://{prefix}").ok:
        raise SystemExit("the output is not valid")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=[*CASES, "footprint"], default="pp2")
    parser.add_argument("--bucket", default="runs")
    parser.add_argument("--folder", type=Path, help="where to put 6 GB of files")
    parser.add_argument("--layers", type=int, help="of 0.62 GB each: 4, or 81 for footprint")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    prefix = f"{arguments.bucket}/stratckpt-benchmark-{os.urandom(4).hex()}"
    try:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
            folder, layers = Path(name).resolve(), arguments.layers
            if arguments.case == "footprint":
                footprint(prefix, folder, layers or 81)
            else:
                speed(prefix, folder, *CASES[arguments.case], layers or 4, arguments.rounds)
    finally:
        rclone("purge", f"s3:{prefix}", check=False)


if __name__ == "__main__":
    main()
