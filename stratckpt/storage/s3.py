"""Objects in S3, or in a service that speaks its protocol."""

from stratckpt.errors import StratckptError
from stratckpt.storage.store import Store


def bucket(scheme: str, name: str) -> Store:
    raise StratckptError(f"{scheme}:// URLs are not supported", hint="copy the files to a disk")
