"""Writing small shards together, since a write of its own costs more than a shard's bytes do.

A sheet has a row for each of several files that are laid out alike, and columns for a range of
their bytes. Each tensor in that range is read once and dealt out to the rows, and then each row
is one write:

              bytes 4096 to 7168
    file 0    a[0]  b[0]  c[0]
    file 1    a[1]  b[1]  c[1]
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from stratckpt.core.box import Box, Shape
from stratckpt.core.layout import Layout
from stratckpt.planning.plan import Entry, OutputFile
from stratckpt.storage.store import Extent

_LARGEST_SHARD_BYTES = 32 << 10
_FEWEST_FILES = 8
_MOST_DIMS = 16  # Dealing doubles them, and numpy allows 32.


class Deal(NamedTuple):
    """How a box of a tensor is dealt out to a sheet's rows."""

    box: Box
    shard_shape: Shape
    shards: Sequence[int]
    """For each row, the row-major number of its shard among those in `box`."""


class Column(NamedTuple):
    entry: Entry
    deal: Deal
    extent: Extent
    """Where its shard lies in each file."""


class Sheet(NamedTuple):
    files: Sequence[int]
    """The number of each row's file."""
    columns: Sequence[Column]

    @property
    def extent(self) -> Extent:
        """The range of each file that it fills, with any framing between its columns."""
        start = self.columns[0].extent.offset
        return Extent(start, self.columns[-1].extent.end - start)


def sheets(
    files: Sequence[OutputFile], numbers: Sequence[int], band_bytes: int, sheet_bytes: int
) -> Iterator[Sheet]:
    """The sheets for the `files` with these `numbers`, which all have the same contents."""
    first = files[numbers[0]]
    contents = first.contents
    # A file's own checksum is summed tensor by tensor.
    if len(numbers) < _FEWEST_FILES or contents.is_uneven or contents.checksummed:
        return
    index, ranks = contents.blueprint(0).index, [files[number].local_rank for number in numbers]
    entries = {entry.tensor.name: entry for entry in contents.entries}
    own_state = {entry for entry, _ in first.own_state}
    deal_for = cache(lambda layout, shape: _deal(layout, shape, ranks))
    row_bytes = sheet_bytes // len(numbers)

    def column(name: str) -> Column | None:
        entry, (start, length) = entries[name], index.tensors[name].extents[0]
        if not 0 < length <= min(_LARGEST_SHARD_BYTES, row_bytes) or entry in own_state:
            return None
        deal = deal_for(entry.layout, entry.tensor.shape)
        if not deal or deal.box.size * entry.tensor.widest_element > band_bytes:
            return None
        return Column(entry, deal, Extent(index.data_start + start, length))

    for _, run in groupby(map(column, index.tensors), key=bool):
        columns: list[Column] = []
        for one in filter(None, run):
            if columns and one.extent.end - columns[0].extent.offset > row_bytes:
                yield Sheet(numbers, columns)
                columns = []
            columns.append(one)
        if columns:
            yield Sheet(numbers, columns)


def _deal(layout: Layout, shape: Shape, ranks: Sequence[int]) -> Deal | None:
    """How to deal out the ranks' shards. None unless they fill a box: no more may be read."""
    if layout.ndim > _MOST_DIMS:
        return None
    wanted = [layout.shard_of_rank[rank] for rank in ranks]
    distinct = sorted(set(wanted))
    boxes = list(map(layout.grid(shape).box, distinct))
    hull = Box.hull(boxes)
    if hull.size != len(boxes) * boxes[0].size:
        return None
    places = {shard: place for place, shard in enumerate(distinct)}
    return Deal(hull, boxes[0].shape, [places[shard] for shard in wanted])
