"""Joining the reads that a copy makes of a remote file, across bands and across tensors.

The moves of a copy are known ahead, and so are their reads. Reads that follow each other both in
time and in a file form a stream, which is one request. Say that two files hold tensors a, b and c:

    move      a        b        c
    file 0    span 1   span 3   span 5     one stream
    file 1    span 2   span 4   span 6     another

Nothing is fetched ahead of need. If the thread that copies b comes first, it receives span 1 for
the thread that copies a, and then its own. So no more is held than the moves under way will use.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from stratckpt.storage.store import Extent
from stratckpt.weights.index import WeightFile

Item = TypeVar("Item")
Tap = Callable[[WeightFile, int, memoryview], None]
"""Is shown bytes that were read from a file at an offset."""

_GAP_BYTES = 256 << 10  # Receiving this much takes less time than a request.
_SHORTEST_STREAM_BYTES = 1 << 20  # Below this, `SmallTensors` joins reads in any order.
_LONGEST_STREAM_BYTES = 256 << 20
_IDLE_BYTES = 256 << 20
"""A stream ends once this much has been read elsewhere, as a service drops idle connections."""
_MOST_OPEN_STREAMS = 64
_ITEMS_PLANNED_AT_ONCE = 2048


@dataclass(eq=False)
class Span:
    """A range that one move will read."""

    file: WeightFile
    extent: Extent
    stream: "_Stream | None" = None
    data: memoryview | None = None
    """Its bytes, if they came before they were asked for."""
    is_wanted: bool = True

    def read_into(self, into: memoryview, offset: int) -> bool:
        """Fill `into` from this span. False if the span cannot give these bytes."""
        skip = offset - self.extent.offset
        if not self.stream or skip < 0 or skip + len(into) > self.extent.length:
            return False
        if self.stream.receive(self, into if len(into) == self.extent.length else None):
            return True
        if self.data is not None:
            into[:] = self.data[skip : skip + len(into)]
        return self.data is not None

    def release(self) -> None:
        self.is_wanted, self.data = False, None


class _Stream:
    def __init__(self, first: Span, clock: int, tap: Tap, opened: "set[_Stream]") -> None:
        """`clock` counts the bytes of all the reads that are planned before this one."""
        self.spans = deque([first])
        self.start, self.end = first.extent.offset, first.extent.end
        self.began = self.last_used = clock
        self._tap = tap
        self._opened = opened
        self._turn = threading.Lock()
        self._position = self.start
        self._request = ExitStack()
        self._read_into: Callable[[memoryview, int], None] | None = None

    def receive(self, wanted: Span, into: memoryview | None) -> bool:
        """Receive the spans up to `wanted`. True if that has gone straight `into` the buffer."""
        if wanted.data is not None:
            return False
        with self._turn:
            while self.spans and self.spans[0].extent.offset <= wanted.extent.offset:
                span = self.spans[0]
                if gap := span.extent.offset - self._position:
                    self._tap(span.file, self._position, self._next(memoryview(bytearray(gap))))
                straight = into if span is wanted else None
                data = self._next(straight or memoryview(bytearray(span.extent.length)))
                if straight is None and span.is_wanted:
                    span.data = data
                self.spans.popleft()
                if not self.spans:
                    self.close()
                if straight is not None:
                    return True
        return False

    def close(self) -> None:
        self._request.close()
        self._opened.discard(self)

    def _next(self, into: memoryview) -> memoryview:
        if not self._read_into:
            file = self.spans[0].file
            self._opened.add(self)
            source = self._request.enter_context(file.path.open(file.status))
            self._read_into = self._request.enter_context(source.streaming(self.end))
        self._read_into(into, self._position)
        self._position += len(into)
        return into


class JoinedReads:
    """The streams of one pass over the source."""

    def __init__(self, band_bytes: int, threads: int, tap: Tap) -> None:
        """`tap` is shown the gaps between spans, which no reader sees."""
        self._band_bytes = band_bytes
        self._threads = threads
        self._tap = tap
        self._opened: set[_Stream] = set()

    def __enter__(self) -> "JoinedReads":
        return self

    def __exit__(self, *_: object) -> None:
        for stream in list(self._opened):
            stream.close()

    def planned(
        self, items: Iterable[Item], reads_of: Callable[[Item], Iterable[tuple[WeightFile, Extent]]]
    ) -> Iterator[tuple[Item, Sequence[Span]]]:
        """Each item with its spans. The items must be carried out in about this order."""
        remaining = iter(items)
        while some := list(islice(remaining, _ITEMS_PLANNED_AT_ONCE)):
            spans = [self._spans(reads_of(item)) for item in some]
            self._join(span for own in spans for span in own)
            yield from zip(some, spans, strict=True)

    def _spans(self, reads: Iterable[tuple[WeightFile, Extent]]) -> list[Span]:
        """The spans for those of one item's reads that a thread's share of memory can hold."""
        spans, room = [], 2 * self._band_bytes
        for file, extent in dict.fromkeys(reads):
            if extent.length <= room:
                spans.append(Span(file, extent))
                room -= extent.length
        return spans

    def _join(self, spans: Iterable[Span]) -> None:
        growing: dict[WeightFile, _Stream] = {}
        """Each file's latest stream, the least recently used first."""
        streams, clock = [], 0
        for span in spans:
            while growing and clock - next(iter(growing.values())).last_used > _IDLE_BYTES:
                del growing[next(iter(growing))]
            stream = growing.get(span.file)
            if stream and self._may_follow(stream, span.extent, clock):
                stream.spans.append(span)
                stream.end, stream.last_used = span.extent.end, clock
                growing[span.file] = growing.pop(span.file)
            elif _may_begin(span, stream, len(growing)):
                streams.append(_Stream(span, clock, self._tap, self._opened))
                growing.pop(span.file, None)
                growing[span.file] = streams[-1]
            clock += span.extent.length
        for stream in streams:
            if len(stream.spans) > 1 and stream.end - stream.start >= _SHORTEST_STREAM_BYTES:
                for span in stream.spans:
                    span.stream = stream

    def _may_follow(self, stream: _Stream, extent: Extent, clock: int) -> bool:
        """Whether `extent` may join the end of `stream`.

        One connection is slow, so none may carry more than two threads' share of the bytes.
        """
        share = self._band_bytes + 2 * (clock - stream.began) // self._threads
        is_short = extent.end - stream.start <= min(share, _LONGEST_STREAM_BYTES)
        return is_short and 0 <= extent.offset - stream.end <= _GAP_BYTES


def _may_begin(span: Span, latest: _Stream | None, open_streams: int) -> bool:
    """Whether `span` may begin a new stream.

    A small read out of order, such as a norm's, does not end a long stream.
    """
    if latest is None:
        return open_streams < _MOST_OPEN_STREAMS
    is_long = latest.end - latest.start >= _SHORTEST_STREAM_BYTES
    is_next = 0 <= span.extent.offset - latest.end <= _GAP_BYTES
    return is_next or not is_long or span.extent.length > _GAP_BYTES
