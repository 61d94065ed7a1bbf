"""An output folder, which is one command's whole output or is marked as unfinished.

Without an earlier output, it is marked first, and each rank's files appear as they are finished.
With one, drafts wait until all are finished. Then the old files go, and only then the new come.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.options import Reading
from stratckpt.planning.plan import Plan, Task
from stratckpt.record.identity import digest
from stratckpt.record.model import RECORD_FOLDER, WHOLE_RECORD, FileSums, Record, read_parts
from stratckpt.record.occupants import Occupants
from stratckpt.storage.listing import each, remove_tree
from stratckpt.storage.location import Location, noted_inputs
from stratckpt.storage.locks import Locks, locks_in
from stratckpt.text import numbered
from stratckpt.weights.files import WeightIndexer
from stratckpt.writing.execute import Batch, Drafted
from stratckpt.writing.first_release import FirstRelease
from stratckpt.writing.identity import identity_of
from stratckpt.writing.journal import Journal, Receipt, Undertaking
from stratckpt.writing.occupancy import Occupancy, has_document, require_apart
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
        self._undertaking: Undertaking | None = None
        self._began_afresh = False

    def preview(self) -> Preview:
        require_apart(self.root, self._plan, self._source)
        receipts: Mapping[int, Receipt] = {}
        if undertaking := self._to_carry_on():
            receipts = self._journal.receipts()
        elif self._first_release.is_present and self._first_release.is_same_command():
            receipts = self._first_release.receipts()
        else:
            self._occupancy(self._force).decide()
        remaining = self._unfinished(self._own, receipts, undertaking)
        return Preview(remaining, self._journal.litter_bytes(receipts.values()))

    def claim(self) -> Sequence[Task]:
        part, ranks = self._part, [task.rank for task in self._own]
        was_absent = not self.root.exists()
        self._locks = locks = locks_in(self._journal.folder)
        with locks.folder():
            if not locks.claim(ranks):
                raise self._busy(f"some of {numbered('rank', ranks)}")
            if undertaking := self._to_carry_on():
                self._journal.add_claim(self._part_name, part)
            elif locks.is_alone():
                undertaking = self._begin()
                self._began_afresh = was_absent or undertaking.replacing != "nothing"
            else:
                raise self._busy("a different job")
            self._undertaking = undertaking
            if undertaking.replacing == "nothing":
                self._open()
            receipts = self._journal.receipts()
            self._journal.discard_drafts(ranks, receipts.values())
        return self._unfinished(self._own, receipts, undertaking)

    def path_of(self, name: str) -> Location:
        return self.root / name

    def work_folder(self, tasks: Sequence[Task]) -> Location:
        return self._journal.work_folder(tasks[0].rank)

    def accept(self, batch: Batch, files: Mapping[str, Drafted]) -> None:
        is_staged = self._still_under_way().replacing != "nothing"
        source = self._journal.view, self._journal.versions

        def take(task: Task) -> None:
            tickets, sums = zip(*(files[file.name] for file in task.files), strict=True)
            receipt = Receipt(batch.via.name, is_staged, tickets, sums, *source)
            self._journal.sign(task.rank, receipt)
            if not is_staged:
                self._commit(task, receipt)

        each(take, batch.tasks, self.root)

    def finish(self) -> Sequence[Task]:
        assert self._locks
        with self._locks.folder():
            if self._journal.undertaking() is None and self._is_recorded_whole():
                owed: Sequence[Task] = ()  # Another command saw the last files arrive.
            else:
                owed = self._finish(self._still_under_way(), self._locks)
            self._locks.close()
        self._journal.folder.remove()
        return owed

    def close(self, *, is_hopeless: bool) -> None:
        if self._locks is None:
            return
        if is_hopeless and self._began_afresh and len(self._own) == len(self._plan.tasks):
            self._withdraw()
        self._locks.close()

    def _to_carry_on(self) -> Undertaking | None:
        """The write under way, if it is this one. Raises if it is another, without --force."""
        conflict = None
        if undertaking := self._journal.undertaking():
            claims = self._journal.claims().values()
            conflicts = (self._part.identity.conflict(claim.identity) for claim in claims)
            conflict = next(filter(None, conflicts), None)
        elif self._first_release.is_present and not self._first_release.is_same_command():
            conflict = "another source, step, target or options"
        if conflict and not self._force:
            raise StratckptError(
                f"it holds an unfinished output with {conflict}",
                where=self.root,
                hint="--force starts again; else repeat that command, or pick another output",
            )
        if undertaking and not conflict:
            touched = {*undertaking.earlier, *self._plan.weight_names, *self._plan.documents}
            read = {path.name for path in self._inputs}
            suspects = (name for name in touched if PurePosixPath(name).name in read)
            differing = (n for n in suspects if not has_document(self.root, self._plan, n))
            require_unread([self.root / name for name in differing], self._inputs)
            return undertaking
        return None

    def _begin(self) -> Undertaking:
        is_migrated = self._first_release.is_present and self._first_release.is_same_command()
        adopted = self._first_release.receipts() if is_migrated else {}
        occupancy = self._occupancy(self._force or is_migrated)
        replacing, earlier = ("nothing", set()) if adopted else occupancy.decide()
        self._journal.forget()
        self._journal.add_claim(self._part_name, self._part)
        for rank, receipt in adopted.items():
            self._journal.sign(rank, receipt)
        return self._journal.begin(replacing, earlier)

    def _occupancy(self, force: bool) -> Occupancy:
        arguments = (lambda: self._part.identity), self._occupants, self._inputs, force
        return Occupancy(self.root, self._plan, self._own, *arguments)

    def _open(self) -> None:
        """Mark the folder unfinished, for stratckpt and for MindFormers, before any weights."""
        self._journal.mark_unfinished(self._required)
        if self._plan.tasks and not (self._records / self._part_name).exists():
            (self._records / self._part_name).write(self._part.encoded(), via=self._journal.folder)
        # MindFormers counts the rank folders, so it would take the first few for a smaller run.
        for folder in {(self.root / name).parent for name in self._plan.weight_names}:
            folder.store.make_folder(folder.path)
        self._save(self._plan.opening)
        self.root.store.sync_folder(self.root.path)

    def _finish(self, undertaking: Undertaking, locks: Locks) -> Sequence[Task]:
        receipts = self._journal.receipts()
        self._journal.discard_drafts([task.rank for task in self._own], receipts.values())
        needed = self._plan.tasks if undertaking.replacing == "a whole" else ()
        if awaited := self._unfinished(needed, receipts, undertaking):
            return awaited
        if undertaking.replacing != "nothing":
            self._remove(undertaking.earlier)
            self._journal.update(undertaking._replace(replacing="nothing", earlier=()))
            self._open()
        # Another command's drafts are left to it, unless they were waiting for this moment.
        own = set(self._own)
        signed = [task for task in self._plan.tasks if task.rank in receipts]
        waiting = [task for task in signed if task in own or receipts[task.rank].is_staged]
        each(lambda task: self._commit(task, receipts[task.rank]), waiting, self.root)
        self.root.store.refresh()
        present = each(self._is_present, self._plan.tasks, self.root)
        owed = [task for task, found in zip(self._plan.tasks, present, strict=True) if not found]
        if not owed:
            self._save(self._plan.closing)
        self._record(self._journal.receipts(), is_whole=not owed)
        self._sync()
        if not owed and locks.is_alone():
            self._journal.clear()
        return owed

    def _commit(self, task: Task, receipt: Receipt) -> None:
        store, via = self.root.store, self._journal.work_folder(receipt.work).path
        for file, ticket in zip(task.files, receipt.tickets, strict=True):
            path = (self.root / file.name).path
            if store.is_waiting(ticket, path, via):
                store.commit(ticket, path, via)
        self._save(task.documents)

    def _remove(self, earlier: Collection[str]) -> None:
        """All of the old output goes before any of the new comes, so the two are never mixed."""
        self._journal.mark_unfinished([*self._required, *earlier])
        remove_tree(self._records)
        kept = {name for name in earlier if (self.root / name).resolve() in self._read}
        each(Location.remove, [self.root / n for n in earlier if n not in kept], self.root)
        folders = {folder for name in earlier for folder in PurePosixPath(name).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            if (self.root / folder).resolve() == self.root.resolve() / folder:  # Links stay.
                (self.root / folder).remove()

    def _record(self, receipts: Mapping[int, Receipt], *, is_whole: bool) -> None:
        """This command's part, with every finished file that it knows of; or the whole record."""
        if not self._plan.tasks:
            return
        files = {
            file.name: sums
            for task in self._plan.tasks
            if task.rank in receipts
            for file, sums in zip(task.files, receipts[task.rank].sums, strict=True)
        }
        record, parts = replace(self._part, files=files), read_parts(self._records)
        path = self._records / (WHOLE_RECORD if is_whole else self._part_name)
        if is_whole:
            claims = self._journal.claims().values()
            record = Record.joined([self._part, *claims, *parts.values(), record])
            # A --force that was killed at once leaves finished files without their receipts.
            unlisted = [name for name in self._plan.weight_names if name not in record.files]
            found = map(FileSums.read, WeightIndexer().all([self.root / n for n in unlisted]))
            record = replace(
                record, files={**record.files, **dict(zip(unlisted, found, strict=True))}
            )
        path.write(record.encoded(), via=self._journal.folder)
        each(Location.remove, [part for part in parts if is_whole and part != path], self.root)

    def _withdraw(self) -> None:
        """Leave nothing of a write that cannot be finished, unless some rank of it was."""
        undertaking = self._journal.undertaking()
        if undertaking != self._undertaking or undertaking is None:
            return
        if undertaking.replacing == "a whole":
            self._journal.clear()
        elif undertaking.replacing == "nothing" and not self._journal.receipts():
            self._remove([*self._plan.weight_names, *self._plan.opening])
            self._journal.clear()
            self.root.remove()

    def _unfinished(
        self, tasks: Sequence[Task], receipts: Mapping[int, Receipt], job: Undertaking | None
    ) -> list[Task]:
        store, is_replacing = self.root.store, job is not None and job.replacing != "nothing"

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

    def _still_under_way(self) -> Undertaking:
        """Without the kernel's locks, a command with --force can take the folder at any time."""
        found = self._journal.undertaking()
        if not found or not self._undertaking or found.token != self._undertaking.token:
            raise self._busy("a different job")
        return found

    def _is_present(self, task: Task) -> bool:
        return all((self.root / file.name).exists() for file in task.files)

    def _is_recorded_whole(self) -> bool:
        whole = read_parts(self._records).get(self._records / WHOLE_RECORD)
        return whole is not None and not self._part.identity.conflict(whole.identity)

    def _save(self, documents: Iterable[str]) -> None:
        for name in documents:
            if not has_document(self.root, self._plan, name):
                (self.root / name).write(self._plan.documents[name], via=self._journal.folder)

    def _sync(self) -> None:
        names = [name for task in self._own for name in (*task.documents, task.files[0].name)]
        folders = {folder for name in names for folder in PurePosixPath(name).parents}
        for folder in sorted(folders, reverse=True):
            self.root.store.sync_folder((self.root / folder).path)

    @cached_property
    def _part(self) -> Record:
        return Record(identity_of(self._source, self._plan), self._about, [*self._plan.documents])

    @cached_property
    def _required(self) -> list[str]:
        documents = self._plan.documents.keys() - self._plan.closing.keys()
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
