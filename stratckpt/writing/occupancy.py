"""What an output folder already holds, and whether a command may write there."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError, warn
from stratckpt.planning.plan import Plan, Task
from stratckpt.record.identity import Identity
from stratckpt.record.model import RECORD_FOLDER, Record, conflict_among, read_parts
from stratckpt.record.occupants import Occupants as Occupants
from stratckpt.record.unfinished import STATE_FOLDER, read_manifest, unwritten_files
from stratckpt.storage.listing import existing
from stratckpt.storage.location import Location
from stratckpt.text import some
from stratckpt.writing.journal import Replacing
from stratckpt.writing.safety import require_disjoint, require_unread


@dataclass(frozen=True)
class Occupancy:
    """A look at the folder at one moment, for a write that is not yet under way there."""

    root: Location
    plan: Plan
    own: Sequence[Task]
    identity: Callable[[], Identity]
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
        differing = {name for name in leaving if not has_document(self.root, self.plan, name)}
        require_unread([self.root / name for name in sorted(differing)], self.inputs)
        conflict = self._record and self.identity().conflict(self._record.identity)
        conflict = conflict or conflict_among(self._parts)
        in_the_way = sorted(differing if conflict else differing - others)
        if in_the_way and not self.force:
            how = f", and was written with {conflict}" if conflict else ""
            raise StratckptError(
                f"the output exists{how}: {some(in_the_way, 2)}",
                where=self.root,
                hint="--force replaces it",
            )
        if not differing and not conflict:
            return "nothing", set()
        if not conflict and others and set(in_the_way) <= own and self._is_this_output(own):
            return "nothing", set()  # Some of its ranks are written again where they are.
        return "a part" if not differing or unwritten_files(self.root) else "a whole", leaving

    def _leaving(self) -> set[str]:
        """The files there that are stratckpt's to remove. Raises if others are in the way."""
        listed = set(read_manifest(self.root / STATE_FOLDER))
        if self._record:
            listed |= {*self._record.files, *self._record.documents}
        same_save, others = self.occupants()
        names = {*self.plan.weight_names, *self.plan.documents, *listed}
        names.update(() if self._record else same_save)
        found = set(existing(self.root / name for name in names))
        leaving = {name for name in names if self.root / name in found}
        unlisted = leaving - listed if self._record else ()
        foreign = {name for name in unlisted if not has_document(self.root, self.plan, name)}
        if staying := sorted({*same_save, *others} - leaving | foreign):
            raise StratckptError(
                f"it holds other saves, like a training folder: {some(staying, 2)}",
                where=self.root,
                hint="pick another output; not even --force removes these",
            )
        return leaving

    def _is_this_output(self, own: Collection[str]) -> bool:
        """Whether the other ranks' files are this plan's, so that `own` can join them."""
        if self._record:
            return True
        # Version 1 kept no record, so only sizes can tell: the others' right, and these wrong.
        planned = {file.name: file.size for task in self.plan.tasks for file in task.files}
        for name, size in planned.items():
            path = self.root / name
            if path.exists() and (path.status().size == size) == (name in own):
                if not self.force:
                    raise StratckptError(
                        f"the output exists, and is not this command's: {name}",
                        where=self.root,
                        hint="--force replaces it",
                    )
                return False
        warn(f"{self.root} has no record, so its other ranks are taken to be of the same source")
        return True

    @cached_property
    def _parts(self) -> list[Record]:
        return list(read_parts(self.root / RECORD_FOLDER).values())

    @cached_property
    def _record(self) -> Record | None:
        return Record.joined(self._parts) if self._parts else None


def require_apart(root: Location, plan: Plan, source: Checkpoint) -> None:
    """Raise if the output is in the source or around it."""
    if root.exists() and not root.is_dir():
        raise StratckptError("the output exists, and is not a folder", where=root)
    read = [source.path, *(file.path for file in source.files)]
    read += [file.path for file in source.strategy.files] if source.strategy else []
    if source.path.is_dir():  # Rank folders may be links to anywhere.
        read += {file.path.parent for file in source.files}
    folders = {(root / name).parent for name in (*plan.weight_names, *plan.documents)}
    require_disjoint(read, [root, *folders], root)


def has_document(root: Location, plan: Plan, name: str) -> bool:
    """Whether a small file of the plan is there already, byte for byte."""
    path, data = root / name, plan.documents.get(name)
    if data is None or not path.is_file() or path.status().size != len(data):
        return False
    return path.read(len(data)) == data
