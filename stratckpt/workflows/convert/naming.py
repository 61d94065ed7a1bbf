"""What a folder's files are called after a conversion."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from stratckpt.errors import StratckptError
from stratckpt.storage.location import Location


def renamed(paths: Iterable[Location], suffix: str, root: Location | None) -> dict[Location, str]:
    """Each file's new name, relative to `root` or to its own folder. Raises if two would meet."""
    origins: dict[str, Location] = {}
    for path in paths:
        name = PurePosixPath(path.relative_to(root or path.parent)).with_suffix(suffix)
        if (other := origins.setdefault(str(name), path)) != path:
            raise StratckptError(
                f"it and {other.name} would both become {name.name}",
                where=path,
                hint="convert one of them by name",
            )
    return {path: name for name, path in origins.items()}
