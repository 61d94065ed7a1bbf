"""Objects in S3, or in a service that speaks its protocol, such as OBS."""

import posixpath
import re
from importlib.util import find_spec
from pathlib import PurePosixPath

from stratckpt.errors import StratckptError
from stratckpt.storage.store import Store

_BUCKET_NAME = re.compile(r"[A-Za-z0-9._-]{1,255}")
_LONGEST_KEY_BYTES = 1024


def parse_url(scheme: str, bucket: str, key: str) -> tuple[PurePosixPath, Store]:
    """A URL's path and store. One that is refused is not quoted, as it may hold a secret."""
    if not _BUCKET_NAME.fullmatch(bucket) or "?" in key:
        raise StratckptError(
            f"an {scheme}:// URL is a bucket's name and a path, without keys, a port or a query",
            hint=f"write {scheme}://BUCKET/PATH, and set AWS_ACCESS_KEY_ID, "
            "AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL",
        )
    encoded = key.encode(errors="replace")
    if encoded.decode() != key or len(encoded) > _LONGEST_KEY_BYTES:
        raise StratckptError(
            f"a path in a bucket is UTF-8 text of at most {_LONGEST_KEY_BYTES:,} bytes",
            where=f"{scheme}://{bucket}",
        )
    if not find_spec("botocore"):
        raise StratckptError(
            f"{scheme}:// URLs need botocore", hint="install stratckpt with its [cloud] extra"
        )
    from stratckpt.storage.s3.bucket import Bucket

    return PurePosixPath(posixpath.normpath("/" + key.lstrip("/"))), Bucket(scheme, bucket)
