"""`convert`: the same content in another encoding."""

import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import orjson

from stratckpt.checkpoint.outline import Outline
from stratckpt.checkpoint.verification import require_checksums
from stratckpt.checkpoint.workers import Workers
from stratckpt.core import names
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import LayoutError
from stratckpt.errors import StratckptError, warn
from stratckpt.forms.parts import open_file
from stratckpt.forms.saves import META_FILE
from stratckpt.planning.plan import Contents, Entry, OutputFile, note_strings
from stratckpt.progress import Progress
from stratckpt.results import Written
from stratckpt.storage.documents import STANDARD_STREAM, WrongKindError, parse_json, read_document
from stratckpt.storage.saving import require_disjoint, require_writable, save_document
from stratckpt.strategy.encoding import Encoding, encode, encoding_for
from stratckpt.strategy.files import GroupFile, Parameter, StrategyFile
from stratckpt.strategy.loading import STRATEGY_FOLDER, DescriptionReader, strategy_paths
from stratckpt.strategy.spec import LayoutSpec
from stratckpt.text import counted, some
from stratckpt.weights.files import SUFFIXES, WeightIndexer, weight_format_for
from stratckpt.weights.index import WeightFile, WeightFormat
from stratckpt.weights.kinds import HEAD_BYTES, Kind, kind_of, kind_of_file
from stratckpt.weights.safetensors import REDUNDANCY_KEY
from stratckpt.writing.single import Job, write_single_files
from stratckpt.writing.unfinished import unfinished_problem


@dataclass(frozen=True)
class Converter:
    asked: str | None
    """The encoding, where the output's suffix does not say."""
    shapes_from: Path | None
    pretty: bool
    verify: bool
    force: bool
    workers: Workers
    progress: Progress

    def convert(self, source: Path, output: Path) -> Written:
        if source == STANDARD_STREAM:
            return self._convert_stream(output)
        if source.is_dir():
            return self._convert_folder(source, output)
        require_writable(output, force=self.force, sources=[source])
        kind = kind_of_file(source) if source.is_file() else None
        if kind and kind.holds_weights:
            other: WeightFormat = "ckpt" if kind is Kind.SAFETENSORS else "safetensors"
            return self._weights({source: output}, weight_format_for(output, self.asked, other))
        return self._description(read_document(source), source, output)

    def _convert_stream(self, output: Path) -> Written:
        """Weights are read by offset, so a pipe goes through a file."""
        with tempfile.TemporaryDirectory() as folder:
            spooled = Path(folder) / "standard input"
            with spooled.open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
            try:
                return self.convert(spooled, output)
            except StratckptError as error:
                error.where = error.where.replace(str(spooled), spooled.name)
                raise

    def _description(self, data: bytes, source: Path, output: Path) -> Written:
        other: Encoding = "protobuf" if kind_of(data[:HEAD_BYTES], source) is Kind.JSON else "json"
        encoding = encoding_for(output, self.asked, other)
        file = DescriptionReader().decode(data, source)
        encoded = self._encode(file, encoding, self._outline())
        save_document(output, encoded)
        if isinstance(file, GroupFile):
            return Written((output,), len(encoded), counted(len(file.groups), "group"))
        return Written((output,), len(encoded), file.summary)

    def _outline(self) -> Outline | None:
        return Outline.read(self.shapes_from) if self.shapes_from else None

    def _encode(
        self, file: StrategyFile | GroupFile, encoding: Encoding, shapes: Outline | None
    ) -> bytes:
        if shapes and isinstance(file, StrategyFile):
            file = with_shapes(file, shapes)
        return encode(file, encoding, pretty=self.pretty)

    def _convert_folder(self, source: Path, output: Path) -> Written:
        if self.asked is None or output == STANDARD_STREAM:
            raise StratckptError(
                "a folder converts to a folder, in the encoding that --as names",
                where=source,
                hint="--as safetensors or ckpt converts weights; json or protobuf, strategies",
            )
        require_disjoint([source], [output], output)
        if self.asked in ("json", "protobuf"):
            return self._strategy_folder(
                source, output, "json" if self.asked == "json" else "protobuf"
            )
        if problem := unfinished_problem(source):
            raise problem.error()
        return self._weight_folder(source, output, weight_format_for(Path(), self.asked, "ckpt"))

    def _strategy_folder(self, source: Path, output: Path, encoding: Encoding) -> Written:
        reader, shapes = DescriptionReader(), self._outline()
        paths = _renamed(strategy_paths(source), ".json" if encoding == "json" else ".ckpt", output)
        if not paths:
            raise StratckptError("no strategy files in this folder", where=source)
        with warnings.catch_warnings(record=True) as caught:  # Ranks repeat each other's losses.
            warnings.simplefilter("always")
            encoded = {
                to: self._encode(reader.read(at), encoding, shapes) for at, to in paths.items()
            }
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            warn(message)
        self._save(encoded)
        total = sum(map(len, encoded.values()))
        return Written(tuple(encoded), total, counted(len(encoded), "strategy file"))

    def _weight_folder(self, source: Path, output: Path, file_format: WeightFormat) -> Written:
        """The same tree. A run's strategies and meta.json come along, so that it stays a run."""
        weights, documents, skipped = [], {}, []
        for path in _files_under(source):
            if path.name == META_FILE:
                documents[output / path.relative_to(source)] = _renamed_meta(path, file_format)
            elif path.suffix.lower() in SUFFIXES and _is_weights(path):
                weights.append(path)
            elif path.parent.name == STRATEGY_FOLDER:
                documents[output / path.relative_to(source)] = read_document(path)
            else:
                skipped.append(str(path.relative_to(source)))
        if not weights:
            raise StratckptError("no weight files in this folder", where=source)
        paths = _renamed(weights, f".{file_format}", output, source)
        for path in (*paths.values(), *documents):
            require_writable(path, force=self.force, sources=[])
        if skipped:
            warn(f"leaving out {counted(len(skipped), 'file')} without weights: {some(skipped)}")
        written = self._weights(paths, file_format)
        self._save(documents)
        return written

    def _weights(self, paths: dict[Path, Path], file_format: WeightFormat) -> Written:
        indexer = WeightIndexer()
        files = {indexer(source): output for source, output in paths.items()}
        jobs = [_whole_file(file, file_format, output) for file, output in files.items()]
        note_strings({name for file in files for name in file.index.strings}, file_format)
        notes = {item for file in files for item in file.index.metadata.items()}
        lost = sorted({key for key, _ in notes - {("format", "ms"), (REDUNDANCY_KEY, "False")}})
        if lost and file_format == "ckpt":
            warn(f"a .ckpt has no place for the metadata {some(lost)}; left out")
        if self.verify:
            require_checksums(files, self.workers, self.progress)
        total = write_single_files(jobs, self.workers, self.progress)
        tensors = counted(sum(len(file.index.tensors) for file in files), "tensor")
        return Written(tuple(paths.values()), total, tensors)

    def _save(self, documents: dict[Path, bytes]) -> None:
        for path in documents:
            require_writable(path, force=self.force, sources=[])
        for path, data in documents.items():
            save_document(path, data)


def with_shapes(file: StrategyFile, source: Outline) -> StrategyFile:
    """With each `tensor_shape` as the compiler records it, and flattened maps nested again."""
    tensors = source.checkpoint.tensors if source.checkpoint else {}
    known = tensors.keys() | source.shapes.keys()

    def shaped(name: str, spec: LayoutSpec) -> LayoutSpec:
        name = name if name in known else names.parameter_of(name, known) or name
        if name not in known:
            return spec
        if name in tensors:
            shape, written = tensors[name].shape, None
        else:
            other = next(iter(source.strategy.parameters[name].values()))
            other = other.regrouped(spec.ndim) if other.ndim > spec.ndim else other
            shape, written = other.shape or (), other.tensor_shape if other.is_manual else None
        spec = spec.fitted(shape)
        if blocks := spec.layout.row_blocks:  # Each rank records its own block times their number.
            if file.rank is not None or written is None:
                rank = (file.rank or 0) % spec.devices
                block = spec.layout.without_optimizer_shards().box(shape, rank).shape[0]
                written = (block * len(blocks), *shape[1:])
            shape = written
        return replace(spec, tensor_shape=shape)

    parameters = []
    for written, (_, (name, spec)) in zip(file.parameters, file.staged_parameters(), strict=True):
        try:
            parameters.append(Parameter(written.name, shaped(name, spec)))
        except LayoutError as error:
            hint = "--shapes-from takes a run or a JSON strategy of the same model"
            raise StratckptError(f"{name}: {error.message}", where=file.path, hint=hint) from None
    return replace(file, parameters=tuple(parameters))


def _whole_file(file: WeightFile, file_format: WeightFormat, output: Path) -> Job:
    source, index = open_file(file), file.index
    entries = [Entry(t, Layout.replicated(len(t.shape))) for t in source.tensors.values()]
    contents = Contents(file_format, entries, index.strings, index.metadata, source.has_checksums)
    return source, OutputFile(str(output), contents)


def _is_weights(path: Path) -> bool:
    try:
        return kind_of_file(path).holds_weights
    except WrongKindError:
        if path.parent.name == STRATEGY_FOLDER:
            return False
        raise


def _files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Through links, since rank folders are often those, but not round in a circle."""
    if folder.resolve() in above:
        return
    for path in sorted(folder.iterdir(), key=lambda path: names.natural_order(path.name)):
        if not path.name.startswith("."):
            yield from _files_under(path, above | {folder.resolve()}) if path.is_dir() else [path]


def _renamed(
    paths: list[Path], suffix: str, output: Path, root: Path | None = None
) -> dict[Path, Path]:
    """Where each file goes. Raises if two would meet."""
    origins: dict[Path, Path] = {}
    for path in paths:
        target = output / path.relative_to(root or path.parent).with_suffix(suffix)
        if origins.setdefault(target, path) != path:
            raise StratckptError(
                f"it and {origins[target].name} would both become {target.name}",
                where=path,
                hint="convert one of them by name",
            )
    return {path: target for target, path in origins.items()}


def _renamed_meta(path: Path, file_format: WeightFormat) -> bytes:
    meta = parse_json(read_document(path), path)
    if isinstance(meta, dict) and isinstance(name := meta.get("last_ckpt_file"), str):
        meta["last_ckpt_file"] = f"{name.rpartition('.')[0]}.{file_format}"
    return orjson.dumps(meta)
