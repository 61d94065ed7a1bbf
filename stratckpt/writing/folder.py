"""An output folder, which is one command's whole output or is marked as unfinished.

1. Claim the ranks, and begin a write or join the one that is under way.
2. Without an earlier output, mark the folder, and name each batch's files as they are finished.
   With one, drafts wait until all are finished. Then the old files go, and only then the new come.
3. Look in the store for every file, at its size. If this command's own are not there, fail.
4. Once all are there, write the closing documents, the record and job.yaml, in that order.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.options import JOB_FILE, Reading
from stratckpt.planning.plan import Plan, Task
from stratckpt.record.identity import digest
from stratckpt.record.model import (
    RECORD_FOLDER,
    WHOLE_RECORD,
    DamagedNotesError,
    FileSums,
    Record,
    read_parts,
)
from stratckpt.record.occupants import Occupants
from stratckpt.record.unfinished import unwritten_files
from stratckpt.storage.listing import each, existing, files_in, statuses
from stratckpt.storage.location import Location, noted_inputs
from stratckpt.storage.locks import Locks, locks_in
from stratckpt.storage.store import StoreError, not_stored
from stratckpt.text import numbered
from stratckpt.weights.files import WeightIndexer
from stratckpt.writing import second_release
from stratckpt.writing.documents import holds, last_documents, save_documents
from stratckpt.writing.edited import editable_crcs, is_edited, keep_copies, require_job_unedited
from stratckpt.writing.execute import Batch, Drafted
from stratckpt.writing.first_release import FirstRelease
from stratckpt.writing.identity import identity_of
from stratckpt.writing.journal import Journal, PendingWrite, Receipt
from stratckpt.writing.occupancy import Occupancy, require_apart
from stratckpt.writing.output import Preview
from stratckpt.writing.safety import require_unread


class OutputFolder:
    def __init__(
        self,
        root: Location,
        source: Checkpoint,
        plan: Plan,
        own: Sequence[Task],
        *,
        about: Mapping[str, Any],
        reading: Reading,
        occupants: Callable[[], Occupants] = Occupants,
        force: bool,
    ) -> None:
        """`own` are the tasks of this command, and `about` goes into the record."""
        self.root = root
        self._source = source
        self._plan = plan
        self._own = own
        self._about = about
        self._occupants = occupants
        self._force = force
        self._inputs = noted_inputs()
        self._journal = Journal(root, source)
        self._first_release = FirstRelease(self._journal, source, plan, reading)
        self._records = root / RECORD_FOLDER
        self._part_name = f"part-{digest([task.rank for task in own])[:12]}.json"
        self._locks: Locks | None = None
        self._pending: PendingWrite | None = None
        self._was_absent = self._began_afresh = False
        self._committed: set[Task] = set()

    def preview(self) -> Preview:
        require_apart(self.root, self._plan, self._source)
        receipts: Mapping[int, Receipt] = {}
        pending, may_replace = self._to_carry_on()
        if pending:
            receipts = self._journal.receipts()
        elif self._first_release.is_present and self._first_release.is_same_command():
            receipts = self._first_release.receipts()
        else:
            self._occupancy(may_replace).decide()
        remaining = self._unfinished(self._own, receipts, pending)
        return Preview(remaining, self._journal.litter_bytes(receipts.values()))

    def claim(self) -> Sequence[Task]:
        part, ranks = self._part, [task.rank for task in self._own]
        self._was_absent = not self.root.exists()
        self._locks = locks = locks_in(self._journal.folder)
        with locks.folder():
            if not locks.claim(ranks):
                raise self._busy(f"some of {numbered('rank', ranks)}")
            pending, may_replace = self._to_carry_on()
            if pending:
                self._journal.add_claim(self._part_name, part)
            elif locks.is_alone():
                pending = self._begin(may_replace)
            else:
                raise self._busy("a different job")
            self._pending = pending
            self._journal.failure_mark.remove()
            receipts = self._journal.receipts()
            self._journal.discard_drafts(ranks, receipts.values())
            if pending.replacing == "nothing":
                self._open()
        return self._unfinished(self._own, receipts, pending)

    def path_of(self, name: str) -> Location:
        return self.root / name

    def work_folder(self, tasks: Sequence[Task]) -> Location:
        return self._journal.work_folder(tasks[0].rank)

    def accept(self, batch: Batch, files: Mapping[str, Drafted]) -> None:
        is_staged = self._still_under_way().replacing != "nothing"
        source, receipts = (self._journal.view, self._journal.versions), {}
        for task in batch.tasks:
            tickets, sums = zip(*(files[file.name] for file in task.files), strict=True)
            receipts[task.rank] = Receipt(batch.via.name, is_staged, tickets, sums, *source)
        self._journal.sign(receipts)
        if not is_staged:
            self._commit(batch.tasks, receipts, batch.via, is_fresh=True)

    def finish(self) -> Sequence[Task]:
        assert self._locks
        with self._locks.folder():
            if self._journal.pending() is None and (whole := self._whole_record()):
                self._owed(whole.files, self._plan.tasks)  # Another command saw them all arrive.
                owed: Sequence[Task] = ()
            else:
                owed = self._finish(self._still_under_way(), self._locks)
            self._locks.close()
        return owed

    def close(self, *, is_hopeless: bool) -> None:
        if self._locks is None:
            return
        try:
            if is_hopeless and self._pending:
                with suppress(StoreError), self._locks.folder():
                    self._withdraw(self._still_under_way())
        finally:
            self._locks.close()
        with suppress(StoreError, OSError):  # Each goes only if it is empty.
            self._journal.folder.remove()
            if is_hopeless and self._was_absent:
                self.root.remove()

    def _to_carry_on(self) -> tuple[PendingWrite | None, bool]:
        """The write under way if it is this one, and whether what is there may be replaced."""
        conflict, is_spent = None, False
        if pending := self._journal.pending():
            conflict, is_spent = self._conflict_with_claims()
        elif self._first_release.is_present and not self._first_release.is_same_command():
            conflict = "another source, step, target or options"
        if conflict and not (self._force or is_spent):
            raise StratckptError(
                f"it holds an unfinished output with {conflict}",
                where=self.root,
                hint="--force starts again; else repeat that command, or pick another output",
            )
        if not pending or conflict:
            return None, self._force or is_spent
        touched = {*pending.earlier, *self._plan.weight_names, *self._plan.documents}
        read = {path.name for path in self._inputs}
        suspects = (name for name in touched if name.rpartition("/")[2] in read)
        differing = (n for n in suspects if not holds(self.root / n, self._plan.documents.get(n)))
        require_unread([self.root / name for name in differing], self._inputs)
        if pending.replacing != "nothing":
            require_job_unedited(self.root, self._plan, self._editable())
        return pending, False

    def _conflict_with_claims(self) -> tuple[str | None, bool]:
        """How the write under way differs from this one, and whether nothing can finish it."""
        try:
            claims = self._journal.claims().values()
            read_parts(self._records)
        except DamagedNotesError:
            return "notes that are damaged", False
        conflicts = (self._part.identity.conflict(claim.identity) for claim in claims)
        if not (conflict := next(filter(None, conflicts), None)):
            return None, False
        is_spent = self._journal.failure_mark.exists() or all(
            second_release.is_same_command(claim, self._part) for claim in claims
        )
        is_only_a_part = not (self._records / WHOLE_RECORD).exists() and unwritten_files(self.root)
        return conflict, is_spent and bool(is_only_a_part)

    def _begin(self, may_replace: bool) -> PendingWrite:
        is_migrated = self._first_release.is_present and self._first_release.is_same_command()
        adopted = self._first_release.receipts() if is_migrated else {}
        occupancy = self._occupancy(may_replace or is_migrated)
        replacing, earlier = ("nothing", set()) if adopted else occupancy.decide()
        planned = (self.root / name for name in (*self._plan.weight_names, *self._plan.documents))
        self._began_afresh = self._was_absent or replacing != "nothing" or not existing(planned)
        self._journal.forget()
        self._journal.add_claim(self._part_name, self._part)
        self._journal.sign(adopted)
        return self._journal.begin(replacing, earlier)

    def _occupancy(self, force: bool) -> Occupancy:
        arguments = (lambda: self._part), self._occupants, self._inputs, force
        return Occupancy(self.root, self._plan, self._own, *arguments)

    def _open(self) -> None:
        """Mark the folder unfinished, for stratckpt and for MindFormers, before any weights."""
        self._journal.mark_unfinished(self._required)
        if not (self._records / WHOLE_RECORD).exists():  # Version 2 wrote job.yaml first.
            self._remove_files([n for n in self._last if (self.root / n).exists()])
        if self._plan.tasks and not (self._records / self._part_name).exists():
            (self._records / self._part_name).write(self._part.encoded(), via=self._journal.folder)
        # MindFormers counts the rank folders, so it would take the first few for a smaller run.
        for folder in {name.rpartition("/")[0] for name in self._plan.weight_names}:
            self.root.store.make_folder(self.root.path / folder)
        self._save(self._plan.opening.keys() - self._last)
        self.root.store.sync_folder(self.root.path)

    def _finish(self, pending: PendingWrite, locks: Locks) -> Sequence[Task]:
        receipts = self._journal.receipts()
        self._journal.discard_drafts([task.rank for task in self._own], receipts.values())
        if pending.replacing != "nothing":
            needed = self._plan.tasks if pending.replacing == "a whole" else self._own
            if awaited := self._unfinished(needed, receipts, pending):
                for task in set(awaited).intersection(self._own):
                    raise not_stored(self.root / task.files[0].name, task.files[0].size, None)
                return awaited
            require_job_unedited(self.root, self._plan, self._editable())
            locks.require_held()
            self._remove_output(pending.earlier)
            self._journal.update(pending._replace(replacing="nothing", earlier=()))
            self._open()
        # Another command's drafts are left to it, unless they were waiting for this moment.
        own = set(self._own)
        signed = [t for t in self._plan.tasks if t.rank in receipts and t not in self._committed]
        waiting = [task for task in signed if task in own or receipts[task.rank].is_staged]
        self._commit(waiting, receipts, self._journal.work_folder(), is_fresh=False)
        parts = read_parts(self._records)
        finished = {
            file.name: sums
            for task in self._plan.tasks
            if task.rank in receipts
            for file, sums in zip(task.files, receipts[task.rank].sums, strict=False)
        }
        part = replace(self._part, files=finished)
        record = Record.joined(
            [self._part, *self._journal.claims().values(), *parts.values(), part]
        )
        owed = self._owed(record.files, self._own)
        self._sync([*self._plan.opening, *(n for t in self._committed for n in _names_in(t))])
        locks.require_held()
        if owed:
            (self._records / self._part_name).write(part.encoded(), via=self._journal.folder)
            return owed
        self._conclude(record, parts)
        if locks.is_alone():
            self._journal.clear()
        return ()

    def _commit(
        self,
        tasks: Sequence[Task],
        receipts: Mapping[int, Receipt],
        via: Location,
        *,
        is_fresh: bool,
    ) -> None:
        """Name the tasks' drafts. Unless they are fresh, an earlier command may have done so."""
        store = self.root.store

        def commit(task: Task) -> None:
            work = self._journal.work_folder(receipts[task.rank].work).path
            for file, ticket in zip(task.files, receipts[task.rank].tickets, strict=False):
                path = self.root.path / file.name
                if is_fresh or store.is_waiting(ticket, path, work):
                    store.commit(ticket, path, work)

        each(commit, tasks, self.root)
        save_documents(self.root, {n: x for t in tasks for n, x in t.documents.items()}, via)
        self._committed.update(tasks)

    def _owed(self, sums: Mapping[str, FileSums], required: Collection[Task]) -> list[Task]:
        """The tasks that have a file missing in the store. Raises if one is `required`."""
        files = [(task, file) for task in self._plan.tasks for file in task.files]
        found = statuses([self.root / file.name for _, file in files])
        required, owed = set(required), dict[Task, None]()
        for (task, file), status in zip(files, found, strict=True):
            size = sums[file.name].size if file.name in sums else file.size
            if status is None or status.size != size:
                if task in required:
                    raise not_stored(self.root / file.name, size, status)
                owed[task] = None
        return list(owed)

    def _conclude(self, record: Record, parts: Collection[Location]) -> None:
        """All weights are there. Add whatever else makes the output whole."""
        documents = self._plan.documents.keys() - self._plan.closing.keys() - self._last
        self._save_and_see(self._unseen(documents))
        self._save_and_see(self._plan.closing.keys() - self._last)
        whole, last = self._records / WHOLE_RECORD, self._last
        if whole in parts and (self.root / JOB_FILE).exists():  # Only some ranks were mended.
            written = self._editable()
            if JOB_FILE not in written or is_edited(self.root, JOB_FILE, written):
                last = last - {JOB_FILE}
                record = replace(record, editable=written)
        if self._plan.tasks:
            # A --force that was killed at once leaves finished files without their receipts.
            unlisted = [name for name in self._plan.weight_names if name not in record.files]
            found = map(FileSums.read, WeightIndexer().all([self.root / n for n in unlisted]))
            files = {**record.files, **dict(zip(unlisted, found, strict=True))}
            whole.write(replace(record, files=files).encoded(), via=self._journal.folder)
            each(Location.remove, [part for part in parts if part != whole], self.root)
            self.root.store.sync_folder(self._records.path)
        self._save_and_see(last)

    def _remove_output(self, earlier: Collection[str]) -> None:
        """Remove all of an output before any of another comes, so that the two are never mixed."""
        self._journal.mark_unfinished([*self._required, *sorted({*earlier} - {JOB_FILE})])
        self._remove_files([name for name in earlier if name in (JOB_FILE, *self._editable())])
        each(Location.remove, files_in(self._records, (".json",)), self.root)
        self._remove_files(earlier)
        folders = {folder for name in earlier for folder in PurePosixPath(name).parents[:-1]}
        for folder in sorted({*folders, PurePosixPath(RECORD_FOLDER)}, reverse=True):
            if (self.root / folder).resolve() == self.root.resolve() / folder:  # Links stay.
                (self.root / folder).remove()

    def _remove_files(self, names: Collection[str]) -> None:
        """Remove files of an output, but for the command's inputs. Edits are kept."""
        if names := [name for name in names if (self.root / name).resolve() not in self._read]:
            keep_copies(self.root, names, self._plan, self._editable())
            each(Location.remove, [self.root / name for name in names], self.root)

    def _withdraw(self, pending: PendingWrite) -> None:
        """Leave nothing of a write that cannot be finished, if it was all this command's own."""
        is_own = self._began_afresh and len(self._own) == len(self._plan.tasks)
        if is_own and pending == self._pending and pending.replacing == "a whole":
            self._journal.clear()
        elif is_own and pending == self._pending and pending.replacing == "nothing":
            self._remove_output([*self._plan.weight_names, *self._plan.documents])
            self._journal.clear()
        else:
            self._journal.failure_mark.write(b"", sync=False)

    def _unfinished(
        self, tasks: Sequence[Task], receipts: Mapping[int, Receipt], pending: PendingWrite | None
    ) -> list[Task]:
        store = self.root.store
        is_replacing = pending is not None and pending.replacing != "nothing"

        def is_finished(task: Task) -> bool:
            if not (receipt := receipts.get(task.rank)) or len(receipt.tickets) != len(task.files):
                return False
            via = self._journal.work_folder(receipt.work).path
            paths = ((self.root / file.name).path for file in task.files)
            return all(
                (not is_replacing and store.is_committed(ticket, path))
                or store.is_waiting(ticket, path, via)
                for ticket, path in zip(receipt.tickets, paths, strict=True)
            )

        finished = each(is_finished, tasks if receipts else (), self.root) or [False] * len(tasks)
        return [task for task, done in zip(tasks, finished, strict=True) if not done]

    def _still_under_way(self) -> PendingWrite:
        """The write that this command joined. Raises if another has taken the folder since."""
        assert self._locks and self._pending
        self._locks.require_held()
        found = self._journal.pending()
        if not found or found.token != self._pending.token:
            message = "another command has begun a different job here, or removed this one"
            raise StoreError(message, where=self.root, hint="run this command again")
        return found

    def _whole_record(self) -> Record | None:
        whole = read_parts(self._records).get(self._records / WHOLE_RECORD)
        return whole if whole and not self._part.identity.conflict(whole.identity) else None

    def _editable(self) -> Mapping[str, int]:
        """The checksums of editable documents in the record that is there now."""
        with suppress(DamagedNotesError):
            if parts := list(read_parts(self._records).values()):
                return Record.joined(parts).editable
        return {}

    def _save(self, names: Iterable[str]) -> None:
        documents = {name: self._plan.documents[name] for name in names}
        # In the plan's order, which may matter to a reader that comes early.
        ordered = {name: documents[name] for name in self._plan.documents if name in documents}
        save_documents(self.root, ordered, self._journal.work_folder())

    def _save_and_see(self, names: Collection[str]) -> None:
        self._save(names)
        self._sync(names)
        for name in self._unseen(names):
            path = self.root / name
            raise not_stored(path, len(self._plan.documents[name]), path.store.status(path.path))

    def _unseen(self, documents: Collection[str]) -> list[str]:
        """Those documents that the store does not have at their sizes."""
        found = zip(documents, statuses([self.root / name for name in documents]), strict=True)
        return [
            n for n, status in found if not status or status.size != len(self._plan.documents[n])
        ]

    def _sync(self, names: Iterable[str]) -> None:
        """Make these files' names survive a power cut."""
        inner = {PurePosixPath(folder) for folder in {name.rpartition("/")[0] for name in names}}
        for folder in inner.union(*(folder.parents for folder in inner)):
            self.root.store.sync_folder(self.root.path / folder)

    @cached_property
    def _part(self) -> Record:
        identity, plan = identity_of(self._source, self._plan), self._plan
        return Record(identity, self._about, [*plan.documents], editable=editable_crcs(plan))

    @cached_property
    def _last(self) -> frozenset[str]:
        return frozenset(last_documents(self._plan))

    @cached_property
    def _required(self) -> list[str]:
        documents = self._plan.documents.keys() - self._plan.closing.keys() - self._last
        return [*self._plan.weight_names, *sorted(documents)]

    @cached_property
    def _read(self) -> set[Location]:
        return {path.resolve() for path in self._inputs}

    def _busy(self, what: str) -> StratckptError:
        return StratckptError(
            f"another command is writing {what} here",
            where=self.root,
            hint="wait for it, or give each command ranks of its own with --ranks",
        )


def _names_in(task: Task) -> list[str]:
    return [*(file.name for file in task.files), *task.documents]
