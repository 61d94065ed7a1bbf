"""Tools that take turns at one task, each timed until its output is on the disk."""

import os
import shutil
import statistics

from benchmarks.measure import measure

BASELINE = "cp -r"


def race(title, source, output, tools, *, rounds, cold=False, is_exact=None):
    """`tools` maps names to commands. Returns whether stratckpt's first output `is_exact`."""
    tools = {BASELINE: ["cp", "-r", source, output], **tools}
    costs, verdicts, sizes = {name: [] for name in tools}, {}, {}
    for _ in range(rounds):
        for name, command in tools.items():
            _prepare(source, output, cold)
            costs[name].append(measure(*command, sync=True))
            if name not in sizes:
                sizes[name] = _disk_bytes(output)
                verdicts[name] = None if name == BASELINE or not is_exact else is_exact(name)
    print(f"\n{title}")
    for name, own in costs.items():
        ratios = [a.seconds / b.seconds for a, b in zip(own, costs[BASELINE], strict=True)]
        verdict = {None: "", True: "exact", False: "WRONG"}[verdicts[name]]
        print(
            f"  {name:12} {statistics.median(cost.seconds for cost in own):5.1f} s  "
            f"{statistics.median(ratios):5.2f} × cp ({min(ratios):.2f} to {max(ratios):.2f})  "
            f"{max(cost.peak_mib for cost in own):6,.0f} MiB  "
            f"{sizes[name] / 1e9:5.2f} GB on disk  {verdict}",
            flush=True,
        )
    return verdicts["stratckpt"] is not False


def _prepare(source, output, cold):
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    for path in (path for path in source.rglob("*") if path.is_file()):
        with path.open("rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(1 << 20):
                pass


def _disk_bytes(folder):
    files = {status.st_ino: status for status in (path.stat() for path in folder.rglob("*"))}
    return sum(status.st_blocks * 512 for status in files.values())
