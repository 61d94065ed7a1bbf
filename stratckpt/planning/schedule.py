"""Cutting the work into batches of ranks, and those into moves that fit a buffer."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby, zip_longest
from math import gcd
from typing import NamedTuple

from stratckpt.checkpoint.model import Tensor
from stratckpt.core.box import Box
from stratckpt.core.fused import origins
from stratckpt.core.layout import Layout
from stratckpt.planning.plan import Entry, OutputFile, Task
from stratckpt.text import spans

MAX_BATCH = 16


class Move(NamedTuple):
    """One band of a tensor: read once, and written to every file that has a part of it."""

    tensor: Tensor
    band: Box
    source_shift: int
    """How many rows further on the band lies in the source. Only fused weights move."""
    shards: Sequence[tuple[Box, Sequence[int]]]
    """Target shards that the band may meet, each with the numbers of the files that hold it."""


def batches(tasks: Sequence[Task], at_least: int = 2) -> list[list[Task]]:
    """Ranks that are written together, and so share their reads.

    Larger batches read less, and smaller ones lose less to an interruption.
    """
    size = min(MAX_BATCH, -(-len(tasks) // at_least))
    result = []
    for _, group in groupby(tasks, key=lambda task: task.stage):
        stage = list(group)
        entries = (entry for file in stage[0].files for entry in file.contents.entries)
        layout = _widest_shared(entries)
        stage.sort(key=lambda task: layout.shard_of_rank[task.files[0].local_rank] if layout else 0)
        result += [stage[start : start + size] for start in range(0, len(stage), size)]
    return result


def moves(files: Sequence[OutputFile], band_bytes: int) -> Iterator[Move]:
    """In the order of each file's bytes, so that the disk sees nearly sequential writes."""
    wanted: dict[tuple[str, Layout], tuple[Entry, dict[int, list[int]]]] = {}
    for number, file in enumerate(files):
        for entry in file.contents.entries:
            _, holders = wanted.setdefault((entry.tensor.name, entry.layout), (entry, {}))
            holders.setdefault(entry.layout.shard_of_rank[file.local_rank], []).append(number)
    for entry, holders in wanted.values():
        runs = _side_by_side(entry.tensor, entry.layout, holders)
        streams = (_moves_to(entry, {n: holders[n] for n in run}, band_bytes) for run in runs)
        # Files take turns, since the kernel lets only one thread write to each at a time.
        yield from filter(None, chain.from_iterable(zip_longest(*streams)))


def _moves_to(entry: Entry, holders: Mapping[int, list[int]], band_bytes: int) -> Iterator[Move]:
    tensor, layout, regrouping = entry
    shards = [(layout.grid(tensor.shape).box(shard), files) for shard, files in holders.items()]
    for part, shift in origins(Box.hull(box for box, _ in shards), regrouping):
        for band in part.bands(band_bytes // tensor.dtype.size):
            yield Move(tensor, band, shift, shards)


def _side_by_side(tensor: Tensor, layout: Layout, wanted: Mapping[int, object]) -> Iterator[range]:
    """Runs of adjacent column cuts of the same rows, which end wherever a source shard does too.

    A narrower run would read rows twice, and a wider one copy them once more in memory.
    """
    source = tensor.placements[0].layout if tensor.placements else layout
    columns = list(zip(layout.cuts, source.cuts, strict=True))[1:]
    width = next((new // gcd(new, old) for new, old in reversed(columns) if new > 1), 1)
    for _, row in groupby(sorted(wanted), key=lambda shard: shard // width):
        yield from (range(first, last + 1) for first, last in spans(row))


def _widest_shared(entries: Iterator[Entry]) -> Layout | None:
    """The layout whose shard order puts together the ranks that can share the most reading."""
    shared: dict[Layout, int] = {}
    for tensor, layout, _ in entries:
        sharers = layout.mesh.devices // layout.cuts[0] if layout.ndim else 1
        if layout.shards > 1 and sharers > 1:
            shared[layout] = shared.get(layout, 0) + tensor.nbytes * (sharers - 1)
    return max(shared, key=shared.__getitem__, default=None)
