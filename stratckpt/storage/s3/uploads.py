"""Multipart uploads, each with a note in the bucket, by which a later command can abort it.

1. Write the note. It names the uploads that others have under way to the same key.
2. Start the upload, and add its ID to the note.
3. Send the parts. No reader sees them.
4. Complete the upload, perhaps in another process, and remove the note.

A command that dies in step 2 leaves a note without an ID. Its upload is then the one to that key
which the note does not name.
"""

import json
import os
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import PurePosixPath
from typing import Any

from stratckpt.storage.s3.objects import Objects
from stratckpt.storage.s3.service import UploadGoneError, key_of, may_be_at_work, version_of
from stratckpt.storage.store import AccessDeniedError, Status, StoreError, Ticket

_NOTE_PREFIX = ".stratckpt-upload-"
_LONGEST_NOTE_BYTES = 1 << 20
_COMPLETION_SECONDS = 600  # "Several minutes", says the reference of CompleteMultipartUpload.
_COMPLETION_PAUSE_SECONDS = 1.0
_DRAFT_METADATA = "stratckpt-draft"


class Uploads:
    """One bucket's multipart uploads.

    A ticket has `draft` (the note), `upload` (the ID), `size` and `parts`.
    """

    def __init__(self, objects: Objects) -> None:
        self.service = objects.service
        self._objects = objects

    def start(self, path: PurePosixPath, via: PurePosixPath) -> Ticket:
        name = _note_prefix(path) + os.urandom(8).hex()
        note: dict[str, Any] = {"path": str(path), "others": self._under_way(path)}
        self._objects.put(via / name, json.dumps(note).encode())
        attempts = 0

        def create() -> str:
            nonlocal attempts
            attempts += 1
            arguments = {"Key": key_of(path), "Metadata": {_DRAFT_METADATA: name}}
            return str(self.service.send("create_multipart_upload", **arguments)["UploadId"])

        try:
            upload = self.service.retrying(create, path)
            if attempts > 1:  # The service may have started one whose answer was lost.
                self._abort_unnamed(path, note["others"], {upload})
            self._objects.put(via / name, json.dumps({**note, "upload": upload}).encode())
        except AccessDeniedError:
            self._objects.delete(via / name)
            raise
        return {"draft": name, "upload": upload}

    def complete(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> None:
        etags = enumerate(ticket["parts"].split(), 1)
        parts = {"Parts": [{"PartNumber": n, "ETag": f'"{etag}"'} for n, etag in etags]}
        upload = {"Key": key_of(path), "UploadId": ticket["upload"], "MultipartUpload": parts}
        deadline = 0.0

        def attempt() -> Any:
            nonlocal deadline
            try:
                return self.service.send("complete_multipart_upload", **upload)
            except Exception as error:
                if may_be_at_work(error):
                    deadline = time.monotonic() + _COMPLETION_SECONDS
                raise

        try:
            response = self.service.retrying(attempt, path)
        except (StoreError, FileNotFoundError) as error:
            # An earlier attempt may have succeeded with its answer lost, or may still be running.
            while not (response := self._completed(ticket["draft"], path)):
                if not isinstance(error, UploadGoneError) or time.monotonic() >= deadline:
                    raise
                time.sleep(_COMPLETION_PAUSE_SECONDS)
        self._objects.listings.add(path, Status(int(ticket["size"]), version_of(response)))
        self._objects.delete(via / ticket["draft"])

    def is_waiting(self, ticket: Ticket, path: PurePosixPath) -> bool:
        with suppress(UploadGoneError, FileNotFoundError):
            if upload := ticket.get("upload"):
                listed = self.service.request("list_parts", path, UploadId=upload, MaxParts=1)
                return bool(listed.get("Parts"))
        return False

    def is_completed(self, ticket: Ticket, path: PurePosixPath) -> bool:
        return "draft" in ticket and self._completed(ticket["draft"], path) is not None

    def abandon(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> None:
        """Abort an upload on the way out of a failure. It never raises; the note then stays."""
        with suppress(StoreError):
            self._abort(path, ticket["upload"], attempts=2)
            self._objects.delete(via / ticket["draft"], attempts=2)

    def abort_noted(
        self, via: PurePosixPath, keeping: Collection[Ticket], of: PurePosixPath | None = None
    ) -> None:
        """Abort the uploads that have a note in `via`, or only those `of` one file."""
        prefix = _NOTE_PREFIX if of is None else _note_prefix(of)
        names = self._objects.listings.entries(via).keys() - {t.get("draft") for t in keeping}
        kept = {ticket.get("upload", "") for ticket in keeping}
        notes = (via / name for name in names if name.startswith(prefix))
        self.service.at_once(partial(self._abort_by_note, kept=kept), notes)

    def _abort_by_note(self, note_path: PurePosixPath, kept: Collection[str]) -> None:
        try:
            note = json.loads(self._objects.read(note_path, _LONGEST_NOTE_BYTES) or b"")
            path, others = PurePosixPath(note["path"]), note["others"]
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            pass  # Another command has dealt with it, or it is damaged.
        else:
            if "upload" not in note:
                self._abort_unnamed(path, others, kept)
            elif not self._completed(note_path.name, path):
                self._abort(path, note["upload"])
        self._objects.delete(note_path)

    def _abort_unnamed(
        self, path: PurePosixPath, others: Collection[str] | None, kept: Collection[str]
    ) -> None:
        if others is not None:
            for upload in {*(self._under_way(path) or ())} - {*others, *kept}:
                self._abort(path, upload)

    def _abort(self, path: PurePosixPath, upload: str, attempts: int | None = None) -> None:
        send = partial(self.service.send, "abort_multipart_upload", Key=key_of(path))
        with suppress(UploadGoneError, FileNotFoundError):
            self.service.retrying(partial(send, UploadId=upload), path, attempts=attempts)

    def _under_way(self, path: PurePosixPath) -> list[str] | None:
        """The IDs of all uploads to a key. None if the keys may not list them."""
        send = partial(self.service.send, "list_multipart_uploads", Prefix=key_of(path))
        try:
            listed = self.service.retrying(send, path)
        except AccessDeniedError:
            return None
        found = [one["UploadId"] for one in listed.get("Uploads", ()) if one["Key"] == key_of(path)]
        return None if listed.get("IsTruncated") else found

    def _completed(self, draft: str, path: PurePosixPath) -> Any:
        """The object's headers, if it was made from this draft."""
        with suppress(FileNotFoundError), self._objects.listings.telling_absence(path):
            head = self.service.request("head_object", path)
            if draft in head.get("Metadata", {}).values():  # Services differ in a name's case.
                return head
        return None


def _note_prefix(path: PurePosixPath) -> str:
    return f"{_NOTE_PREFIX}{sha256(key_of(path).encode()).hexdigest()[:12]}-"
