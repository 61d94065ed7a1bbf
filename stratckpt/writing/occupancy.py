"""What an output folder already holds, and whether a command may write there."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.options import JOB_FILE
from stratckpt.planning.plan import Plan, Task
from stratckpt.record.model import (
    RECORD_FOLDER,
    DamagedNotesError,
    Record,
    conflict_among,
    read_parts,
)
from stratckpt.record.occupants import Occupants
from stratckpt.record.unfinished import STATE_FOLDER, read_manifest, unwritten_files
from stratckpt.storage.listing import existing_in
from stratckpt.storage.location import Location
from stratckpt.text import some
from stratckpt.writing.documents import holds
from stratckpt.writing.edited import require_job_unedited
from stratckpt.writing.journal import Replacing
from stratckpt.writing.safety import require_disjoint, require_unread


@dataclass(frozen=True)
class Occupancy:
    """A look at the folder at one moment, for a write that is not yet under way there."""

    root: Location
    plan: Plan
    own: Sequence[Task]
    part: Callable[[], Record]
    """The record that this command would write."""
    occupants: Callable[[], Occupants]
    inputs: Collection[Location]
    force: bool

    def decide(self) -> tuple[Replacing, set[str]]:
        """What the write replaces, and the files to remove for it. Raises if it may not begin."""
        if not self.root.exists():
            return "nothing", set()
        leaving = self._leaving()
        own = {file.name for task in self.own for file in task.files}
        others = set(self.plan.weight_names) - own
        differing = {name for name in leaving if not self._has_document(name)}
        require_unread([self.root / name for name in sorted(differing)], self.inputs)
        conflict = self._conflict()
        in_the_way = differing if conflict else differing - others - self._same_job()
        if not self._record and others & leaving and not self.force:
            raise StratckptError(
                "the output exists, and has no record to show that its other ranks are of this "
                f"source: {some(sorted(others & leaving), 2)}",
                where=self.root,
                hint="write all of it again: leave out --ranks, and give --force",
            )
        if in_the_way and not self.force:
            how = f", and was written with {conflict}" if conflict else ""
            raise StratckptError(
                f"the output exists{how}: {some(sorted(in_the_way), 2)}",
                where=self.root,
                hint="--force replaces it",
            )
        if not conflict and (not differing or (self._record and others and in_the_way <= own)):
            return "nothing", set()  # Any of its ranks are written again where they are.
        require_job_unedited(self.root, self.plan, self._record.editable if self._record else {})
        return "a part" if not differing or self._is_unfinished() else "a whole", leaving

    def _conflict(self) -> str | None:
        if self._parts is None:
            return "a record that is damaged"
        conflict = self._record and self.part().identity.conflict(self._record.identity)
        return conflict or conflict_among(self._parts)

    def _same_job(self) -> set[str]:
        """job.yaml, unless the record shows that it was written for another job."""
        written = self._record.editable.get(JOB_FILE) if self._record else -1
        return {JOB_FILE} if written in (None, self.part().editable.get(JOB_FILE)) else set()

    def _is_unfinished(self) -> bool:
        with suppress(DamagedNotesError):
            return bool(unwritten_files(self.root))
        return False

    def _has_document(self, name: str) -> bool:
        return holds(self.root / name, self.plan.documents.get(name))

    def _leaving(self) -> set[str]:
        """The files there that are stratckpt's to remove. Raises if others are in the way."""
        listed = set[str]()
        with suppress(DamagedNotesError):
            listed.update(read_manifest(self.root / STATE_FOLDER))
        if self._record:
            listed |= {*self._record.files, *self._record.documents}
        same_save, others = self.occupants()
        names = {*self.plan.weight_names, *self.plan.documents, *listed}
        names.update(() if self._record else same_save)
        leaving = existing_in(self.root, names)
        unlisted = leaving - listed if self._record else ()
        foreign = {name for name in unlisted if not self._has_document(name)}
        if staying := sorted({*same_save, *others} - leaving | foreign):
            raise StratckptError(
                f"it holds other saves, like a training folder: {some(staying, 2)}",
                where=self.root,
                hint="pick another output; not even --force removes these",
            )
        return leaving

    @cached_property
    def _parts(self) -> list[Record] | None:
        """The parts of the folder's record. None if one is damaged."""
        with suppress(DamagedNotesError):
            return list(read_parts(self.root / RECORD_FOLDER).values())
        return None

    @cached_property
    def _record(self) -> Record | None:
        return Record.joined(self._parts) if self._parts else None


def require_apart(root: Location, plan: Plan, source: Checkpoint) -> None:
    """Raise if the output is in the source or around it."""
    if root.exists() and not root.is_dir():
        raise StratckptError("the output exists, and is not a folder", where=root)
    read = []
    for one in source.inputs:
        read += [one.path, *(file.path for file in one.files)]
        read += [file.path for file in one.strategy.files] if one.strategy else []
        if one.path.is_dir():  # Rank folders may be links to anywhere.
            read += {file.path.parent for file in one.files}
    names = {name.rpartition("/")[0] for name in (*plan.weight_names, *plan.documents)}
    require_disjoint(read, [root, *(root / name for name in names if root.exists())], root)
