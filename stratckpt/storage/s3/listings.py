"""What a bucket's folders hold, listed once and then kept true by our own writes."""

import errno
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from stratckpt.storage.s3.service import Service, key_of, version_of
from stratckpt.storage.store import AccessDeniedError, Status, StoreError

FOLDER = Status(0, "", is_folder=True)


@dataclass
class _Folder:
    turn: threading.Lock = field(default_factory=threading.Lock)
    """Held while the folder is listed, so that a write meanwhile is applied afterwards."""
    entries: dict[str, Status] | None = None
    is_costly: bool = False
    """Whether it is too long to list for the sake of one name, or may not be listed."""


class Listings:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._folders: dict[PurePosixPath, _Folder] = {}

    def forget(self) -> None:
        self._folders = {}

    def entries(self, path: PurePosixPath) -> Mapping[str, Status]:
        if self._is_known_absent(path):
            return {}
        folder = self._folder(path)
        with folder.turn:
            if folder.entries is None:
                pages = self._pages(path)
                folder.entries = _entries(path, [page for page, _ in pages])
            return dict(folder.entries)

    def status(self, path: PurePosixPath) -> Status | None:
        if path == path.parent:
            self._glance(path)  # Raises if there is no such bucket.
            return FOLDER
        if self._is_known_absent(path):
            return None
        if (siblings := self._glance(path.parent)) is not None:
            return siblings.get(path.name)
        return self._status_alone(path)

    @contextmanager
    def telling_absence(self, path: PurePosixPath) -> Iterator[None]:
        """Within this, reading an absent object raises `FileNotFoundError`.

        Keys that may not list the whole bucket get a 403 for an absent object.
        """
        try:
            yield
        except AccessDeniedError:
            send = partial(self._service.send, self._operation, Prefix=key_of(path), MaxKeys=1)
            listed = self._service.retrying(send, path).get("Contents", ())
            if any(item["Key"] == key_of(path) for item in listed):
                raise
            name = self._service.url(path)
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from None

    def add(self, path: PurePosixPath, status: Status) -> None:
        for parent in path.parents:
            folder = self._folder(parent)
            with folder.turn:
                if folder.entries is not None:
                    folder.entries[path.name] = status
            path, status = parent, FOLDER

    def drop(self, path: PurePosixPath) -> None:
        """Note a removal. As on a disk, an emptied folder stays until it is dropped itself."""
        folder = self._folder(path.parent)
        with folder.turn:
            if folder.entries is not None:
                folder.entries.pop(path.name, None)

    def _status_alone(self, path: PurePosixPath) -> Status | None:
        """A file's status, found without a listing of its parent."""
        try:
            if self.entries(path):
                return FOLDER
        except AccessDeniedError:
            return self._head(path)
        with suppress(AccessDeniedError):  # The keys are for what lies in this empty folder.
            return self._head(path)
        return None

    def _head(self, path: PurePosixPath) -> Status | None:
        with suppress(FileNotFoundError), self.telling_absence(path):
            head = self._service.request("head_object", path)
            return Status(head["ContentLength"], version_of(head))
        return None

    def _folder(self, path: PurePosixPath) -> _Folder:
        return self._folders.get(path) or self._folders.setdefault(path, _Folder())

    def _is_known_absent(self, path: PurePosixPath) -> bool:
        """Whether `path` is missing from the nearest folder above it that has been listed."""
        for parent in path.parents:
            if (entries := self._folder(parent).entries) is not None:
                return path.name not in entries
            path = parent
        return False

    def _glance(self, path: PurePosixPath) -> Mapping[str, Status] | None:
        """A folder's entries, unless they take more than one request."""
        folder = self._folder(path)
        with folder.turn:
            if folder.entries is None and not folder.is_costly:
                with suppress(AccessDeniedError):  # Keys are often confined to one folder.
                    page, is_last = next(self._pages(path))
                    folder.entries = _entries(path, [page]) if is_last else None
                folder.is_costly = folder.entries is None
            return folder.entries

    @property
    def _operation(self) -> str:
        """The request that lists. Not all of OBS has the newer kind."""
        return "list_objects" if self._service.connection.is_obs else "list_objects_v2"

    def _pages(self, path: PurePosixPath) -> Iterator[tuple[Any, bool]]:
        """A folder's listing a page at a time, each with whether it is the last."""
        service, after = self._service, dict[str, str]()
        send = partial(service.send, self._operation, Prefix=_prefix(path), Delimiter="/")
        while True:
            page = service.retrying(partial(send, **after), path)
            yield page, not page.get("IsTruncated")
            if not page.get("IsTruncated"):
                return
            if service.connection.is_obs:
                following = {"Marker": page.get("NextMarker")}
            else:
                following = {"ContinuationToken": page.get("NextContinuationToken")}
            if following == after or not all(following.values()):
                raise StoreError("the service's listing has no end", where=service.url(path))
            after = following


def _prefix(folder: PurePosixPath) -> str:
    return f"{key_of(folder)}/".lstrip("/")


def _entries(folder: PurePosixPath, pages: list[Any]) -> dict[str, Status]:
    """A folder's entries, from the pages of its listing.

    Some tools mark a folder with an empty object, whose name may lack the slash.
    """
    skip = len(_prefix(folder))
    found = {
        item["Key"][skip:]: Status(item["Size"], version_of(item))
        for page in pages
        for item in page.get("Contents", ())
    }
    found |= {item["Prefix"][skip:]: FOLDER for p in pages for item in p.get("CommonPrefixes", ())}
    named = {name.rstrip("/"): FOLDER if "/" in name else status for name, status in found.items()}
    return {name: status for name, status in named.items() if name not in ("", ".", "..")}
