"""The small files that lie beside a save's weights."""

from collections.abc import Iterable

from stratckpt.storage.location import Location

MAX_SIDE_FILE_BYTES = 64 << 20


def read_small(paths: Iterable[Location]) -> dict[Location, bytes]:
    """The contents of those that are files, and small enough to be carried over."""
    found = {path: path.read(MAX_SIDE_FILE_BYTES) for path in paths if path.is_file()}
    return {path: data for path, data in found.items() if data is not None}
