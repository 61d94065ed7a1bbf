"""Looking through folders, and through many files at once."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import copy_context
from itertools import compress
from typing import TypeVar

from stratckpt.core.names import natural_order
from stratckpt.storage.location import Location
from stratckpt.storage.store import REQUESTS_AT_ONCE, Status

Item = TypeVar("Item")
Result = TypeVar("Result")


def files_in(folder: Location, suffixes: Iterable[str] | None = None) -> list[Location]:
    """A folder's files in natural order, without hidden ones such as macOS's `._` twins."""
    found = (path for path in folder.files() if suffixes is None or path.suffix in suffixes)
    return _in_order(found)


def folders_in(folder: Location) -> list[Location]:
    """A folder's subfolders in natural order, without hidden ones."""
    return _in_order(folder.folders())


def files_under(folder: Location, above: frozenset[Location] = frozenset()) -> Iterator[Location]:
    """The files at any depth. Links are followed, since rank folders are often links."""
    if (real := folder.resolve()) not in above:
        yield from files_in(folder)
        for child in folders_in(folder):
            yield from files_under(child, above | {real})


def existing(paths: Iterable[Location]) -> list[Location]:
    """Those of `paths` that are there, in their order."""
    paths = list(paths)
    return list(compress(paths, each(Location.exists, paths, paths[0]))) if paths else []


def existing_in(folder: Location, names: Iterable[str]) -> set[str]:
    """Those of these relative names that are there. It is quick where the folder is empty."""
    first_parts = folder.store.entries(folder.path)
    paths = {folder / name: name for name in names if name.partition("/")[0] in first_parts}
    return {paths[path] for path in existing(paths)}


def statuses(paths: Sequence[Location]) -> list[Status | None]:
    """What one store says of these files now, whatever it has listed or been told before."""
    if not paths:
        return []
    store = paths[0].store
    store.refresh()
    if store.is_remote:  # A listing answers for a thousand files.
        folders = Counter(path.parent for path in paths)
        each(Location.files, [folder for folder in folders if folders[folder] > 1], paths[0])
    return each(lambda path: store.status(path.path), paths, paths[0])


def remove_tree(folder: Location) -> None:
    """Remove a folder that stratckpt made, with all that is in it. It holds no links."""
    for child in folder.folders():
        remove_tree(child)
    each(Location.remove, folder.files(), folder)
    folder.remove()


def each(work: Callable[[Item], Result], items: Sequence[Item], near: Location) -> list[Result]:
    """`map`, with many requests under way at once where `near` is in a remote store."""
    if not near.store.is_remote or len(items) < 2:
        return list(map(work, items))
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
    try:
        futures = [pool.submit(copy_context().run, work, item) for item in items]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def _in_order(paths: Iterable[Location]) -> list[Location]:
    shown = (path for path in paths if not path.name.startswith("."))
    return sorted(shown, key=lambda path: (natural_order(path.name), path.name))
