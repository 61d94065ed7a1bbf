"""Writing and removing small objects, and keeping the listings true."""

from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from zlib import crc32

from stratckpt.storage.s3.listings import Listings
from stratckpt.storage.s3.service import Service, key_of, version_of
from stratckpt.storage.store import Status, StoreError


class Objects:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.listings = Listings(service)

    def put(self, path: PurePosixPath, data: bytes) -> None:
        checksum = self.service.checksum(crc32(data))
        response = self.service.request("put_object", path, Body=data, **checksum)
        self.listings.add(path, Status(len(data), version_of(response)))

    def delete(self, path: PurePosixPath, attempts: int | None = None) -> None:
        send = partial(self.service.send, "delete_object", Key=key_of(path))
        with suppress(FileNotFoundError):
            self.service.retrying(send, path, attempts=attempts)
        self.listings.drop(path)

    def delete_folder(self, path: PurePosixPath) -> None:
        """If it is empty. Consoles mark a folder with an object, and some services keep folders."""
        if path != path.parent and not self.listings.entries(path):
            send = partial(self.service.send, "delete_object", Key=f"{key_of(path)}/")
            with suppress(StoreError, FileNotFoundError):
                self.service.retrying(send, path)
            self.listings.drop(path)
