"""The one way to read or write a byte range."""

import os
from pathlib import Path

from stratckpt.errors import concerning
from stratckpt.storage.documents import FormatError


def read_into(fd: int, buffer: memoryview, offset: int, path: Path) -> None:
    while buffer:
        with concerning(path):
            count = os.preadv(fd, [buffer], offset)
        if not count:
            raise cut_short(path, f"it ends before byte {offset + len(buffer):,}")
        buffer, offset = buffer[count:], offset + count


def read_range(fd: int, offset: int, length: int, path: Path) -> bytes:
    """For headers and other short ranges, whose length the caller has checked."""
    buffer = bytearray(length)
    read_into(fd, memoryview(buffer), offset, path)
    return bytes(buffer)


def write_range(fd: int, data: bytes | memoryview, offset: int, path: Path) -> None:
    while data:
        with concerning(path):
            count = os.pwrite(fd, data, offset)
        data, offset = data[count:], offset + count


def cut_short(path: Path, detail: str) -> FormatError:
    return FormatError(
        f"the file is cut short: {detail}",
        where=path,
        hint="copy it again; if training died while saving, pick an earlier --step",
    )


def corrupt(path: Path, detail: str) -> FormatError:
    return FormatError(
        f"the file is corrupt: {detail}", where=path, hint="copy it again, or pick another --step"
    )
