"""`show`: a job on one screen, and what one rank holds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from stratckpt.core.box import Box
from stratckpt.core.names import is_accumulator
from stratckpt.core.patterns import fold
from stratckpt.report.console import console, say, say_paragraph, say_table
from stratckpt.results.summary import Summary, TensorLayout
from stratckpt.text import byte_size, counted, dims, ranges, sharding, some

_MAX_ROWS = 20
_MAX_STAGES = 8


class Alike(NamedTuple):
    """Tensors that a report shows as one."""

    members: list[TensorLayout]
    patterns: list[str]

    @property
    def first(self) -> TensorLayout:
        return self.members[0]


def grouped(
    layouts: Sequence[TensorLayout], key: Callable[[TensorLayout], Hashable]
) -> list[Alike]:
    """Group tensors by `key`, leaving out optimizer state that is just like its parameter."""
    listed = {(one.stage, one.name): one for one in layouts}
    groups: dict[Hashable, list[TensorLayout]] = defaultdict(list)
    for one in layouts:
        own = listed.get((one.stage, one.state_of or ""))
        if not own or not (
            one.cuts == own.cuts if is_accumulator(one.name) else key(one) == key(own)
        ):
            groups[key(one)].append(one)
    ordered = sorted(groups.values(), key=lambda members: members[0].state_of is not None)
    return [Alike(members, fold({one.name for one in members})) for members in ordered]


def print_summary(summary: Summary, *, verbose: bool) -> None:
    step = f", step {summary.step}" if summary.step else ""
    if (stored := summary.global_step) is not None:
        step += f" (global step {stored})" if step else f", global step {stored}"
    size = "" if summary.bytes is None else f", {byte_size(summary.bytes)} unsharded"
    say((str(summary.source), "bold"), f": {summary.kind}{step}{size}")
    if summary.parameters:
        say((counted(summary.devices, "device"), "bold"), f": {summary.setting}")
        say()
        _print_stages(summary, verbose)
        say()
        groups = grouped(summary.parameters, lambda one: (_notation(one), one.shape, one.dtype))
        _print_groups(groups, "cut", _notation, verbose)
    elif summary.operators:
        _print_operators(summary, verbose)
    elif summary.kind.startswith("a job"):
        say((counted(summary.devices, "device"), "bold"), f": {summary.setting}")
        say("its layouts are unknown, for want of its model's family or sizes")
    else:
        say("it lists no parameters and no operators")
    _print_the_rest(summary)


def print_rank(summary: Summary, *, verbose: bool) -> None:
    if not summary.stages:
        print_summary(summary, verbose=verbose)
        return
    [stage] = summary.stages
    local = (summary.rank or 0) - stage.first_rank
    size = "" if stage.bytes_per_rank is None else f", at most {byte_size(stage.bytes_per_rank)}"
    say((f"rank {summary.rank}", "bold"), f": stage {stage.stage}, local rank {local}{size}")
    say()
    groups = grouped(summary.parameters, lambda one: (_held(one), one.shape, one.dtype))
    _print_groups(groups, "holds", _held, verbose)
    _print_the_rest(summary)


def _print_stages(summary: Summary, verbose: bool) -> None:
    rows = [
        (
            stage.stage,
            ranges(range(stage.first_rank, stage.last_rank + 1)),
            some(list(map(dims, stage.meshes)), 2),
            f"{stage.layouts:,}",
            f"{stage.operators:,}",
            "unknown" if stage.bytes_per_rank is None else byte_size(stage.bytes_per_rank),
        )
        for stage in summary.stages
    ]
    shown: list[Sequence[object]] = list(rows)
    if len(rows) > _MAX_STAGES and not verbose:
        shown[_MAX_STAGES - 3 : -2] = [["…"] + [""] * 5]
    as_float32 = summary.bytes is None and any(stage.bytes_per_rank for stage in summary.stages)
    last = "per rank, as float32" if as_float32 else "per rank"
    say_table(("stage", "ranks", "mesh", "layouts", "operators", last), shown)


def _print_groups(
    groups: Sequence[Alike], title: str, label: Callable[[TensorLayout], str], verbose: bool
) -> None:
    columns = {title: label}
    if any(group.first.shape is not None for group in groups):
        columns["shape"] = lambda one: "unknown" if one.shape is None else dims(one.shape)
    if any(group.first.dtype for group in groups):
        columns["type"] = lambda one: one.dtype or "not saved"
    cells = [[column(group.first) for column in columns.values()] for group in groups]
    room = console().width - sum(2 + max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [list(_packed(group.patterns, room)) for group in groups]
    # Every layout gets a line before any gets several.
    limit = max(map(len, lines), default=0)
    while not verbose and limit > 2 and sum(min(len(x), limit) for x in lines) > _MAX_ROWS:
        limit -= 1
    rows = [
        [*(leading if number == 0 else [""] * len(leading)), line]
        for leading, own in zip(cells, lines, strict=True)
        for number, line in enumerate(
            own if len(own) <= limit else [*own[: limit - 1], "… and more, which --verbose shows"]
        )
    ]
    _print_rows([*columns, "parameters"], rows, verbose)


def _print_operators(summary: Summary, verbose: bool) -> None:
    rows = [[", ".join(map(dims, op.cuts)), op.name] for op in summary.operators]
    say(f"{counted(len(rows), 'operator')}, and no parameter layouts")
    say()
    _print_rows(["cuts", "operator"], rows, verbose)


def _print_rows(header: list[str], rows: list[list[str]], verbose: bool) -> None:
    say_table(header, rows if verbose else rows[:_MAX_ROWS])
    if len(rows) > _MAX_ROWS and not verbose:
        say((f"… and {counted(len(rows) - _MAX_ROWS, 'more line')}; --verbose shows all", "dim"))


def _print_the_rest(summary: Summary) -> None:
    state = sorted(
        {one.name.removesuffix(one.state_of) + "*" for one in summary.parameters if one.state_of}
    )
    if state or summary.without_layout:
        say()
    if state:
        exception = "; accumulators are never optimizer-sharded" * any(map(is_accumulator, state))
        note = f"{some(state, 6)}, like their parameters unless listed{exception}"
        say_paragraph(note, "state: ", "bold")
    if summary.without_layout:
        say_paragraph(some(fold(summary.without_layout), 8), "no layout: ", "bold")


def _notation(one: TensorLayout) -> str:
    return sharding(one.cuts, one.optimizer_shards) + " manual" * bool(one.manual_split)


def _held(one: TensorLayout) -> str:
    [shard] = one.shards
    if shard.start is not None and shard.stop is not None:
        box = Box(shard.start, shard.stop)
        return "whole" if box.shape == one.shape else str(box)
    parts = one.parts
    return f"part {list(shard.part)} of {dims(parts)}" if max(parts, default=1) > 1 else "whole"


def _packed(patterns: Iterable[str], width: int) -> Iterator[str]:
    """Lines of patterns, with as many to a line as fit."""
    line = ""
    for pattern in patterns:
        if line and len(line) + 2 + len(pattern) > width:
            yield line
            line = ""
        line = f"{line}  {pattern}" if line else pattern
    yield line
