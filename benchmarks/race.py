"""Tools that take turns at one task, each compared with the baseline in the same round."""

import argparse
import math
import os
import shlex
import shutil
from pathlib import Path
from statistics import median

from benchmarks.measure import STRATCKPT, measure

OURS = "stratckpt"
_MISSED = 0.05  # The chance that the true median lies beyond one end of an interval.


def options(description, cases, *, rounds):
    """A parser with the options that all races take."""

    def case(word):
        if word not in cases:
            raise argparse.ArgumentTypeError(f"there is no case {word}")
        return word

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", type=case, metavar="CASE", help=", ".join(cases))
    parser.add_argument("--folder", type=Path, help="where to put the files")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--peer", metavar="COMMAND", help="another stratckpt, to race as well")
    return parser


def entrants(arguments, *words):
    """This stratckpt and any peer, each with the same words."""
    peer = {"peer": [*shlex.split(arguments.peer), *words]} if arguments.peer else {}
    return {OURS: [*STRATCKPT, *words], **peer}


def race(title, tools, *, rounds, prepare, is_exact=None, remark=lambda name: ""):
    """`tools` maps names to commands, the baseline first. Returns whether ours `is_exact`.

    `prepare` comes before each run, and `remark` describes what a tool's first run did.
    """
    names, costs, remarks, verdict = list(tools), {name: [] for name in tools}, {}, None
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            prepare()
            costs[name].append(measure(*tools[name], sync=True))
            if not number:
                remarks[name] = remark(name)
                verdict = is_exact() if is_exact and name == OURS else verdict
    remarks[OURS] += {None: "", True: "  exact", False: "  WRONG"}[verdict]
    print(f"\n{title}")
    for name, own in costs.items():
        seconds, cpu_seconds, peak = zip(*own, strict=True)
        print(
            f"  {name:11} {median(seconds):5.1f} s  {_ratio(own, costs[names[0]])}  "
            f"CPU {median(cpu_seconds):5.1f} s  {max(peak):5,.0f} MiB  {remarks[name]}"
        )
    if "peer" in costs:
        print(f"  {'against peer':19} {_ratio(costs[OURS], costs['peer'])}")
    print(end="", flush=True)
    return verdict is not False


def race_on_disk(title, source, output, tools, *, rounds, cold=False, is_exact=None, copied=None):
    """Against `cp -r` of the source, or of the folder `copied`."""

    def prepare():
        shutil.rmtree(output, ignore_errors=True)
        os.sync()
        for folder in {source, copied or source}:
            _set_cache(folder, cold)

    tools = {"cp -r": ["cp", "-r", copied or source, output], **tools}
    return race(
        title,
        tools,
        rounds=rounds,
        prepare=prepare,
        is_exact=is_exact,
        remark=lambda _: f"{_disk_bytes(output) / 1e9:5.2f} GB on disk",
    )


def interval(values):
    """Where their median lies with 90% confidence, whatever their distribution.

    With fewer than five values it is their whole range, and less sure.
    """
    ordered, count = sorted(values), len(values)
    dropped = 0
    while sum(math.comb(count, k) for k in range(dropped + 2)) <= _MISSED * 2**count:
        dropped += 1
    return ordered[dropped], ordered[-1 - dropped]


def _ratio(costs, baseline):
    ratios = [a.seconds / b.seconds for a, b in zip(costs, baseline, strict=True)]
    low, high = interval(ratios)
    return f"{median(ratios):5.2f} × ({low:.2f} to {high:.2f})"


def _set_cache(folder, cold):
    for path in (path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file, open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and os.sendfile(nowhere.fileno(), file.fileno(), None, 1 << 30):
                pass


def _disk_bytes(folder):
    files = {status.st_ino: status for status in (path.stat() for path in folder.rglob("*"))}
    return sum(status.st_blocks * 512 for status in files.values())
