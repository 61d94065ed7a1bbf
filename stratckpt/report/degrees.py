"""The settings for some number of devices."""

from collections.abc import Sequence

from stratckpt.report.console import say, say_paragraph, say_table
from stratckpt.results.degrees import Candidate
from stratckpt.text import byte_size, counted

_MAX_ROWS = 12


def print_candidates(candidates: Sequence[Candidate], devices: int, *, verbose: bool) -> None:
    fitting = [candidate for candidate in candidates if candidate.obstacle is None]
    others = [candidate for candidate in candidates if candidate.obstacle is not None]
    if fitting:
        _print_table(fitting if verbose else fitting[:_MAX_ROWS])
        if len(fitting) > _MAX_ROWS and not verbose:
            say(f"… and {len(fitting) - _MAX_ROWS:,} more that fit; --verbose lists all")
    else:
        say((f"no setting fits {counted(devices, 'device')}", "bold red"))
    if fitting and others and not verbose:
        say(f"{counted(len(others), 'other setting')} cannot be derived; --verbose says why")
        return
    for candidate in others if verbose else others[:_MAX_ROWS]:
        say_paragraph(candidate.obstacle or "", f"not {candidate.setting.degrees}: ", "yellow")


def _print_table(shown: Sequence[Candidate]) -> None:
    rarer = ("ep", "cp", "interleave")
    names = ["dp", "mp", "pp", *(n for n in rarer if any(getattr(c.setting, n) > 1 for c in shown))]
    rows = ([*(getattr(c.setting, n) for n in names), c.setting.opt_shard, _size(c)] for c in shown)
    say_table((*names, "optimizer sharding", "largest rank"), rows)


def _size(candidate: Candidate) -> str:
    return "unknown" if candidate.bytes_per_rank is None else byte_size(candidate.bytes_per_rank)
