"""A bucket as a `Store`. A folder is a prefix that some key has."""

import errno
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from stratckpt.storage.s3.drafts import UploadDraft
from stratckpt.storage.s3.objects import Objects
from stratckpt.storage.s3.reading import ObjectSource
from stratckpt.storage.s3.service import Service
from stratckpt.storage.s3.uploads import Uploads
from stratckpt.storage.store import Draft, Source, Status, Store, Ticket


class Bucket(Store):
    """One bucket. Each URL that a command is given gets its own, so no listing outlives it."""

    is_remote = True

    def __init__(self, scheme: str, name: str) -> None:
        self._service = Service(scheme, name)
        self._objects = Objects(self._service)
        self._listings = self._objects.listings
        self._uploads = Uploads(self._objects)

    def __eq__(self, other: object) -> bool:
        """Equal by name, since with AWS_ENDPOINT_URL set, s3:// and obs:// are one service."""
        return isinstance(other, Bucket) and other._service.bucket == self._service.bucket

    def __hash__(self) -> int:
        return hash(self._service.bucket)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the name. Another process finds the endpoint and keys in its own settings."""
        return Bucket, (self._service.scheme, self._service.bucket)

    def name_of(self, path: PurePosixPath) -> str:
        return self._service.url(path)

    def resolve(self, path: PurePosixPath) -> PurePosixPath:
        return PurePosixPath(posixpath.normpath(path))

    def status(self, path: PurePosixPath) -> Status | None:
        return self._listings.status(path)

    def entries(self, folder: PurePosixPath) -> Mapping[str, bool]:
        return {name: status.is_folder for name, status in self._listings.entries(folder).items()}

    def open(self, path: PurePosixPath, expected: Status | None) -> Source:
        status = expected or self.status(path)
        if status is None or status.is_folder:
            code = errno.EISDIR if status else errno.ENOENT
            raise OSError(code, os.strerror(code), self.name_of(path))
        return ObjectSource(self._service, path, status, reads_ahead=expected is None)

    def read(self, path: PurePosixPath, limit: int) -> bytes | None:
        if path == path.parent:  # Without a key, the request would be for a listing.
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), self.name_of(path))
        return self._objects.read(path, limit)

    def put(
        self, path: PurePosixPath, data: bytes, *, via: PurePosixPath | None, sync: bool
    ) -> None:
        self._objects.put(path, data)

    def put_all(self, files: Mapping[PurePosixPath, bytes], via: PurePosixPath) -> None:
        self._service.at_once(lambda path: self._objects.put(path, files[path]), files)

    def put_if(
        self, path: PurePosixPath, data: bytes, allows: Callable[[bytes | None], bool]
    ) -> bool:
        return self._objects.put_if(path, data, allows)

    def create(
        self, paths: Sequence[PurePosixPath], size: int, via: PurePosixPath, *, link: bool
    ) -> Draft:
        return UploadDraft(self._uploads, paths, size, via)

    def commit(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> None:
        self._uploads.complete(ticket, path, via)

    def is_waiting(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> bool:
        return self._uploads.is_waiting(ticket, path)

    def is_committed(self, ticket: Ticket, path: PurePosixPath) -> bool:
        return self._uploads.is_completed(ticket, path)

    def discard(self, ticket: Ticket, path: PurePosixPath, via: PurePosixPath) -> None:
        self._uploads.abandon(ticket, path, via)

    def discard_drafts(self, via: PurePosixPath, keeping: Sequence[Ticket]) -> None:
        self._uploads.abort_noted(via, keeping)

    def discard_drafts_of(self, path: PurePosixPath, via: PurePosixPath) -> None:
        self._uploads.abort_noted(via, (), of=path)

    def remove(self, path: PurePosixPath) -> None:
        if (status := self.status(path)) and status.is_folder:
            self._objects.delete_folder(path)
        elif status:
            self._objects.delete(path)

    def make_folder(self, path: PurePosixPath) -> None:
        """Do nothing: a folder appears with its first object."""

    def sync_folder(self, path: PurePosixPath) -> None:
        """Do nothing: an object is durable once the service has answered."""

    def free_bytes(self, path: PurePosixPath) -> None:
        return None

    def refresh(self) -> None:
        self._listings.forget()
