"""Finding and reading strategy files, whatever their encoding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from stratckpt.errors import StratckptError, warn
from stratckpt.findings import FormatError, WrongKindError
from stratckpt.storage.documents import read_document
from stratckpt.storage.listing import each, files_in
from stratckpt.storage.location import STANDARD_STREAM, Location
from stratckpt.strategy import json, protobuf
from stratckpt.strategy.files import GroupFile, StrategyFile
from stratckpt.strategy.model import Strategy
from stratckpt.weights.kinds import HEAD_BYTES, FileKind, kind_of, kind_of_file

STRATEGY_FOLDER = "strategy"
_SURELY_SMALL_BYTES = 1 << 20
_DECODERS: dict[FileKind, Callable[[bytes, Location], StrategyFile | GroupFile]] = {
    FileKind.STRATEGY: protobuf.decode_strategy,
    FileKind.GROUPS: protobuf.decode_groups,
    FileKind.JSON: json.decode,
}


class StrategyReader:
    """Reads strategy and group files, and parses equal bytes once: a stage's ranks repeat them."""

    def __init__(self) -> None:
        self._parsed: dict[bytes, StrategyFile | GroupFile] = {}
        self._fetched: dict[Location, StrategyFile | GroupFile] = {}

    def read(self, path: Location) -> StrategyFile | GroupFile:
        if file := self._fetched.pop(path, None):
            return file
        if path.is_file() and path.status().size > _SURELY_SMALL_BYTES:
            _refuse_weights(kind_of_file(path), path)  # Before reading gigabytes.
        return self.decode(read_document(path), path)

    def fetch(self, paths: Sequence[Location]) -> None:
        """Read many remote files at once. A file that fails is tried again by `read`."""

        def fetch_one(path: Location) -> None:
            with suppress(FormatError):
                self._fetched[path] = self.read(path)

        if paths and paths[0].store.is_remote:
            each(fetch_one, paths, paths[0])

    def decode(self, data: bytes, path: Location) -> StrategyFile | GroupFile:
        if data not in self._parsed:
            kind = kind_of(data[:HEAD_BYTES], path)
            _refuse_weights(kind, path)
            self._parsed.setdefault(data, _DECODERS[kind](data, path))
        return replace(self._parsed[data], path=path)

    def read_strategy(self, path: Location) -> StrategyFile:
        file = self.read(path)
        if isinstance(file, GroupFile):
            raise WrongKindError(
                "this is a communication-group file, not a strategy file",
                where=path,
                hint="strategy files are usually named ckpt_strategy_rank_N.ckpt",
            )
        return file


def load_strategy(*paths: Location, replacing: Location | None = None) -> Strategy:
    """The strategy in some files, folders of per-rank files, or runs.

    A merged file that is being replaced has no say, since it may be an earlier launch's.
    """
    reader = StrategyReader()
    files: list[StrategyFile] = []
    for path in paths:
        is_folder = path != STANDARD_STREAM and path.is_dir()
        files += _read_folder(path, reader) if is_folder else [reader.read_strategy(path)]
    if replacing:
        files = [
            f for f in files if not (f.is_merged and f.path.resolve() == replacing.resolve())
        ] or files
    return Strategy.of(paths[0], files)


def strategy_paths(folder: Location) -> list[Location]:
    """The files in a folder, or in a run's strategy folder, that may be strategies."""
    if (folder / STRATEGY_FOLDER).is_dir():
        folder /= STRATEGY_FOLDER
    return files_in(folder, (".ckpt", ".json"))


def _read_folder(folder: Location, reader: StrategyReader) -> Iterator[StrategyFile]:
    found = False
    paths = strategy_paths(folder)
    reader.fetch(paths)
    for path in paths:
        try:
            yield reader.read_strategy(path)
            found = True
        except WrongKindError as error:
            if "strategy" in path.name:
                raise
            warn(f"skipping {path}: {error.message}")
    if not found:
        raise StratckptError(
            "no strategy files in this folder",
            where=folder,
            hint="give a strategy file, a folder of them, or a run that has strategy/",
        )


def _refuse_weights(kind: FileKind, path: Location) -> None:
    if kind.holds_weights:
        raise WrongKindError(
            f"this is {kind.value}, not a strategy file",
            where=path,
            hint="strategy files are in a run's strategy/ folder",
        )
