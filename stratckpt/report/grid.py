"""Which ranks hold which part of a tensor, as a picture: dim 0 runs down, the others across."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple, TypeVar

from rich import box
from rich.table import Table

from stratckpt.report.console import console, say, say_paragraph, styled
from stratckpt.report.summary import grouped
from stratckpt.results.summary import Shard, Summary, TensorLayout
from stratckpt.text import dims, ranges, sharding, some

Item = TypeVar("Item")

COLOURS = ("#a6cee3", "#b2df8a", "#fdbf6f", "#cab2d6", "#fb9a99", "#ffff99", "#8dd3c7", "#d9d9d9")
GAP = "…"
_MAX_ROWS = 16
_CELL_PADDING = 3


class Cell(NamedTuple):
    text: str
    colour: str | None


class Picture(NamedTuple):
    title: str
    caption: str
    columns: list[str]
    rows: list[tuple[str, list[Cell]]]


def pictures(summary: Summary, limit: int | None = None) -> Iterator[Picture]:
    """A picture for each set of tensors held alike, with at most `limit` rows and columns."""
    for group in grouped(summary.parameters, lambda one: (one.stage, one.shape, one.shards)):
        one = group.first
        rows = [list(row) for _, row in groupby(one.shards, key=lambda shard: shard.part[:1])]
        shape = "" if one.shape is None else f"shape {dims(one.shape)}, "
        yield Picture(
            some(group.patterns, 4),
            f"stage {one.stage}, {shape}{sharding(one.cuts, one.optimizer_shards)}, "
            f"mesh {dims(one.dev_matrix)}",
            [
                _extent(one, shard, slice(1, None)) if shard else GAP
                for shard in _elided(rows[0], limit)
            ],
            [
                (
                    _extent(one, row[0], slice(1)) if row else GAP,
                    [_cell(shard if row else None) for shard in _elided(row or rows[0], limit)],
                )
                for row in _elided(rows, limit)
            ],
        )


def print_grids(summary: Summary, *, verbose: bool) -> None:
    stream = console()
    for number, picture in enumerate(pictures(summary, None if verbose else _MAX_ROWS)):
        if number:
            say()
        say_paragraph(picture.title)
        say((picture.caption, "dim"))
        label_width = max(len(label) for label, _ in picture.rows)
        texts = [*picture.columns, *(cell.text for _, cells in picture.rows for cell in cells)]
        room = stream.width - label_width - _CELL_PADDING - 1
        count = max(1, room // (max(map(len, texts)) + _CELL_PADDING))
        # A wide tensor goes on below, so that no cell is squeezed.
        for start in range(0, len(picture.columns), count):
            stream.print(_table(picture, slice(start, start + count)))
    if summary.parameters and summary.values:
        say()
    for name, value in summary.values.items():
        say((name, "bold"), "" if value is None else f" = {value}", (" (no layout)", "dim"))


def _table(picture: Picture, columns: slice) -> Table:
    table = Table(box=box.SQUARE, header_style="dim", show_header=any(picture.columns))
    table.add_column(justify="right", style="dim")
    for heading in picture.columns[columns]:
        table.add_column(heading, justify="center")
    for label, cells in picture.rows:
        styles = [f"black on {cell.colour}" if cell.colour else "" for cell in cells[columns]]
        texts = [styled(cell.text) for cell in cells[columns]]
        for text, style in zip(texts, styles, strict=True):
            text.style = style
        table.add_row(label, *texts)
    return table


def _elided(items: Sequence[Item], limit: int | None) -> Sequence[Item | None]:
    """At most `limit` items, with None in place of the middle of a longer sequence."""
    if limit is None or len(items) <= limit:
        return items
    return [*items[: limit - 3], None, *items[-2:]]


def _extent(one: TensorLayout, shard: Shard, which: slice) -> str:
    if shard.start is not None and shard.stop is not None:
        spans = [f"{a}:{b}" for a, b in zip(shard.start, shard.stop, strict=True)]
    else:
        pairs = zip(shard.part, one.parts, strict=True)
        spans = [f"{part + 1}/{parts}" if parts > 1 else "all" for part, parts in pairs]
    return ", ".join(spans[which])


def _cell(shard: Shard | None) -> Cell:
    if shard is None:
        return Cell(GAP, None)
    ranks = shard.ranks
    is_strided = len(ranks) > 4 and len(steps := {b - a for a, b in pairwise(ranks)}) == 1
    if is_strided and steps != {1}:
        text = f"{ranks[0]}, {ranks[1]}, … {ranks[-1]}"
    else:
        text = ranges(ranks, 4)
    # The second term keeps ranks that are a multiple of the palette apart from one another.
    colour = COLOURS[(ranks[0] + ranks[0] // len(COLOURS)) % len(COLOURS)]
    return Cell(f"rank {text}" if len(ranks) == 1 else f"ranks {text}", colour)
