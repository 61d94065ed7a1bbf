"""Weight files, between .ckpt and safetensors. Each keeps its tensors, sliced or not."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from stratckpt.checkpoint.model import NOTES_KEY, Checkpoint
from stratckpt.core.layout import Layout
from stratckpt.errors import StratckptError, warn
from stratckpt.findings import WrongKindError
from stratckpt.forms.checking import no_tensors
from stratckpt.forms.registry import form_of, with_suffix
from stratckpt.forms.side_files import read_small
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job
from stratckpt.jobs.loading import OLD_LOAD_PATH, launch_keys
from stratckpt.options import JOB_FILE, Reading
from stratckpt.planning.documents import Document, Streamed
from stratckpt.planning.plan import Contents, Entry, OutputFile, Plan, Task, note_strings
from stratckpt.record.model import RECORD_FOLDER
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

_IMPLIED = {("format", "ms"), (REDUNDANCY_KEY, "False")}
_PIECE_BYTES = 4 << 20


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
        """Convert a tree.

        Its other files are copied, and its indexes and job name the new files.
        """
        suffix, found = f".{self.format}", list(files_under(path))
        weights = [file for file in found if file.suffix in SUFFIXES and _is_weights(file)]
        if not weights:
            raise StratckptError("no weight files in this folder", where=path)
        others = sorted(set(found).difference(weights))
        indexes = {file: data for file in others if (data := with_suffix(file, suffix))}
        # Strategies go first, as a run is useless without them.
        others.sort(key=lambda file: file.parent.name != STRATEGY_FOLDER)
        carried = read_small(file for file in others if file not in indexes) | indexes
        documents: dict[str, Document] = {
            file.relative_to(path): carried[file] if file in carried else _streamed(file)
            for file in others
            if file.is_file()
        }
        source, plan = self._plan(path, renamed(weights, suffix, path), documents)
        if JOB_FILE in documents and (job := self._job(path, output)):
            opening = {**documents, JOB_FILE: job.text.encode()}
            plan = replace(plan, opening=opening, advisory=[JOB_FILE])
        options = {"form": self.format}
        about = {"source": str(path.absolute()), "options": options, "known": source.recorded}
        folder = OutputFolder(
            output, source, plan, plan.tasks, about=about, reading=self.reading, force=self.force
        )
        write(source, plan, plan.tasks, folder, self.reading, self.execution)
        return _written(source, plan, output.__truediv__)

    def _job(self, path: Location, output: Location) -> Job | None:
        """The folder's job.yaml, made to load the output. None if it does not load the folder."""
        job, form = Job.read(path / JOB_FILE), form_of(path)
        if not (form and form.loading and job.load_path):
            return None
        loaded = locate(job.load_path).resolve()
        if loaded != form.load_path(path).resolve() and not (path / RECORD_FOLDER).is_dir():
            return None
        loading = replace(form.loading, file_format=self.format)
        folder = str(form.load_path(output).resolve())
        changes = {key: folder for key in (OLD_LOAD_PATH, keys.LOAD_PATH) if job.config.get(key)}
        if job.trainer == "graph":
            changes["load_ckpt_format"] = self.format
        return job.with_keys(changes | launch_keys(job.stated, loading))

    def _plan(
        self, path: Location, names: Mapping[Location, str], documents: Mapping[str, Document]
    ) -> tuple[Checkpoint, Plan]:
        """Plan the conversion.

        The files have no tensors in common, so each is a stage of its own.
        """
        files = WeightIndexer().all(list(names))
        source = Checkpoint(path, "files", {file: n for n, file in enumerate(files)}, {})
        source = with_record(source, verify=self.reading.verify)
        for problem in source.problems:
            raise problem.error()
        if not any(file.index.tensors or file.index.strings for file in files):
            raise no_tensors(path).error()
        if self.format == "ckpt":
            files = _without_empty(files)
        note_strings(
            {name for file in files for name in file.index.strings} - {NOTES_KEY}, self.format
        )
        notes = {item for file in files for item in file.index.metadata.items()}
        lost = sorted({key for key, _ in notes - _IMPLIED} - {NOTES_KEY})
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
        strings, metadata = dict(index.strings), dict(index.metadata)
        if notes := strings.pop(NOTES_KEY, None) or metadata.pop(NOTES_KEY, None):
            (strings if self.format == "ckpt" else metadata)[NOTES_KEY] = notes
        return Contents(self.format, entries, strings, metadata, checksummed)


def _written(source: Checkpoint, plan: Plan, path_of: Callable[[str], Location]) -> Written:
    paths = tuple(path_of(name).public for name in plan.weight_names)
    tensors = counted(sum(len(file.index.tensors) for file in source.files), "tensor")
    return Written(paths, sum(task.size for task in plan.tasks), tensors)


def _streamed(path: Location) -> Streamed:
    """A file that is too large to hold."""
    status = path.status()

    def pieces() -> Iterator[bytes]:
        with path.open(status) as source:
            for at in range(0, status.size, _PIECE_BYTES):
                yield bytes(source.read(at, min(_PIECE_BYTES, status.size - at)))

    return Streamed(status.size, pieces)


def _is_weights(path: Location) -> bool:
    try:
        return kind_of_file(path).holds_weights
    except WrongKindError:
        if path.parent.name == STRATEGY_FOLDER:
            return False
        raise


def _without_empty(files: Sequence[WeightFile]) -> list[WeightFile]:
    """Leave out empty files. Such a .ckpt has no bytes, which MindSpore takes for a failed save."""
    if empty := [file for file in files if not (file.index.tensors or file.index.strings)]:
        warn(f"leaving out {some([str(file.path) for file in empty])}: a .ckpt cannot be empty")
    return [file for file in files if file not in empty]
