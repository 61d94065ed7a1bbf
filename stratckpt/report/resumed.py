"""The launch that `resume` prepared. Standard output has its YAML's path, and nothing else."""

import os
import sys

from stratckpt.report.console import say
from stratckpt.results.resumed import Resumed
from stratckpt.text import counted


def print_resumed(result: Resumed) -> None:
    step = result.global_step
    facts = ["first launch" if result.save is None else f"from global step {step}"]
    if result.resharded:
        facts.append("to be resharded" if result.dry_run else "resharded")
    if result.skipped_batches:
        facts.append(f"batches skipped: {result.skipped_batches:,}")
    if result.was_prepared:
        facts.append("prepared already")
    devices = counted(result.devices, "device")
    batch = f"global batch {result.global_batch_size}"
    say((f"{result.job.parent.name}: ", "bold"), ", ".join(facts), stderr=True)
    say((f"{devices}: ", "bold"), f"{result.setting}; {batch}", stderr=True)
    sys.stdout.flush()
    sys.stdout.buffer.write(os.fsencode(result.job) + b"\n")  # A script opens it, so it is exact.
