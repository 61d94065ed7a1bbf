"""What an unfinished output remembers, so that the same command can carry on.

.stratckpt/unfinished.json   the files that the output must have before it can be read
           job.json          which write is under way, and what it replaces
           claims/RANKS      each command's identity
           receipts/N-RANK   the drafts of a batch that is finished; N grows with each command
           work/RANK/        drafts
           failed            the last command met a fault that it would meet again
"""

import os
import re
import socket
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

from stratckpt.arguments import conforms
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.record.identity import digest
from stratckpt.record.model import (
    DamagedNotesError,
    FileSums,
    Record,
    encode_notes,
    read_notes,
    read_parts,
)
from stratckpt.record.unfinished import MANIFEST, STATE_FOLDER, read_manifest
from stratckpt.storage.documents import require_within
from stratckpt.storage.listing import each, remove_tree
from stratckpt.storage.location import Location
from stratckpt.storage.locks import is_lock_file
from stratckpt.storage.store import Ticket

Replacing = Literal["nothing", "a part", "a whole"]

_RECEIPTS_NAME = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9})")  # Version 2 had no N.
_RECEIPT_FIELDS = str, bool, Sequence[Ticket], Sequence[Sequence[int]], str, str
_DOCUMENTS = "documents"


class PendingWrite(NamedTuple):
    """The write that is under way in a folder, which several commands may share."""

    token: str
    replacing: Replacing
    """What the folder held when it began, until that has been removed."""
    earlier: Sequence[str]
    """The files of that earlier output."""


class Receipt(NamedTuple):
    """A rank whose drafts are finished."""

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
        self.failure_mark = self.folder / "failed"
        self._claims = self.folder / "claims"
        self._work = self.folder / "work"
        self._files = source.all_files
        self._latest_command = 0
        self._signed: dict[Location, Mapping[int, Receipt]] = {}

    def pending(self) -> PendingWrite | None:
        """The write that is under way. None too if its note is damaged."""
        found, kinds = read_notes(self.job_path), PendingWrite.__annotations__
        if not isinstance(found, dict) or found.keys() != kinds.keys():
            return None
        if not all(conforms(found[key], kind) for key, kind in kinds.items()):
            return None
        require_within(found["earlier"], self.job_path)
        return PendingWrite(**found)

    def begin(self, replacing: Replacing, earlier: Collection[str]) -> PendingWrite:
        return self.update(PendingWrite(os.urandom(8).hex(), replacing, sorted(earlier)))

    def update(self, pending: PendingWrite) -> PendingWrite:
        self.job_path.write(encode_notes(pending._asdict()))
        return pending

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

    def marked(self) -> set[str]:
        """The files that the manifest lists. A damaged one lists none."""
        with suppress(DamagedNotesError):
            return set(read_manifest(self.folder))
        return set()

    def mark_unfinished(self, names: Sequence[str]) -> None:
        (self.folder / MANIFEST).write(encode_notes(names))
        self.folder.store.sync_folder(self.folder.path)

    def work_folder(self, name: object = _DOCUMENTS) -> Location:
        """The folder for a batch's drafts, or for those of documents that belong to no rank."""
        return self._work / str(name)

    def sign(self, receipts: Mapping[int, Receipt]) -> None:
        """Note ranks as finished. It is not synced: losing it only costs writing them again."""
        if receipts:
            path = self.receipts_folder / f"{self._latest_command + 1}-{min(receipts)}"
            path.write(encode_notes(receipts), sync=False)
            self._signed[path] = receipts

    def receipts(self) -> dict[int, Receipt]:
        """Each rank's latest receipt, unless this machine signed it and the source has changed."""
        names = ((_RECEIPTS_NAME.fullmatch(p.name), p) for p in self.receipts_folder.files())
        files = sorted((int(name[1] or 0), name[2], path) for name, path in names if name)
        self._latest_command = max([self._latest_command, *(command for command, *_ in files)])

        def read(file: tuple[int, str, Location]) -> Mapping[int, Receipt]:
            command, first, path = file
            if path in self._signed:
                return self._signed[path]
            return _receipts_in(read_notes(path) if command else {first: read_notes(path)})

        found = {n: r for some in each(read, files, self.folder) for n, r in some.items()}
        unchanged = self.versions, self._versions_in_release_2
        return {n: r for n, r in found.items() if r.view != self.view or r.versions in unchanged}

    def litter_bytes(self, kept: Collection[Receipt]) -> int:
        """At most this much space comes free when dead commands' drafts are discarded."""
        wanted = {ticket.get("draft") for receipt in kept for ticket in receipt.tickets}
        drafts = (path for folder in self._work.folders() for path in folder.files())
        found = (path.store.status(path.path) for path in drafts if path.name not in wanted)
        return sum(status.size for status in found if status)

    def discard_drafts(self, ranks: Collection[int] | None, kept: Collection[Receipt]) -> None:
        """Remove what killed commands and lost workers left for these ranks, or for all."""
        names = None if ranks is None else {_DOCUMENTS, *map(str, ranks)}
        tickets: dict[str, list[Ticket]] = {}
        for receipt in kept:
            tickets.setdefault(receipt.work, []).extend(receipt.tickets)

        def discard(folder: Location) -> None:
            folder.store.discard_drafts(folder.path, tickets.get(folder.name, ()))
            folder.remove()

        each(
            discard, [f for f in self._work.folders() if not names or f.name in names], self.folder
        )

    def clear(self) -> None:
        """Remove all but the locks. Until job.json goes, the same command can carry on."""
        self.discard_drafts(None, ())
        (self.folder / MANIFEST).remove()
        each(remove_tree, [f for f in self.folder.folders() if f != self._claims], self.folder)
        self.job_path.remove()
        remove_tree(self._claims)
        each(Location.remove, [p for p in self.folder.files() if not is_lock_file(p)], self.folder)

    @cached_property
    def view(self) -> str:
        paths = sorted(file.path for file in self._files)
        return digest([socket.gethostname(), [str(path.resolve()) for path in paths]])

    @cached_property
    def versions(self) -> str:
        return digest(sorted((f.path.name, f.status.size, f.status.version) for f in self._files))

    @cached_property
    def _versions_in_release_2(self) -> str:
        return digest(sorted((f.path.name, f.status.size, f.status.written) for f in self._files))


def _receipts_in(noted: Any) -> dict[int, Receipt]:
    """The receipts in one file. A damaged one is left out."""
    found = {}
    for rank, fields in noted.items() if isinstance(noted, dict) else ():
        if (
            _RECEIPTS_NAME.fullmatch(f"0-{rank}")
            and isinstance(fields, list)
            and len(fields) == len(_RECEIPT_FIELDS)
            and all(map(conforms, fields, _RECEIPT_FIELDS))
            and (receipt := Receipt(*fields)).work.isalnum() == bool(receipt.work)
            and [len(sums) for sums in receipt.sums]
            == [len(FileSums._fields)] * len(receipt.tickets)
        ):
            found[int(rank)] = receipt._replace(sums=[FileSums(*sums) for sums in receipt.sums])
    return found
