"""What the commands do, as functions. Each keyword is the command-line option of that name.

Each function imports its own part of the package, so that a quick command starts quickly.
"""

from collections.abc import Sequence
from os import PathLike

from stratckpt.errors import StratckptError
from stratckpt.options import Degrees, Edits, Reading, StrPath
from stratckpt.progress import Progress
from stratckpt.storage.location import Location, locate

DEFAULTS = Reading()
UNCHANGED = Degrees()
UNEDITED = Edits()
SILENT = Progress()


def locate_all(paths: StrPath | Sequence[StrPath]) -> list[Location]:
    if not paths:
        raise StratckptError("no paths were given")
    return (
        [locate(paths)] if isinstance(paths, str | PathLike) else [locate(path) for path in paths]
    )
