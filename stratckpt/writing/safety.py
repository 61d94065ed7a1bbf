"""The checks that keep a command from writing over what it reads, or what the user has."""

import sys
from collections.abc import Iterable

from stratckpt.errors import StratckptError
from stratckpt.storage.location import STANDARD_STREAM, Location, noted_inputs
from stratckpt.text import byte_size


def require_unread(paths: Iterable[Location], inputs: Iterable[Location]) -> None:
    """Raise if a file that is to be written or removed is one that the command has read."""
    existing = [path for path in paths if path != STANDARD_STREAM and path.exists()]
    read = {path.resolve() for path in inputs} if existing else set()
    for path in existing:
        if path.resolve() in read:
            raise StratckptError(
                "the output is the source, or another input of this command",
                where=path,
                hint="pick another output; not even --force replaces an input",
            )


def require_writable(path: Location, *, force: bool, sparing: Iterable[Location] = ()) -> None:
    """Raise if writing the one file `path` would lose something.

    `sparing` names files that the command has read, but has taken nothing from.
    """
    if path == STANDARD_STREAM or not path.exists():
        return
    require_unread([path], noted_inputs().difference(sparing))
    if not path.is_file():
        raise StratckptError(
            "the output exists, and is not a file", where=path, hint="name a file, or - for a pipe"
        )
    if not force:
        raise StratckptError("the output exists", where=path, hint="--force replaces it")


def require_disjoint(
    sources: Iterable[Location], outputs: Iterable[Location], where: Location
) -> None:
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


def require_space(path: Location, needed: int, free: int | None) -> None:
    if free is not None and needed > free:
        raise StratckptError(
            f"the output needs {byte_size(needed)}, and the disk has {byte_size(free)} free",
            where=path,
            hint="free some space, or pick another output",
        )


def save_document(
    path: Location, data: bytes, *, force: bool, sparing: Iterable[Location] = ()
) -> None:
    """Write an output that is one small file, or standard output for `-`."""
    require_writable(path, force=force, sparing=sparing)
    if path == STANDARD_STREAM:
        sys.stdout.buffer.write(data)
    else:
        path.write(data)
