"""What an unfinished output remembers, so that the same command can carry on.

.stratckpt/unfinished.json   the files that the output must have before it can be read
           job.json          which write is under way, and what it replaces
           claims/RANKS      each command's identity
           receipts/RANK     the drafts of a rank that is finished
           work/RANK/        drafts
"""

import os
import socket
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.record.identity import digest
from stratckpt.record.model import FileSums, Record, encode_notes, read_notes, read_parts
from stratckpt.record.unfinished import MANIFEST, STATE_FOLDER
from stratckpt.storage.documents import file_within
from stratckpt.storage.listing import each, files_in, remove_tree
from stratckpt.storage.location import Location
from stratckpt.storage.store import Ticket

Replacing = Literal["nothing", "a part", "a whole"]


class Undertaking(NamedTuple):
    """The write that is under way in a folder, which several commands may share."""

    token: str
    replacing: Replacing
    """What the folder held when it began, until that has been removed."""
    earlier: Sequence[str]
    """The files of that earlier output."""


class Receipt(NamedTuple):
    work: str
    """The name of the folder in work/ that has its drafts."""
    is_staged: bool
    """Whether the drafts wait for an earlier output to be removed."""
    tickets: Sequence[Ticket]
    sums: Sequence[FileSums]
    view: str
    """A digest of the machine and the source's paths."""
    versions: str
    """A digest of the source files' sizes and times there."""


class Journal:
    def __init__(self, root: Location, source: Checkpoint) -> None:
        self.folder = root / STATE_FOLDER
        self.job_path = self.folder / "job.json"
        self.receipts_folder = self.folder / "receipts"
        self._claims = self.folder / "claims"
        self._work = self.folder / "work"
        self._files = source.files

    def undertaking(self) -> Undertaking | None:
        found = read_notes(self.job_path)
        if not isinstance(found, dict) or found.keys() != set(Undertaking._fields):
            return None
        for name in found["earlier"]:
            file_within(self.folder, name, self.job_path)
        return Undertaking(**found)

    def begin(self, replacing: Replacing, earlier: Collection[str]) -> Undertaking:
        return self.update(Undertaking(os.urandom(8).hex(), replacing, sorted(earlier)))

    def update(self, undertaking: Undertaking) -> Undertaking:
        self.job_path.write(encode_notes(undertaking._asdict()))
        return undertaking

    def forget(self) -> None:
        """Drop an earlier write's claims and drafts. Its manifest still marks the folder."""
        remove_tree(self.receipts_folder)
        self.job_path.remove()
        remove_tree(self._claims)
        self.discard_drafts(None, ())

    def claims(self) -> dict[Location, Record]:
        return read_parts(self._claims)

    def add_claim(self, name: str, part: Record) -> None:
        (self._claims / name).write(part.encoded())

    def mark_unfinished(self, names: Sequence[str]) -> None:
        (self.folder / MANIFEST).write(encode_notes(names))
        self.folder.store.sync_folder(self.folder.path)

    def work_folder(self, name: object) -> Location:
        return self._work / str(name)

    def sign(self, rank: int, receipt: Receipt) -> None:
        """Not synced: losing a receipt only costs writing its rank again."""
        (self.receipts_folder / str(rank)).write(encode_notes(receipt), sync=False)

    def receipts(self) -> dict[int, Receipt]:
        """Without those that this machine signed for source files which were touched since."""
        paths = [path for path in files_in(self.receipts_folder) if path.name.isdecimal()]
        found = {}
        for path, fields in zip(paths, each(read_notes, paths, self.folder), strict=True):
            if isinstance(fields, list) and len(fields) == len(Receipt._fields):
                receipt = Receipt(*fields)
                if receipt.view != self.view or receipt.versions == self.versions:
                    sums = [FileSums(*one) for one in receipt.sums]
                    found[int(path.name)] = receipt._replace(sums=sums)
        return found

    def litter_bytes(self, kept: Collection[Receipt]) -> int:
        """At most this much space comes free when dead commands' drafts are discarded."""
        wanted = {ticket.get("draft") for receipt in kept for ticket in receipt.tickets}
        drafts = (path for folder in self._work.folders() for path in folder.files())
        found = (path.store.status(path.path) for path in drafts if path.name not in wanted)
        return sum(status.size for status in found if status)

    def discard_drafts(self, ranks: Collection[int] | None, kept: Collection[Receipt]) -> None:
        """Remove what killed commands and lost workers left for these ranks, or for all."""
        names = None if ranks is None else set(map(str, ranks))
        for folder in self._work.folders():
            if names is None or folder.name in names:
                tickets = [t for one in kept if one.work == folder.name for t in one.tickets]
                folder.store.discard_drafts(folder.path, tickets)
                folder.remove()

    def clear(self) -> None:
        """job.json and the claims go last: until then the same command can carry on."""
        self.discard_drafts(None, ())
        (self.folder / MANIFEST).remove()
        for folder in self.folder.folders():
            if folder != self._claims:
                remove_tree(folder)
        self.job_path.remove()
        remove_tree(self.folder)

    @cached_property
    def view(self) -> str:
        paths = sorted(file.path for file in self._files)
        return digest([socket.gethostname(), [str(path.resolve()) for path in paths]])

    @cached_property
    def versions(self) -> str:
        return digest(sorted((file.path.name, *file.status[:2]) for file in self._files))
