"""What there is to check at a path: runs, jobs' strategy files, and loose files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from stratckpt.errors import StratckptError
from stratckpt.forms import parts
from stratckpt.forms.checkpoint2 import Checkpoint2
from stratckpt.forms.checkpoint2 import files as checkpoint2
from stratckpt.forms.saves import rank_folders, weights_folder
from stratckpt.storage.listing import files_in, folders_in
from stratckpt.storage.location import STANDARD_STREAM, Location
from stratckpt.strategy.loading import STRATEGY_FOLDER
from stratckpt.weights.files import SUFFIXES
from stratckpt.writing.provenance import unwritten_files

_CANDIDATES = (*SUFFIXES, ".json", ".pb")
_RUN_DOCUMENTS = (checkpoint2.METADATA, checkpoint2.COMMON, checkpoint2.LATEST)
_RANK_OR_STAGE = re.compile(r"(?:rank|stage|^)_?[0-9]+(?=$|[^0-9a-z])|(?<=strategy_)[0-9]+$", re.I)


@dataclass(frozen=True)
class Run:
    path: Location


@dataclass(frozen=True)
class Files:
    """One file, or those that the ranks of one job saved."""

    paths: tuple[Location, ...]
    folder: Location | None = None
    """Where they were found, unless the user named them."""


def discover(paths: Sequence[Location]) -> list[Run | Files]:
    found: list[Run | Files] = []
    named = []
    for path in dict.fromkeys(paths):
        if path != STANDARD_STREAM:
            path.status()  # A path that is missing is the caller's mistake, and not a finding.
        if path.is_dir():
            if not (within := list(_walk(path, frozenset()))):
                hint = "give strategy, group or weight files, folders that have them, or runs"
                raise StratckptError("nothing to validate in this folder", where=path, hint=hint)
            found += within
        elif _describes_a_run(path):
            found.append(Run(path.parent))
        else:
            named.append(path)
    return list(dict.fromkeys([*found, *map(Files, _by_job(named))]))


def _walk(folder: Location, above: frozenset[Location]) -> Iterator[Run | Files]:
    if folder.resolve() in above:
        return
    files = files_in(folder, _CANDIDATES)
    folders = folders_in(folder)
    if _is_run(folder):
        yield Run(folder)
        # Its own strategy is checked with it, and the rest may be anything, such as logs.
        files = [path for path in files if "strategy" in path.name]
        folders = [p for p in folders if "strategy" in p.name and p.name != STRATEGY_FOLDER]
    is_one_job = folder.name == STRATEGY_FOLDER and files
    yield from (Files(job, folder) for job in ([tuple(files)] if is_one_job else _by_job(files)))
    for child in folders:
        yield from _walk(child, above | {folder.resolve()})


def _is_run(folder: Location) -> bool:
    if weights := weights_folder(folder):
        has_files = any(files_in(rank, SUFFIXES) for rank in rank_folders(weights).values())
        if has_files or (folder / STRATEGY_FOLDER).is_dir():
            return True
    return bool(
        parts.part_index(folder) or Checkpoint2().recognises(folder) or unwritten_files(folder)
    )


def _describes_a_run(file: Location) -> bool:
    is_checkpoint2 = file.name in _RUN_DOCUMENTS and Checkpoint2().recognises(file.parent)
    return is_checkpoint2 or parts.part_index(file.parent) == file


def _by_job(files: Iterable[Location]) -> list[tuple[Location, ...]]:
    """Names that differ only in a rank's or a stage's number belong together."""
    jobs: dict[tuple[Location, str], list[Location]] = defaultdict(list)
    for path in files:
        masked, count = _RANK_OR_STAGE.subn("*", path.stem)
        jobs[path.parent, masked if count else path.name].append(path)
    return list(map(tuple, jobs.values()))
