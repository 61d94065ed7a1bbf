"""What there is to check at a path: runs, jobs' YAMLs and strategy files, and loose files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from stratckpt.errors import StratckptError
from stratckpt.forms.registry import FORMS, is_run
from stratckpt.options import YAML_SUFFIXES, Reading
from stratckpt.storage.listing import files_in, folders_in
from stratckpt.storage.location import STANDARD_STREAM, Location
from stratckpt.strategy.loading import STRATEGY_FOLDER
from stratckpt.weights.files import SUFFIXES

_CANDIDATES = (*SUFFIXES, ".json", ".pb")
_LARGEST_FOUND_YAML = 1 << 20
_RANK_OR_STAGE = re.compile(r"(?:rank|stage|^)_?[0-9]+(?=$|[^0-9a-z])|(?<=strategy_)[0-9]+$", re.I)
_TOP_LEVEL_KEY = re.compile(r"^([a-z_]+) *:", re.MULTILINE)
_KEYS_OF_JOBS = (
    {"parallel_config", "model"},
    {"parallel_config", "base_config"},
    {"parallelism", "training"},
)


@dataclass(frozen=True)
class RunFolder:
    path: Location


@dataclass(frozen=True)
class Yaml:
    path: Location


@dataclass(frozen=True)
class Files:
    """One file, or those that the ranks of one job saved."""

    paths: tuple[Location, ...]
    folder: Location | None = None
    """Where they were found, unless the user named them."""


Found = RunFolder | Yaml | Files


def discover(paths: Sequence[Location], reading: Reading) -> list[Found]:
    found: list[Found] = []
    named = []
    for path in dict.fromkeys(paths):
        if path != STANDARD_STREAM:
            path.status()  # A path that is missing is the caller's mistake, and not a finding.
        if path.is_dir():
            if not (within := list(_walk(path, reading, frozenset()))):
                hint = "give runs, YAMLs, strategy, group or weight files, or folders of them"
                raise StratckptError("nothing to validate in this folder", where=path, hint=hint)
            found += within
        elif path.suffix in YAML_SUFFIXES:
            found.append(Yaml(path))
        elif any(form.is_index(path) for form in FORMS):
            found.append(RunFolder(path.parent))
        else:
            named.append(path)
    return list(dict.fromkeys([*found, *map(Files, by_job(named))]))


def by_job(files: Iterable[Location]) -> list[tuple[Location, ...]]:
    """Group files by job. Names that differ only in a rank's or a stage's number go together."""
    jobs: dict[tuple[Location, str], list[Location]] = defaultdict(list)
    for path in files:
        masked, count = _RANK_OR_STAGE.subn("*", path.stem)
        jobs[path.parent, masked if count else path.name].append(path)
    return list(map(tuple, jobs.values()))


def _walk(folder: Location, reading: Reading, above: frozenset[Location]) -> Iterator[Found]:
    if folder.resolve() in above:
        return
    files = files_in(folder, _CANDIDATES)
    folders = folders_in(folder)
    if is_run(folder, reading):
        yield RunFolder(folder)
        # Its own strategy is checked with it, and the rest may be anything, such as logs.
        files = [path for path in files if "strategy" in path.name]
        folders = [p for p in folders if "strategy" in p.name and p.name != STRATEGY_FOLDER]
    yield from map(Yaml, filter(_looks_like_a_job, files_in(folder, YAML_SUFFIXES)))
    is_one_job = folder.name == STRATEGY_FOLDER and files
    yield from (Files(job, folder) for job in ([tuple(files)] if is_one_job else by_job(files)))
    for child in folders:
        yield from _walk(child, reading, above | {folder.resolve()})


def _looks_like_a_job(path: Location) -> bool:
    """Whether a YAML's text has a job's keys.

    It is not parsed, so a job with a syntax error is found, and other YAML is left alone.
    """
    data = path.read(_LARGEST_FOUND_YAML) if path.is_file() else None
    keys = set(_TOP_LEVEL_KEY.findall((data or b"").decode("utf-8-sig", "replace")))
    return any(wanted <= keys for wanted in _KEYS_OF_JOBS)
