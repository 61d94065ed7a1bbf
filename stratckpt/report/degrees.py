"""The settings for some number of devices."""

from collections.abc import Sequence

from stratckpt.report.console import say, say_paragraph, say_table
from stratckpt.results import Candidate
from stratckpt.text import byte_size, counted


def print_candidates(candidates: Sequence[Candidate], devices: int, *, verbose: bool) -> None:
    fitting = [candidate for candidate in candidates if candidate.obstacle is None]
    others = [candidate for candidate in candidates if candidate.obstacle is not None]
    if fitting:
        rows = (
            (c.setting.dp, c.setting.mp, c.setting.pp, c.setting.opt_shard, _size(c))
            for c in fitting
        )
        say_table(("dp", "mp", "pp", "optimizer sharding", "largest rank"), rows)
    else:
        say((f"no setting fits {counted(devices, 'device')}", "bold red"))
    if fitting and others and not verbose:
        say(f"{counted(len(others), 'other setting')} cannot be derived; --verbose says why")
        return
    for candidate in others:
        setting = candidate.setting
        lead = f"not dp {setting.dp}, mp {setting.mp}, pp {setting.pp}: "
        say_paragraph(candidate.obstacle or "", lead, "yellow")


def _size(candidate: Candidate) -> str:
    return "unknown" if candidate.bytes_per_rank is None else byte_size(candidate.bytes_per_rank)
