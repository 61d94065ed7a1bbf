"""The settings for some number of devices."""

from collections.abc import Sequence

from stratckpt.report.console import print_json, say, say_paragraph, say_table
from stratckpt.results.degrees import Candidate, Sizing
from stratckpt.text import byte_size, counted

_MAX_ROWS = 12
_MAX_REASONS = 3


def print_sizing(sizing: Sizing, *, as_json: bool, verbose: bool) -> None:
    fitting = [one for one in sizing.candidates if one.obstacle is None]
    others = sizing.candidates[len(fitting) :]
    if as_json:
        print_json(_document(sizing, fitting, others))
        return
    if fitting:
        shown = fitting if verbose else fitting[:_MAX_ROWS]
        _print_table(shown, sizing)
        if len(shown) < len(fitting):
            say(f"… and {len(fitting) - len(shown):,} more that fit; --verbose lists all")
        if others and not verbose:
            verb = "does" if len(others) == 1 else "do"
            say(f"{counted(len(others), 'other setting')} {verb} not fit; --verbose says why")
        _print_batch(shown, fitting, sizing)
        if fitting[0].memory:
            say_paragraph(_what_is_counted(sizing))
    else:
        say((f"no setting fits {counted(sizing.devices, 'device')}", "bold red"))
    for candidate in others if verbose else () if fitting else _varied(others):
        say_paragraph(candidate.obstacle or "", f"not {candidate.setting.degrees}: ", "yellow")


def _document(
    sizing: Sizing, fitting: Sequence[Candidate], others: Sequence[Candidate]
) -> dict[str, object]:
    settings = [
        {
            **vars(one.setting),
            "bytes_per_rank": one.bytes_per_rank,
            "memory": one.memory and vars(one.memory),
            "global_batch": one.global_batch,
            "keeps_batch": one.keeps_batch,
        }
        for one in fitting
    ]
    return {
        "devices": sizing.devices,
        "device_memory": sizing.device_memory,
        "global_batch": sizing.global_batch,
        "optimizer": sizing.optimizer,
        "settings": settings,
        "unfit": [{**vars(one.setting), "obstacle": one.obstacle} for one in others],
    }


def _print_table(shown: Sequence[Candidate], sizing: Sizing) -> None:
    rarer = ("ep", "cp", "interleave")
    names = ["dp", "mp", "pp", *(n for n in rarer if any(getattr(c.setting, n) > 1 for c in shown))]
    header = [*names, "opt shard", "memory", *["batch"] * bool(sizing.global_batch)]

    def row(one: Candidate) -> list[object]:
        size = "unknown" if one.bytes_per_rank is None else byte_size(one.bytes_per_rank)
        batch = "kept" if one.keeps_batch else f"becomes {one.global_batch}"
        cells = [
            *(getattr(one.setting, name) for name in names),
            one.setting.opt_shard,
            size,
            batch,
        ]
        return cells[: len(header)]

    say_table(header, map(row, shown))


def _print_batch(shown: Sequence[Candidate], fitting: Sequence[Candidate], sizing: Sizing) -> None:
    """Say what keeps the batch, where no row of the table does."""
    if not sizing.global_batch or any(one.keeps_batch for one in shown):
        return
    batch = f"the global batch of {sizing.global_batch}"
    first = next((one.setting.degrees for one in fitting if one.keeps_batch), None)
    say_paragraph(f"The first that keeps {batch} is {first}." if first else f"None keeps {batch}.")


def _what_is_counted(sizing: Sizing) -> str:
    if sizing.counts_optimizer_state:
        counted_in, left_out = f"weights, gradients and {sizing.optimizer} state", "activations"
    else:
        counted_in, left_out = "weights and gradients", f"{sizing.optimizer} state and activations"
    room = f", out of {byte_size(sizing.device_memory)}" if sizing.device_memory else ""
    return f"Memory is the fullest rank's {counted_in}{room}. It leaves out {left_out}."


def _varied(unfit: Sequence[Candidate]) -> list[Candidate]:
    """The setting nearest to fitting in memory, and the first few with other obstacles."""
    first: dict[str | None, Candidate] = {}
    for candidate in unfit:
        if not candidate.memory:
            first.setdefault(candidate.obstacle, candidate)
    leanest = sorted((one for one in unfit if one.memory), key=lambda one: one.bytes_per_rank or 0)
    return [*leanest[:1], *list(first.values())[:_MAX_REASONS]]
