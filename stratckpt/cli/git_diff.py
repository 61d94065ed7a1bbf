"""`stratckpt git-diff`."""

import os
from typing import Annotated

import typer

from stratckpt.cli import options
from stratckpt.errors import StratckptError

# git passes the path; then a file, a hash and a mode for each side; and for a rename, two more.
_UNMERGED, _CHANGED, _RENAMED = 1, 7, 9


def git_diff(
    words: Annotated[
        list[str],
        typer.Argument(metavar="ARGUMENT...", help="What git passes to an external diff driver."),
    ],
    verbose: options.Verbose = False,
) -> None:
    """Show a strategy file's changes in `git diff`. Git runs this as a diff driver.

    Set diff.strategy.command to "stratckpt git-diff --" in git's configuration, and give strategy
    files the attribute diff=strategy. It exits 0 whatever it finds, or git would stop.
    """
    from stratckpt.report.console import print_error, say

    if len(words) not in (_UNMERGED, _CHANGED, _RENAMED):
        raise typer.BadParameter(f"git passes 1, 7 or 9 arguments, not {len(words)}")
    name = f"{words[0]} → {words[7]}" if len(words) == _RENAMED else words[0]
    if len(words) == _UNMERGED:
        say((f"unmerged: {name}", "bold"))
        return
    old, new = words[1], words[4]
    change = "added" if old == os.devnull else "deleted" if new == os.devnull else "modified"
    say((f"{'renamed' if len(words) == _RENAMED else change}: {name}", "bold"))
    try:
        _print_changes(old, new, verbose=verbose)
    except StratckptError as error:
        error.where = name  # In place of git's temporary file.
        print_error(error)
    say()


def _print_changes(old: str, new: str, *, verbose: bool) -> None:
    from stratckpt.api import inspecting as api
    from stratckpt.report.console import say
    from stratckpt.report.diff import print_strategy_diff

    diff = api.diff(old, new)
    if os.devnull not in (old, new):
        print_strategy_diff(diff, verbose=verbose)
        return
    # With one side absent, device counts and the verdict on resharding mean nothing.
    sign = ("  + ", "green") if old == os.devnull else ("  - ", "red")
    for one in diff.changes if verbose else diff.folded:
        if one.subject != "job":
            cuts = one.before or one.after
            say(sign, f"{one.name}: {one.kind}", f" ({cuts})" if cuts else "")
