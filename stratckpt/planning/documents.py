"""The files of a plan that hold no weights. One that may be large is made as it is written."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Streamed:
    size: int
    pieces: Callable[[], Iterable[bytes]]
    """Makes the same bytes at each call."""

    def __len__(self) -> int:
        return self.size


Document = bytes | Streamed


def chunks_of(document: Document) -> Iterator[tuple[int, bytes]]:
    """Its bytes in order, about a mebibyte at a time, each chunk with its offset.

    >>> list(chunks_of(Streamed(3, lambda: [b"a", b"bc"])))
    [(0, b'abc')]
    """
    offset, chunk = 0, bytearray()
    for piece in [document] if isinstance(document, bytes) else document.pieces():
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            yield offset, bytes(chunk)
            offset, chunk = offset + len(chunk), bytearray()
    if chunk:
        yield offset, bytes(chunk)
