"""Reading, writing and removing small objects, and keeping the listings true."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import PurePosixPath
from zlib import crc32

from stratckpt.storage.s3.listings import Listings
from stratckpt.storage.s3.reading import read_whole
from stratckpt.storage.s3.service import Service, UnsupportedError, key_of, version_of
from stratckpt.storage.store import ChangedError, Status, StoreError

_LONGEST_COMPARED_BYTES = 1 << 20


class Objects:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.listings = Listings(service)

    def read(self, path: PurePosixPath, limit: int) -> bytes | None:
        with self.listings.telling_absence(path):
            return read_whole(self.service, path, limit)

    def put(self, path: PurePosixPath, data: bytes, **conditions: str) -> None:
        checksum = self.service.checksum(crc32(data))
        response = self.service.request("put_object", path, Body=data, **checksum, **conditions)
        self.listings.add(path, Status(len(data), version_of(response)))

    def put_if(
        self, path: PurePosixPath, data: bytes, allows: Callable[[bytes | None], bool]
    ) -> bool:
        present, etag = self._with_etag(path)
        if not allows(present):
            return False
        condition = {"IfMatch": f'"{etag}"'} if etag else {"IfNoneMatch": "*"}
        if self.service.connection.takes_conditions:
            try:
                self.put(path, data, **condition)
            except (ChangedError, FileNotFoundError):
                latest, latest_etag = self._with_etag(path)
                if not etag or latest_etag != etag:
                    self.listings.forget()
                    return latest == data  # An earlier attempt's answer may have been lost.
            except UnsupportedError:
                pass
            else:
                return True
            self.service.connection.takes_conditions = False  # It refused a met condition.
        self.put(path, data)
        return True

    def delete(self, path: PurePosixPath, attempts: int | None = None) -> None:
        send = partial(self.service.send, "delete_object", Key=key_of(path))
        with suppress(FileNotFoundError):
            self.service.retrying(send, path, attempts=attempts)
        self.listings.drop(path)

    def delete_folder(self, path: PurePosixPath) -> None:
        """Delete an empty folder: consoles mark one with an object, and some services keep it."""
        if path != path.parent and not self.listings.entries(path):
            send = partial(self.service.send, "delete_object", Key=f"{key_of(path)}/")
            with suppress(StoreError, FileNotFoundError):
                self.service.retrying(send, path)
            self.listings.drop(path)

    def _with_etag(self, path: PurePosixPath) -> tuple[bytes | None, str | None]:
        def attempt() -> tuple[bytes, str]:
            response = self.service.send("get_object", Key=key_of(path))
            with closing(response["Body"]) as body:
                is_short = response.get("ContentLength", 0) <= _LONGEST_COMPARED_BYTES
                return body.read() if is_short else b"", version_of(response)

        with suppress(FileNotFoundError), self.listings.telling_absence(path):
            return self.service.retrying(attempt, path)
        return None, None
