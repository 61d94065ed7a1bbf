"""Putting a file in place: whole and synced, or not at all."""

import os
import shutil
import sys
import uuid
from collections.abc import Iterable
from pathlib import Path

from stratckpt.errors import StratckptError, concerning
from stratckpt.storage.documents import STANDARD_STREAM
from stratckpt.text import byte_size


def require_writable(path: Path, *, force: bool, sources: Iterable[Path]) -> None:
    """Raise if writing `path` would lose something."""
    if path == STANDARD_STREAM or not path.exists():
        return
    if any(source != STANDARD_STREAM and path.samefile(source) for source in sources):
        raise StratckptError("the output is the source", where=path, hint="pick another output")
    if not path.is_file():
        raise StratckptError(
            "the output exists, and is not a file", where=path, hint="name a file, or - for a pipe"
        )
    if not force:
        raise StratckptError("the output exists", where=path, hint="--force replaces it")


def require_disjoint(sources: Iterable[Path], outputs: Iterable[Path], where: Path) -> None:
    """Raise if an output is a source, lies in one or holds one, through links too."""
    read, written = ({path.resolve() for path in paths} for paths in (sources, outputs))
    for inner, outer in ((written, read), (read, written)):
        for path in sorted(inner):
            if not outer.isdisjoint((path, *path.parents)):
                raise StratckptError(
                    f"the output overlaps the source, at {path}",
                    where=where,
                    hint="pick a folder that is neither in the source nor around it",
                )


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(p for p in (path, *path.absolute().parents) if p.exists())).free


def require_space(path: Path, needed: int) -> None:
    if needed > (free := free_bytes(path)):
        raise StratckptError(
            f"the output needs {byte_size(needed)}, and the disk has {byte_size(free)} free",
            where=path,
            hint="free some space, or pick another output",
        )


def save_document(path: Path, data: bytes, *, via: Path | None = None, sync: bool = True) -> None:
    """Write under a temporary name, in the folder `via` or beside `path`, and then rename."""
    if path == STANDARD_STREAM:
        sys.stdout.buffer.write(data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = (via or path.parent) / f".{uuid.uuid4().hex[:12]}.part"
    try:
        with concerning(path):
            with temporary.open("xb") as file:
                file.write(data)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a power cut."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
