"""The files of an output folder that a loader sees, and their record.

Nothing is taken to be there because a write of it returned: the store is asked, afresh.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import PurePosixPath

from stratckpt.options import JOB_FILE
from stratckpt.planning.plan import Plan, Task
from stratckpt.record.model import (
    RECORD_FOLDER,
    WHOLE_RECORD,
    DamagedNotesError,
    FileSums,
    Record,
    read_parts,
)
from stratckpt.storage.listing import each, existing_in, files_in, statuses
from stratckpt.storage.location import Location
from stratckpt.storage.store import not_stored
from stratckpt.weights.files import WeightIndexer
from stratckpt.writing.documents import last_documents, save_documents
from stratckpt.writing.edited import is_edited, keep_copies, require_job_unedited


class Tree:
    def __init__(
        self, root: Location, plan: Plan, via: Location, inputs: Collection[Location]
    ) -> None:
        """Drafts of documents go in the folder `via`. None of `inputs` is ever removed."""
        self.records = root / RECORD_FOLDER
        self.whole_record = self.records / WHOLE_RECORD
        self._root = root
        self._plan = plan
        self._via = via
        self._inputs = inputs
        self._last = frozenset(last_documents(plan))

    @cached_property
    def required(self) -> list[str]:
        """The files without which the output cannot be read."""
        documents = self._plan.documents.keys() - self._plan.closing.keys() - self._last
        return [*self._plan.weight_names, *sorted(documents)]

    def is_empty(self) -> bool:
        """Whether none of the plan's files is there."""
        return not existing_in(self._root, [*self._plan.weight_names, *self._plan.documents])

    def open(self) -> None:
        """Write what makes a loader fail on a part of the output."""
        if not self.whole_record.exists():  # Version 2 wrote job.yaml first.
            self._remove_files([name for name in self._last if (self._root / name).exists()])
        # MindFormers counts the rank folders, so it would take the first few for a smaller run.
        for folder in dict.fromkeys(name.rpartition("/")[0] for name in self._plan.weight_names):
            self._root.store.make_folder(self._root.path / folder)
        self._save(self._plan.opening.keys() - self._last)
        self.sync(self._plan.opening.keys() - self._last)

    def save_record(self, path: Location, record: Record) -> None:
        """Write a record, or a part of one. An output of documents alone has none."""
        if self._plan.tasks:
            path.write(record.encoded(), via=self._via)

    def lacking(self, sums: Mapping[str, FileSums], required: Collection[Task]) -> list[Task]:
        """The tasks that have a file missing, or of another size. Raises if one is `required`."""
        files = [(task, file) for task in self._plan.tasks for file in task.files]
        found = statuses([self._root / file.name for _, file in files])
        required, tasks = set(required), dict[Task, None]()
        for (task, file), status in zip(files, found, strict=True):
            size = sums[file.name].size if file.name in sums else file.size
            if status is None or status.size != size:
                if task in required:
                    raise not_stored(self._root / file.name, size, status)
                tasks[task] = None
        return list(tasks)

    def conclude(self, record: Record, parts: Collection[Location]) -> None:
        """With all the weights there, write the closing documents, the record and job.yaml."""
        closing, last = self._plan.closing.keys() - self._last, self._last
        self._save_and_see(self._unseen(self._plan.documents.keys() - closing - last))
        self._save_and_see(closing)
        if self.whole_record in parts and (self._root / JOB_FILE).exists():  # Ranks were mended.
            written = self._editable()
            if JOB_FILE not in written or is_edited(self._root, JOB_FILE, written):
                last, record = last - {JOB_FILE}, replace(record, editable=written)
        # A --force that was killed at once leaves finished files without their receipts.
        unlisted = [name for name in self._plan.weight_names if name not in record.files]
        found = map(FileSums.read, WeightIndexer().all([self._root / name for name in unlisted]))
        files = {**record.files, **dict(zip(unlisted, found, strict=True))}
        self.save_record(self.whole_record, replace(record, files=files))
        each(Location.remove, [part for part in parts if part != self.whole_record], self._root)
        self.sync([f"{RECORD_FOLDER}/{WHOLE_RECORD}"] if self._plan.tasks else ())
        self._save_and_see(last)

    def require_job_unedited(self) -> None:
        require_job_unedited(self._root, self._plan, self._editable())

    def remove(self, names: Collection[str]) -> None:
        """Remove an output: first what may be edited, then the record that can tell, then all."""
        editable = {JOB_FILE, *self._editable()}
        self._remove_files([name for name in names if name in editable])
        each(Location.remove, files_in(self.records, (".json",)), self._root)
        self._remove_files([name for name in names if name not in editable])
        self.remove_folders([*names, f"{RECORD_FOLDER}/{WHOLE_RECORD}"])

    def remove_folders(self, names: Collection[str]) -> None:
        """Remove the folders that these files would be in, if they are empty."""
        folders = {folder for name in names for folder in PurePosixPath(name).parents[:-1]}
        real = self._root.resolve()
        for folder in sorted(folders, reverse=True):
            if (self._root / folder).resolve() == real / folder:  # Links stay.
                (self._root / folder).remove()

    def sync(self, names: Iterable[str]) -> None:
        """Make these files' names survive a power cut."""
        folders: set[str] = set()
        for name in names:
            while name and (name := name.rpartition("/")[0]) not in folders:
                folders.add(name)
        for folder in folders:
            self._root.store.sync_folder(self._root.path / folder)

    def _remove_files(self, names: Collection[str]) -> None:
        if names := [name for name in names if (self._root / name).resolve() not in self._read]:
            keep_copies(self._root, names, self._plan, self._editable())
            each(Location.remove, [self._root / name for name in names], self._root)

    def _editable(self) -> Mapping[str, int]:
        """The checksums of editable documents, in the record that is there now."""
        with suppress(DamagedNotesError):
            if parts := list(read_parts(self.records).values()):
                return Record.joined(parts).editable
        return {}

    def _save(self, names: Collection[str]) -> None:
        """Write documents in the plan's order, which may matter to a reader that comes early."""
        documents = {name: data for name, data in self._plan.documents.items() if name in names}
        save_documents(self._root, documents, self._via)

    def _save_and_see(self, names: Collection[str]) -> None:
        self._save(names)
        self.sync(names)
        for name in self._unseen(names):
            path = self._root / name
            raise not_stored(path, len(self._plan.documents[name]), path.store.status(path.path))

    def _unseen(self, names: Collection[str]) -> set[str]:
        """Those documents that the store does not have at their sizes."""
        found = zip(names, statuses([self._root / name for name in names]), strict=True)
        return {n for n, has in found if not has or has.size != len(self._plan.documents[n])}

    @cached_property
    def _read(self) -> set[Location]:
        return {path.resolve() for path in self._inputs}
