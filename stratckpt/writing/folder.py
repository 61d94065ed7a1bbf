"""An output folder, which is one command's whole output or is marked as unfinished.

1. Claim the ranks, and begin a write or join the one that is under way.
2. Without an earlier output, mark the folder, and name each batch's files as they are finished.
   With one, drafts wait until all are finished. Then the old files go, and only then the new come.
3. Look in the store for every file, at its size. If this command's own are not there, fail.
4. Once all are there, write the closing documents, the record and job.yaml, in that order.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.options import JOB_FILE, Reading
from stratckpt.planning.plan import Plan, Task
from stratckpt.record.identity import digest
from stratckpt.record.model import (
    DamagedNotesError,
    Record,
    read_parts,
)
from stratckpt.record.occupants import Occupants
from stratckpt.record.unfinished import unwritten_files
from stratckpt.storage.listing import each
from stratckpt.storage.location import Location, noted_inputs
from stratckpt.storage.locks import Locks, locks_in
from stratckpt.storage.store import StoreError, not_stored
from stratckpt.text import numbered
from stratckpt.writing import second_release
from stratckpt.writing.documents import holds, save_documents
from stratckpt.writing.edited import editable_crcs
from stratckpt.writing.execute import Batch, Drafted
from stratckpt.writing.first_release import FirstRelease
from stratckpt.writing.identity import identity_of
from stratckpt.writing.journal import Journal, PendingWrite, Receipt
from stratckpt.writing.occupancy import Occupancy, require_apart
from stratckpt.writing.output import Preview
from stratckpt.writing.safety import require_unread
from stratckpt.writing.tree import Tree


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
        self._tree = Tree(root, plan, self._journal.work_folder(), self._inputs)
        name = f"part-{digest([task.rank for task in own])[:12]}.json"
        self._part_path = self._tree.records / name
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
                self._journal.add_claim(self._part_path.name, part)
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
                self._tree.lacking(whole.files, self._plan.tasks)  # Another command concluded.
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
            self._tree.require_job_unedited()
        return pending, False

    def _conflict_with_claims(self) -> tuple[str | None, bool]:
        """How the write under way differs from this one, and whether nothing can finish it."""
        try:
            claims = self._journal.claims().values()
            read_parts(self._tree.records)
        except DamagedNotesError:
            return "notes that are damaged", False
        conflicts = (self._part.identity.conflict(claim.identity) for claim in claims)
        if not (conflict := next(filter(None, conflicts), None)):
            return None, False
        is_spent = self._journal.failure_mark.exists() or all(
            second_release.is_same_command(claim, self._part) for claim in claims
        )
        is_only_a_part = not self._tree.whole_record.exists() and unwritten_files(self.root)
        return conflict, is_spent and bool(is_only_a_part)

    def _begin(self, may_replace: bool) -> PendingWrite:
        is_migrated = self._first_release.is_present and self._first_release.is_same_command()
        adopted = self._first_release.receipts() if is_migrated else {}
        occupancy = self._occupancy(may_replace or is_migrated)
        replacing, earlier = ("nothing", set()) if adopted else occupancy.decide()
        self._began_afresh = self._was_absent or replacing != "nothing" or self._tree.is_empty()
        self._journal.forget()
        self._journal.add_claim(self._part_path.name, self._part)
        self._journal.sign(adopted)
        return self._journal.begin(replacing, earlier)

    def _occupancy(self, force: bool) -> Occupancy:
        arguments = (lambda: self._part), self._occupants, self._inputs, force
        return Occupancy(self.root, self._plan, self._own, *arguments)

    def _open(self) -> None:
        """Mark the folder unfinished, for stratckpt and for MindFormers, before any weights."""
        abandoned = self._journal.marked().difference(self._tree.required)
        self._tree.remove_folders(abandoned)  # MindFormers would count them as ranks.
        self._journal.mark_unfinished(self._tree.required)
        if not self._part_path.exists():
            self._tree.save_record(self._part_path, self._part)
        self._tree.open()

    def _finish(self, pending: PendingWrite, locks: Locks) -> Sequence[Task]:
        receipts = self._journal.receipts()
        self._journal.discard_drafts([task.rank for task in self._own], receipts.values())
        if pending.replacing != "nothing" and (awaited := self._swap(pending, receipts)):
            return awaited
        # Another command's drafts are left to it, unless they were waiting for this moment.
        own, signed = set(self._own), [task for task in self._plan.tasks if task.rank in receipts]
        waiting = [task for task in signed if task in own or receipts[task.rank].is_staged]
        waiting = [task for task in waiting if task not in self._committed]
        self._commit(waiting, receipts, self._journal.work_folder(), is_fresh=False)
        finished = {
            file.name: sums
            for task in signed
            for file, sums in zip(task.files, receipts[task.rank].sums, strict=False)
        }
        part, parts = replace(self._part, files=finished), read_parts(self._tree.records)
        record = Record.joined([part, *self._journal.claims().values(), *parts.values(), part])
        owed = self._tree.lacking(record.files, required=own)
        self._tree.sync(
            n for task in self._committed for n in (task.files[0].name, *task.documents)
        )
        locks.require_held()
        if owed:
            self._tree.save_record(self._part_path, part)
            return owed
        self._tree.conclude(record, parts)
        if locks.is_alone():
            self._journal.clear()
        return ()

    def _swap(self, pending: PendingWrite, receipts: Mapping[int, Receipt]) -> Sequence[Task]:
        """Remove the earlier output, unless some drafts are still awaited. Returns their tasks."""
        needed = self._plan.tasks if pending.replacing == "a whole" else self._own
        if awaited := self._unfinished(needed, receipts, pending):
            for task in set(awaited).intersection(self._own):
                raise not_stored(self.root / task.files[0].name, task.files[0].size, None)
            return awaited
        self._tree.require_job_unedited()
        self._still_under_way()
        self._remove(pending.earlier)
        self._journal.update(pending._replace(replacing="nothing", earlier=()))
        self._open()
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

    def _remove(self, names: Collection[str]) -> None:
        """Remove all of an output before any of another comes, so that the two are never mixed."""
        earlier = {*names, *self._journal.marked()} - {JOB_FILE}
        self._journal.mark_unfinished([*self._tree.required, *sorted(earlier)])
        self._tree.remove(names)

    def _withdraw(self, pending: PendingWrite) -> None:
        """Leave nothing of a write that cannot be finished, if it was all this command's own."""
        is_own = self._began_afresh and len(self._own) == len(self._plan.tasks)
        if is_own and pending == self._pending and pending.replacing == "a whole":
            self._journal.clear()
        elif is_own and pending == self._pending and pending.replacing == "nothing":
            self._remove([*self._plan.weight_names, *self._plan.documents])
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
        whole = read_parts(self._tree.records).get(self._tree.whole_record)
        return whole if whole and not self._part.identity.conflict(whole.identity) else None

    @cached_property
    def _part(self) -> Record:
        identity, plan = identity_of(self._source, self._plan), self._plan
        return Record(identity, self._about, [*plan.documents], editable=editable_crcs(plan))

    def _busy(self, what: str) -> StratckptError:
        return StratckptError(
            f"another command is writing {what} here",
            where=self.root,
            hint="wait for it, or give each command ranks of its own with --ranks",
        )
