"""`reshard` from bucket to bucket, against rclone passing the same bytes through this machine.

The case `footprint` measures the memory and the disk that a large output takes instead.
It needs the usual AWS_* variables, and `rclone` with the same service as its remote `s3:`.
"""

import os
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import psutil

import stratckpt
from benchmarks.llama import Llama
from benchmarks.measure import STRATCKPT, measure
from benchmarks.proxy import DelayingProxy
from benchmarks.race import entrants, options, race

CASES = {
    "pp2": ((2, 2, 2), "safetensors"),
    "pp2-ckpt": ((2, 2, 2), "ckpt"),
    "mp8": ((2, 8, 1), "safetensors"),
    "stages": ((2, 4, 2), "safetensors"),
}
SAME_CONCURRENCY = ["--transfers=8", "--multi-thread-streams=0", "--s3-upload-concurrency=1"]
"""Eight uploads at a time, each fed by one download, as stratckpt's eight threads have."""
ENDPOINT_VARIABLES = "AWS_ENDPOINT_URL", "RCLONE_CONFIG_S3_ENDPOINT"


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


def is_exact(target, output, folder):
    with tempfile.TemporaryDirectory(dir=folder) as copy:
        rclone("copy", f"s3:{output}", copy)
        return target.holds_its_values(Path(copy, "checkpoint"))


def kind_of_request(head):
    method, target, _ = head.split(maxsplit=2)
    if method == "PUT" and "partNumber=" in target:
        return "parts sent"
    return "reads" if method in ("GET", "HEAD") and "/source-" in unquote(target) else "others"


def compare(prefix, case, folder, arguments, proxy):
    degrees, form = CASES[case]
    target = Llama(*degrees, arguments.layers)
    source, output = f"{prefix}/source-{form}", f"{prefix}/output"
    to = "--to", target.save_strategy(folder / "target.ckpt")
    copy = ["rclone", "copy", "--disable", "copy", f"s3:{source}", f"s3:{output}"]
    tools = entrants(arguments, "reshard", f"s3://{source}", *to, "-o", f"s3://{output}")
    tools = {"rclone": copy + SAME_CONCURRENCY * bool(arguments.latency), **tools}
    title = f"to dp {target.dp}, mp {target.mp}, pp {target.pp}, .{form}"
    if proxy:
        settings = [f"{name}={proxy.url}" for name in ENDPOINT_VARIABLES]
        tools = {name: ["env", *settings, *command] for name, command in tools.items()}
        title += f", {arguments.latency} ms added to each request"

    def prepare():
        rclone("purge", f"s3:{output}", check=False)
        os.sync()
        if proxy:
            proxy.take_counts()

    def requests(_):
        counts = sorted(proxy.take_counts().items()) if proxy else ()
        return ", ".join(f"{count} {kind}" for kind, count in counts)

    exact = partial(is_exact, target, output, folder)
    return race(
        title, tools, rounds=arguments.rounds, prepare=prepare, is_exact=exact, remark=requests
    )


def speed(prefix, cases, folder, arguments):
    with tempfile.TemporaryDirectory(dir=folder) as name:
        saved = Llama(2, 4, layers=arguments.layers).save_run(Path(name, "safetensors"))
        for form in {CASES[case][1] for case in cases}:
            if (source := Path(name, form)) != saved:
                stratckpt.convert(saved, source, form=form)
            rclone("copy", source, f"s3:{prefix}/source-{form}")
        size = stratckpt.describe(saved).bytes
    print(f"from dp 2, mp 4: {size / 1e9:.2f} GB, {os.cpu_count()} cores")
    proxy = None
    if arguments.latency is not None:
        endpoint = os.environ["AWS_ENDPOINT_URL"]
        proxy = DelayingProxy(endpoint, arguments.latency / 1000, kind_of_request)
    exact = [compare(prefix, case, folder, arguments, proxy) for case in cases]
    if not all(exact):
        raise SystemExit("stratckpt wrote wrong values")


def footprint(prefix, folder, layers):
    """Write a large output to the bucket, from a local source that is sparse."""
    source = Llama(2, 4, layers=layers).save_run(folder / "run", sparse=True)
    target = Llama(2, 2, 2, layers).save_strategy(folder / "target.ckpt")
    (scratch := folder / "scratch").mkdir()
    command = *STRATCKPT, "reshard", source, "--to", target, "-o", f"s3://{prefix}"
    with watching_disk(scratch) as sizes:
        cost = measure("env", f"TMPDIR={scratch}", *command)
    print(
        f"{stratckpt.describe(f's3://{prefix}').bytes / 1e9:.1f} GB in {cost.seconds:.0f} s  "
        f"memory {cost.peak_mib:.0f} MiB  disk {max(sizes) / 2**20:.0f} MiB"
    )
    if not stratckpt.validate(f"s3://{prefix}").ok:
        raise SystemExit("the output is not valid")


def main():
    parser = options(__doc__, [*CASES, "footprint"], rounds=5)
    parser.add_argument("--bucket", default="runs")
    parser.add_argument("--layers", type=int, default=4, help="an even number, of 0.62 GB each")
    parser.add_argument("--latency", type=int, metavar="MS", help="to add; also counts requests")
    arguments = parser.parse_args()
    prefix = f"{arguments.bucket}/stratckpt-benchmark-{os.urandom(4).hex()}"
    try:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
            folder, cases = Path(name).resolve(), arguments.cases or list(CASES)
            if raced := [case for case in cases if case in CASES]:
                speed(prefix, raced, folder, arguments)
            if "footprint" in cases:
                footprint(f"{prefix}/large", folder, arguments.layers)
    finally:
        rclone("purge", f"s3:{prefix}", check=False)


if __name__ == "__main__":
    main()
