"""Weight files, between .ckpt and safetensors. Each keeps its tensors, sliced or not."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core.layout import Layout
from stratckpt.errors import StratckptError, warn
from stratckpt.findings import WrongKindError
from stratckpt.forms.parts import open_file
from stratckpt.forms.saves import META_FILE
from stratckpt.options import Reading
from stratckpt.planning.plan import Contents, Entry, OutputFile, Plan, Task, note_strings
from stratckpt.results import Written
from stratckpt.storage.documents import parse_json, read_document
from stratckpt.storage.listing import files_under
from stratckpt.storage.location import Location, locate
from stratckpt.strategy.loading import STRATEGY_FOLDER
from stratckpt.text import counted, some
from stratckpt.weights.files import SUFFIXES, WeightIndexer
from stratckpt.weights.index import WeightFile, WeightFormat
from stratckpt.weights.kinds import kind_of_file
from stratckpt.weights.safetensors import REDUNDANCY_KEY
from stratckpt.workflows.convert.naming import renamed
from stratckpt.writing.folder import OutputFolder
from stratckpt.writing.output import LooseFiles
from stratckpt.writing.provenance import with_record
from stratckpt.writing.sequence import Execution, write


@dataclass(frozen=True)
class Rewriter:
    format: WeightFormat
    reading: Reading
    force: bool
    execution: Execution

    def file(self, path: Location, output: Location) -> Written:
        source, plan = self._plan(path, {path: str(output)}, {})
        files = LooseFiles(plan, force=self.force)
        write(source, plan, plan.tasks, files, self.reading, self.execution)
        return _written(source, plan, locate)

    def folder(self, path: Location, output: Location) -> Written:
        """The same tree. A run's strategies and meta.json come along, so that it stays a run."""
        weights, documents, skipped = [], {}, []
        for file in files_under(path):
            if file.name == META_FILE:
                documents[file.relative_to(path)] = _renamed_meta(file, self.format)
            elif file.suffix in SUFFIXES and _is_weights(file):
                weights.append(file)
            elif file.parent.name == STRATEGY_FOLDER:
                documents[file.relative_to(path)] = read_document(file)
            else:
                skipped.append(file.relative_to(path))
        if not weights:
            raise StratckptError("no weight files in this folder", where=path)
        source, plan = self._plan(path, renamed(weights, f".{self.format}", path), documents)
        if skipped:
            warn(f"leaving out {counted(len(skipped), 'file')} without weights: {some(skipped)}")
        options = {"form": self.format}
        about = {"source": str(path.absolute()), "options": options, "known": source.recorded}
        folder = OutputFolder(
            output, source, plan, plan.tasks, about=about, reading=self.reading, force=self.force
        )
        write(source, plan, plan.tasks, folder, self.reading, self.execution)
        return _written(source, plan, output.__truediv__)

    def _plan(
        self, path: Location, names: Mapping[Location, str], documents: Mapping[str, bytes]
    ) -> tuple[Checkpoint, Plan]:
        """The files have no tensors in common, so each is a stage of its own."""
        files = WeightIndexer().all(list(names))
        source = Checkpoint(path, "files", {file: n for n, file in enumerate(files)}, {})
        source = with_record(source, verify=self.reading.verify)
        for problem in source.problems:
            raise problem.error()
        note_strings({name for file in files for name in file.index.strings}, self.format)
        notes = {item for file in files for item in file.index.metadata.items()}
        lost = sorted({key for key, _ in notes - {("format", "ms"), (REDUNDANCY_KEY, "False")}})
        if lost and self.format == "ckpt":
            warn(f"a .ckpt has no place for the metadata {some(lost)}; left out")
        outputs = (OutputFile(names[file.path], self._contents(file)) for file in files)
        return source, Plan(
            [Task(n, (file,), stage=n) for n, file in enumerate(outputs)], documents
        )

    def _contents(self, file: WeightFile) -> Contents:
        index, tensors = file.index, open_file(file).tensors.values()
        entries = [Entry(tensor, Layout.replicated(len(tensor.shape))) for tensor in tensors]
        checksummed = index.checksum is not None
        return Contents(self.format, entries, index.strings, index.metadata, checksummed)


def _written(source: Checkpoint, plan: Plan, path_of: Callable[[str], Location]) -> Written:
    paths = tuple(path_of(name).public for name in plan.weight_names)
    tensors = counted(sum(len(file.index.tensors) for file in source.files), "tensor")
    return Written(paths, sum(task.size for task in plan.tasks), tensors)


def _is_weights(path: Location) -> bool:
    try:
        return kind_of_file(path).holds_weights
    except WrongKindError:
        if path.parent.name == STRATEGY_FOLDER:
            return False
        raise


def _renamed_meta(path: Location, file_format: WeightFormat) -> bytes:
    meta = parse_json(read_document(path), path)
    if isinstance(meta, dict) and isinstance(name := meta.get("last_ckpt_file"), str):
        meta["last_ckpt_file"] = f"{name.rpartition('.')[0]}.{file_format}"
    return json.dumps(meta, separators=(",", ":")).encode()
