"""The small files that lie beside a save's weights."""

from collections.abc import Iterable

from stratckpt.storage.location import Location

MAX_SIDE_FILE_BYTES = 64 << 20
MAX_TOTAL_BYTES = 256 << 20


def read_small(paths: Iterable[Location]) -> dict[Location, bytes]:
    """The contents of those that are files, as far as they fit the limits.

    Equal files, such as the strategies of a stage's ranks, are held and counted once.
    """
    found, distinct, room = {}, dict[bytes, bytes](), MAX_TOTAL_BYTES
    for path in filter(Location.is_file, paths):
        data = path.read(MAX_SIDE_FILE_BYTES)
        if data is not None and (data in distinct or len(data) <= room):
            room -= 0 if data in distinct else len(data)
            found[path] = distinct.setdefault(data, data)
    return found
