"""The mark that `reshard` leaves on an output until every file of it is there."""

from pathlib import Path

from stratckpt.findings import Fault, Problem
from stratckpt.storage.documents import read_json
from stratckpt.text import counted, some

STATE_FOLDER = ".stratckpt"
MANIFEST = "unfinished.json"
_DEEPEST_FOLDER = 2  # checkpoint/iteration_N


def unwritten_files(root: Path) -> list[str]:
    """What the output at `root` lacks. Nodes' own folders, copied together, lack nothing."""
    manifest = root / STATE_FOLDER / MANIFEST
    if not manifest.is_file():
        return []
    return [name for name in read_json(manifest, "unfinished") if not (root / name).exists()]


def unfinished_problem(folder: Path) -> Problem | None:
    """For an output that is being written, or a folder in one."""
    folder = folder.resolve()
    for root in (folder, *folder.parents[:_DEEPEST_FOLDER]):
        if absent := [name for name in unwritten_files(root) if folder in (root / name).parents]:
            return Problem(
                f"this is the output of an unfinished reshard, which lacks "
                f"{counted(len(absent), 'file')}: {some(absent, 1)}",
                folder,
                hint="run that reshard command again, and it will carry on",
                fault=Fault.UNFINISHED,
            )
    return None
