"""Cutting a batch of files into steps that each fit a thread's buffers."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, filterfalse, groupby, zip_longest
from math import gcd
from typing import NamedTuple

from stratckpt.checkpoint.model import Tensor
from stratckpt.core.box import Box
from stratckpt.core.layout import Layout
from stratckpt.planning.plan import Contents, Entry, OutputFile, file_order
from stratckpt.planning.sheets import Sheet, sheets
from stratckpt.text import spans
from stratckpt.weights.index import WeightFile

Bands = Callable[[Tensor, Box], Iterable[Box]]
_Holders = Mapping[int, Sequence[int]]
"""For each wanted shard, the numbers of the files that hold it."""


class Move(NamedTuple):
    """One band of a tensor: read once, and written to every file that has a part of it."""

    name: str
    """The tensor's name in those files."""
    tensor: Tensor
    band: Box
    shards: Sequence[tuple[Box, Sequence[int]]]
    """Target shards that the band may meet, each with the numbers of the files that hold it."""


Step = Sheet | tuple[Move, ...]
"""What a thread does at a time. The moves of a tuple draw on the same bytes."""


class Schedule:
    """The steps that fill some files."""

    def __init__(
        self, files: Sequence[OutputFile], bands: Bands, band_bytes: int, sheet_bytes: int
    ) -> None:
        self._files = files
        self._bands = bands
        self._numbers: dict[Contents, list[int]] = defaultdict(list)
        self._own_state: dict[Entry, list[tuple[int, WeightFile]]] = defaultdict(list)
        for number, file in enumerate(files):
            self._numbers[file.contents].append(number)
            for entry, source in file.own_state:
                self._own_state[entry].append((number, source))
        self._sheets = {
            contents: list(sheets(files, numbers, band_bytes, sheet_bytes))
            for contents, numbers in self._numbers.items()
        }
        self._loose_framing: dict[Contents, list[tuple[int, bytes]]] = {}

    def loose_framing(self, file: OutputFile) -> Sequence[tuple[int, bytes]]:
        """The bytes of a file that belong to no tensor, and that no sheet writes."""
        contents, framing = file.contents, file.contents.blueprint(file.local_rank).framing
        if not self._sheets[contents]:
            return framing
        if contents not in self._loose_framing:
            edges = [
                at for one in self._sheets[contents] for at in (one.extent.offset, one.extent.end)
            ]
            loose = (piece for piece in framing if bisect_right(edges, piece[0]) % 2 == 0)
            self._loose_framing[contents] = list(loose)
        return self._loose_framing[contents]

    def steps(self) -> Iterator[Step]:
        """The steps in the order of the files' bytes, which suits both disks and uploads."""
        wanted = self._wanted()
        together: dict[object, list[Entry]] = {}
        for entry in wanted:
            together.setdefault(_shared_read(entry), []).append(entry)
        work: list[tuple[Entry, Sheet | list[Entry]]] = [
            *((entries[0], entries) for entries in together.values()),
            *((sheet.columns[0].entry, sheet) for sheet in chain(*self._sheets.values())),
        ]
        if len(self._files) > 1:
            work.sort(key=lambda pair: file_order(pair[0]))
        for _, one in work:
            if isinstance(one, Sheet):
                yield one
            else:
                turns = zip_longest(*(self._moves(entry, wanted[entry]) for entry in one))
                yield from (tuple(filter(None, turn)) for turn in turns)

    def _moves(self, entry: Entry, holders: _Holders) -> Iterator[Move]:
        if entry in self._own_state:
            return _own_moves(entry, self._own_state[entry], self._bands)
        return _shared_moves(entry, holders, self._bands)

    def _wanted(self) -> dict[Entry, _Holders]:
        """The entries that sheets leave to moves."""
        members: dict[Entry, tuple[Contents, ...]] = defaultdict(tuple)
        for contents, own in self._sheets.items():
            in_sheets = {column.entry for sheet in own for column in sheet.columns}
            for entry in filterfalse(in_sheets.__contains__, contents.entries):
                members[entry] += (contents,)
        holders: dict[tuple[Layout, tuple[Contents, ...]], dict[int, list[int]]] = {}
        for layout, within in {(entry.layout, within) for entry, within in members.items()}:
            by_shard = holders[layout, within] = defaultdict(list)
            for number in (number for contents in within for number in self._numbers[contents]):
                by_shard[layout.shard_of_rank[self._files[number].local_rank]].append(number)
        return {entry: holders[entry.layout, within] for entry, within in members.items()}


def _shared_read(entry: Entry) -> object:
    """A key that is equal for entries whose bands are made from the same bytes."""
    tensor, layout = entry
    key = tensor.shared_read if layout.shards == 1 else None
    return entry if key is None else (key, layout)


def _own_moves(
    entry: Entry, sources: Iterable[tuple[int, WeightFile]], bands: Bands
) -> Iterator[Move]:
    """Each file's shard, from the same rank's source file."""
    [stored] = entry.tensor.stored
    for number, source in sources:
        shard = Tensor.whole_in(source, stored.name)
        whole = Box.whole(shard.shape)
        for band in bands(shard, whole):
            yield Move(entry.tensor.name, shard, band, [(whole, [number])])


def _shared_moves(entry: Entry, holders: _Holders, bands: Bands) -> Iterator[Move]:
    tensor, layout = entry
    grid, width = layout.grid(tensor.shape), side_by_side(entry)

    def stream(first: int, last: int) -> Iterator[Move]:
        shards = [(grid.box(shard), holders[shard]) for shard in range(first, last + 1)]
        hull = Box.hull(box for box, _ in shards)
        return (Move(tensor.name, tensor, band, shards) for band in bands(tensor, hull))

    rows = groupby(sorted(holders), key=lambda shard: shard // width)
    streams = [stream(*span) for _, row in rows for span in spans(row)]
    # Files take turns, since the kernel lets only one thread write to each at a time.
    return filter(None, chain.from_iterable(zip_longest(*streams)))


def side_by_side(entry: Entry) -> int:
    """How many adjacent column cuts are read as one: up to where a source shard ends too.

    Fewer would read rows twice, and more would copy them once more in memory.
    """
    tensor, layout = entry
    placements = tensor.laid_like.placements
    stored = placements[0].layout.cuts if placements else (1,) * layout.ndim
    columns = list(zip(layout.cuts, stored, strict=True))[1:]
    return next((new // gcd(new, old) for new, old in reversed(columns) if new > 1), 1)
