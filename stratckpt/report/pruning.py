"""What `prune` removes and keeps."""

from stratckpt.report.console import say, say_table
from stratckpt.results.saves import Pruned
from stratckpt.text import byte_size, counted


def print_pruned(result: Pruned) -> None:
    rows = (
        (
            "keep" if save.kept else "remove",
            "-" if save.global_step is None else save.global_step,
            byte_size(save.bytes),
            save.name,
            save.reason,
        )
        for save in result.saves
    )
    say_table(("", "global step", "size", "save", "why"), rows)
    leaving = sum(not save.kept for save in result.saves)
    what = f"{counted(leaving, 'save')}, {byte_size(result.freed_bytes)}"
    if not leaving:
        say("nothing to remove")
    elif result.dry_run:
        say(f"would remove {what}; --yes does it")
    else:
        say(f"removed {what}")
