"""Weight files, between .ckpt and safetensors. Each keeps its tensors, sliced or not."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core.layout import Layout
from stratckpt.errors import StratckptError, warn
from stratckpt.findings import WrongKindError
from stratckpt.forms.checking import no_tensors
from stratckpt.forms.registry import with_suffix
from stratckpt.forms.side_files import read_small
from stratckpt.options import JOB_FILE, Reading
from stratckpt.planning.plan import Contents, Entry, OutputFile, Plan, Task, note_strings
from stratckpt.record.provenance import with_record
from stratckpt.results.written import Written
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
        """The same tree. Its small files come along, and its indexes follow the new names."""
        suffix, found = f".{self.format}", list(files_under(path))
        weights = [file for file in found if file.suffix in SUFFIXES and _is_weights(file)]
        if not weights:
            raise StratckptError("no weight files in this folder", where=path)
        others = sorted(set(found).difference(weights))
        indexes = {file: data for file in others if (data := with_suffix(file, suffix))}
        # Strategies go first, as a run is useless without them.
        others.sort(key=lambda file: file.parent.name != STRATEGY_FOLDER)
        carried = read_small(file for file in others if file not in indexes) | indexes
        documents = {file.relative_to(path): data for file, data in carried.items()}
        source, plan = self._plan(path, renamed(weights, suffix, path), documents)
        if skipped := [file.relative_to(path) for file in others if file not in carried]:
            warn(f"leaving out {counted(len(skipped), 'large file')}, not weights: {some(skipped)}")
        if JOB_FILE in documents:
            warn(f"{JOB_FILE} is copied as it is: change its load path and load_ckpt_format")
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
        if not any(file.index.tensors or file.index.strings for file in files):
            raise no_tensors(path).error()
        if self.format == "ckpt":
            files = _without_empty(files)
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
        index, tensors = file.index, Checkpoint.of_file(file).tensors.values()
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


def _without_empty(files: Sequence[WeightFile]) -> list[WeightFile]:
    """A .ckpt without tensors has no bytes, and MindSpore takes that for a failed save."""
    if empty := [file for file in files if not (file.index.tensors or file.index.strings)]:
        warn(f"leaving out {some([str(file.path) for file in empty])}: a .ckpt cannot be empty")
    return [file for file in files if file not in empty]
