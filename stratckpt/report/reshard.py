"""A reshard's plan or outcome, and how to resume from it."""

from pathlib import Path

from stratckpt.forms.registry import form_named
from stratckpt.report.console import say, say_lines, say_table
from stratckpt.report.written import print_derivation
from stratckpt.results.written import Resharded
from stratckpt.text import byte_size, counted, numbered, ranges


def print_resharded(result: Resharded) -> None:
    print_derivation(result.derivation)
    unit = form_named(result.form).unit
    step = f"step {result.step}, " if result.step else ""
    size = byte_size(result.bytes)
    what = f"{step}{counted(result.tensors, 'tensor')}, {counted(len(result.ranks), unit)}, {size}"
    if result.dry_run:
        rows = ((r.rank, byte_size(r.bytes), ranges(r.source_ranks, 8)) for r in result.ranks)
        say_table((unit, "bytes", "source ranks"), rows)
    if kept := [rank.rank for rank in result.ranks if rank.was_finished]:
        say(f"finished by an earlier command: {numbered(unit, kept)}")
    verb = "would write " if result.dry_run else "wrote "
    say(verb, (str(result.output), "bold"), ": " if result.output else "", what)
    if result.dry_run and result.free_bytes is not None:
        needed = sum(rank.bytes for rank in result.ranks if not rank.was_finished)
        shortfall = ", which is too little" * (needed > result.free_bytes)
        say(f"free disk: {byte_size(result.free_bytes)}", (shortfall, "bold red"))
    elif result.awaited_ranks:
        say(f"the output is whole once it also has {numbered(unit, result.awaited_ranks)}")
    elif not result.dry_run:
        _print_advice(result)


def _print_advice(result: Resharded) -> None:
    aim = "To resume" if result.resumes else "To start a job from these weights"
    if result.job:
        say()
        devices = counted(result.launch_devices, "device")
        first = "" if isinstance(result.job, Path) else "copy the output to a disk, and "
        say(f"{aim}, {first}launch ", (str(result.job), "bold"), f" on {devices}.")
    elif result.keys:
        say()
        say(f"{aim} in MindFormers, set:")
        say_lines(["  ", (line, "cyan")] for line in result.keys)
