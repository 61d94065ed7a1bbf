"""Finding and reading strategy files, whatever their encoding."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from stratckpt.core.names import natural_order
from stratckpt.errors import StratckptError, warn
from stratckpt.storage.documents import STANDARD_STREAM, WrongKindError, read_document
from stratckpt.strategy import json, protobuf
from stratckpt.strategy.files import GroupFile, StrategyFile
from stratckpt.strategy.model import Strategy
from stratckpt.weights.kinds import HEAD_BYTES, Kind, kind_of, kind_of_file

STRATEGY_FOLDER = "strategy"
_DECODERS: dict[Kind, Callable[[bytes, Path], StrategyFile | GroupFile]] = {
    Kind.STRATEGY: protobuf.decode_strategy,
    Kind.GROUPS: protobuf.decode_groups,
    Kind.JSON: json.decode,
}


class DescriptionReader:
    """Reads strategy and group files, and parses equal bytes once: a stage's ranks repeat them."""

    def __init__(self) -> None:
        self._parsed: dict[bytes, StrategyFile | GroupFile] = {}

    def read(self, path: Path) -> StrategyFile | GroupFile:
        if path.is_file():
            _refuse_weights(kind_of_file(path), path)  # Before reading gigabytes.
        return self.decode(read_document(path), path)

    def decode(self, data: bytes, path: Path) -> StrategyFile | GroupFile:
        if data not in self._parsed:
            kind = kind_of(data[:HEAD_BYTES], path)
            _refuse_weights(kind, path)
            self._parsed[data] = _DECODERS[kind](data, path)
        return replace(self._parsed[data], path=path)

    def read_strategy(self, path: Path) -> StrategyFile:
        file = self.read(path)
        if isinstance(file, GroupFile):
            raise WrongKindError(
                "this is a communication-group file, not a strategy file",
                where=path,
                hint="strategy files are usually named ckpt_strategy_rank_N.ckpt",
            )
        return file


def load_strategy(*paths: Path, replacing: Path | None = None) -> Strategy:
    """The strategy in some files, folders of per-rank files, or runs.

    A merged file that is being replaced has no say, since it may be an earlier launch's.
    """
    reader = DescriptionReader()
    files: list[StrategyFile] = []
    for path in paths:
        is_folder = path != STANDARD_STREAM and path.is_dir()
        files += _read_folder(path, reader) if is_folder else [reader.read_strategy(path)]
    if replacing:
        files = [
            f for f in files if not (f.is_merged and f.path.resolve() == replacing.resolve())
        ] or files
    return Strategy.of(paths[0], files)


def strategy_paths(folder: Path) -> list[Path]:
    """The files in a folder, or in a run's strategy folder, that may be strategies."""
    if (folder / STRATEGY_FOLDER).is_dir():
        folder /= STRATEGY_FOLDER
    return files_in(folder, (".ckpt", ".json"))


def files_in(folder: Path, suffixes: Iterable[str]) -> list[Path]:
    """In natural order, without hidden files such as macOS's `._` twins."""
    found = (
        path
        for path in folder.iterdir()
        if path.suffix.lower() in suffixes and not path.name.startswith(".") and not path.is_dir()
    )
    return sorted(found, key=lambda path: natural_order(path.name))


def _read_folder(folder: Path, reader: DescriptionReader) -> Iterator[StrategyFile]:
    found = False
    for path in strategy_paths(folder):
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


def _refuse_weights(kind: Kind, path: Path) -> None:
    if kind.holds_weights:
        raise WrongKindError(
            f"this is {kind.value}, not a strategy file",
            where=path,
            hint="strategy files are in a run's strategy/ folder",
        )
