"""Requests to one bucket: retrying those that may pass, and explaining those that fail."""

import base64
import errno
import os
import random
import time
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import count
from pathlib import PurePosixPath
from typing import Any, TypeVar

import urllib3.exceptions
from botocore import exceptions

from stratckpt.storage.s3.connection import KEYS_HINT, Connection, connect
from stratckpt.storage.store import AccessDeniedError, StoreError, changed

Result = TypeVar("Result")

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 15
_ATTEMPTS_AT_FIRST_CONTACT = 4
_FIRST_CONTACT_SECONDS = 6
_BROKEN_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PASSING_CODES = ("SlowDown", "RequestTimeout", "OperationAborted", "BadDigest", "IncompleteBody")
_WRONG_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "ExpiredToken")
_WRONG_REGION = ("PermanentRedirect", "AuthorizationHeaderMalformed")
_ENDPOINT_HINT = "check AWS_ENDPOINT_URL and AWS_REGION"
_CARRY_ON_HINT = "run the same command again; a reshard carries on from its finished ranks"


class UploadGoneError(StoreError):
    """The multipart upload has been completed or aborted."""


class Service:
    def __init__(self, scheme: str, bucket: str) -> None:
        self.scheme = scheme
        self.bucket = bucket

    @cached_property
    def connection(self) -> Connection:
        return connect(self.scheme)

    def url(self, path: PurePosixPath) -> str:
        return f"{self.scheme}://{self.bucket}/{key_of(path)}".removesuffix("/")

    def request(self, operation: str, path: PurePosixPath, **arguments: Any) -> Any:
        """One of botocore's operations on the object at `path`."""
        return self.retrying(lambda: self.send(operation, Key=key_of(path), **arguments), path)

    def send(self, operation: str, **arguments: Any) -> Any:
        """A single attempt, for use within `retrying`."""
        response = getattr(self.connection.client, operation)(Bucket=self.bucket, **arguments)
        self.connection.has_answered = True
        return response

    def retrying(
        self, attempt: Callable[[], Result], path: PurePosixPath, *, attempts: int | None = None
    ) -> Result:
        """An endpoint that has never answered is soon given up, since it is probably mistyped."""
        connection, started = self.connection, time.monotonic()
        for made in count(1):
            try:
                return attempt()
            except exceptions.ClientError as error:
                connection.has_answered = True
                failure, may_pass = self._refusal(error.response, path)
            except _BROKEN_CONNECTION as error:
                failure = self._breakage(error, path)
                may_pass = connection.has_answered or (
                    made < _ATTEMPTS_AT_FIRST_CONTACT
                    and time.monotonic() - started < _FIRST_CONTACT_SECONDS
                )
            except (exceptions.BotoCoreError, ValueError) as error:  # Its text may quote a secret.
                message = f"the request cannot be made: {type(error).__name__}"
                hint = "check the AWS_* variables and ~/.aws"
                failure, may_pass = StoreError(message, where=self.url(path), hint=hint), False
            if not may_pass or made >= (attempts or connection.attempts):
                break
            pause = min(_FIRST_PAUSE_SECONDS * 2 ** (made - 1), _LONGEST_PAUSE_SECONDS)
            time.sleep(pause * random.uniform(0.5, 1))
        if may_pass:  # Clearing up after this failure is not to wait as long again.
            connection.has_answered = False
        raise failure  # Outside `except`, so that botocore's error is in no traceback.

    def at_once(self, work: Callable[[Any], Result], items: Iterable[Any]) -> list[Result]:
        """`map`, for work that does not itself call this."""
        items = list(items)
        return list((self.connection.pool.map if len(items) > 1 else map)(work, items))

    def checksum(self, crc32: int) -> dict[str, str]:
        """The argument with which the service checks what it is sent."""
        encoded = base64.b64encode(crc32.to_bytes(4, "big")).decode()
        return {"ChecksumCRC32": encoded} if self.connection.sends_checksums else {}

    def _refusal(self, response: Any, path: PurePosixPath) -> tuple[Exception, bool]:
        """The error to raise, and whether another attempt may succeed."""
        url, endpoint = self.url(path), self.connection.endpoint
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        code = response.get("Error", {}).get("Code") or str(status)
        if status in _PASSING_STATUSES or code in _PASSING_CODES:
            message = f"{endpoint} is too busy, or failing ({code})"
            return StoreError(message, where=url, hint=_CARRY_ON_HINT), True
        error: Exception
        if code == "NoSuchBucket":
            message = f"there is no bucket {self.bucket} at {endpoint}"
            error = StoreError(message, where=url, hint=f"check its name; {_ENDPOINT_HINT}")
        elif code == "NoSuchUpload":
            message = "its upload was aborted, perhaps by another command that writes the same file"
            error = UploadGoneError(message, where=url, hint=_CARRY_ON_HINT)
        elif code in _WRONG_KEYS:
            message = f"{endpoint} does not accept the keys ({code})"
            error = StoreError(message, where=url, hint=KEYS_HINT)
        elif code in _WRONG_REGION or status == 301:
            message = f"the bucket is in another region ({code})"
            error = StoreError(message, where=url, hint=_ENDPOINT_HINT)
        elif code in ("AccessDenied", "401", "403"):
            hint = "check the keys, and what the bucket's policy allows them"
            error = AccessDeniedError(f"access is denied by {endpoint}", where=url, hint=hint)
        elif status == 404:
            error = FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
        elif status == 412:
            error = changed(url)
        else:
            said = f"{code}: {response.get('Error', {}).get('Message') or 'no reason given'}"
            said = self.connection.without_secrets(said).partition("\n")[0][:200]
            error = StoreError(f"{endpoint} refused the request ({said})", where=url)
        return error, False

    def _breakage(self, error: Exception, path: PurePosixPath) -> StoreError:
        url, endpoint = self.url(path), self.connection.endpoint
        if self.connection.has_answered:
            return StoreError(f"lost the connection to {endpoint}", where=url, hint=_CARRY_ON_HINT)
        if isinstance(error, exceptions.SSLError):
            hint = f"{_ENDPOINT_HINT}; AWS_CA_BUNDLE names a private certificate authority"
            return StoreError(f"cannot reach {endpoint} over TLS", where=url, hint=hint)
        how = " through the proxy" if isinstance(error, exceptions.ProxyConnectionError) else ""
        return StoreError(f"cannot reach {endpoint}{how}", where=url, hint=_ENDPOINT_HINT)


def key_of(path: PurePosixPath) -> str:
    return str(path).lstrip("/")


def version_of(response: Any) -> str:
    """Some services quote an ETag in a header, but not in a listing."""
    return str(response.get("ETag", "")).strip('"')
