"""Requests to one bucket: retrying those that may pass, and explaining those that fail."""

import base64
import errno
import os
import random
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import copy_context
from functools import cached_property
from itertools import count
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import urlsplit

import urllib3.exceptions
from botocore import exceptions
from botocore.parsers import ResponseParserError

from stratckpt.storage.s3.connection import KEYS_HINT, Connection, connect, redirected_to
from stratckpt.storage.store import AccessDeniedError, StoreError, changed

Result = TypeVar("Result")

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 20  # As in botocore's standard mode, whose codes these are too.
_ATTEMPTS_AT_FIRST_CONTACT = 4
_FIRST_CONTACT_SECONDS = 6
_BROKEN_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
    ResponseParserError,
)
_REDIRECTS = (302, 307)
_PASSING_STATUSES = (*_REDIRECTS, 408, 429, 500, 502, 503, 504, 509)
_NO_RESULT = "NoResult"
_PASSING_CODES = (
    _NO_RESULT,
    *"""BadDigest ConditionalRequestConflict IncompleteBody InternalError OperationAborted
    PriorRequestNotComplete RequestLimitExceeded RequestThrottled RequestTimeout ServiceUnavailable
    SlowDown Throttling""".split(),
)
_RESULTS = {
    "complete_multipart_upload": ("ETag", "Key"),
    "create_multipart_upload": ("UploadId",),
    "list_objects": ("IsTruncated", "Name"),
    "list_objects_v2": ("IsTruncated", "Name"),
    "upload_part": ("ETag",),
}
"""A 200 may be sent before the work is done. Only one of these keys shows that it was."""
_EXPIRED_KEYS = ("ExpiredToken", "TokenRefreshRequired")
_WRONG_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken")
_WRONG_REGION = ("PermanentRedirect", "AuthorizationHeaderMalformed")
_ENDPOINT_HINT = "check AWS_ENDPOINT_URL and AWS_REGION"
_CARRY_ON_HINT = "run the same command again; a reshard carries on from its finished ranks"


class UploadGoneError(StoreError):
    """The multipart upload has been completed or aborted."""


class UnsupportedError(StoreError):
    """The service lacks an operation, or one of its headers."""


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
        results = _RESULTS.get(operation, ())
        if results and all(response.get(key) in (None, "", {}) for key in results):
            raise exceptions.ClientError({"Error": {"Code": _NO_RESULT}}, operation)
        return response

    def retrying(
        self, attempt: Callable[[], Result], path: PurePosixPath, *, attempts: int | None = None
    ) -> Result:
        """Make `attempt` until it passes, fails for good, or has been made often enough."""
        return copy_context().run(self._retrying, attempt, path, attempts)

    def at_once(self, work: Callable[[Any], Result], items: Iterable[Any]) -> list[Result]:
        """`map` in the connection's thread pool. `work` must not itself call this."""
        items = list(items)
        return list((self.connection.pool.map if len(items) > 1 else map)(work, items))

    def checksum(self, crc32: int) -> dict[str, str]:
        """The argument with which the service checks what it is sent."""
        encoded = base64.b64encode(crc32.to_bytes(4, "big")).decode()
        return {"ChecksumCRC32": encoded} if self.connection.sends_checksums else {}

    def _retrying(
        self, attempt: Callable[[], Result], path: PurePosixPath, attempts: int | None
    ) -> Result:
        started, has_answered = time.monotonic(), self.connection.has_answered
        for made in count(1):
            connection = self.connection
            try:
                return attempt()
            except exceptions.ClientError as error:
                has_answered = connection.has_answered = True
                failure, may_pass = self._refusal(error.response, path)
                redirected_to.set(_redirect(error.response, connection.endpoint))
                if _status_of(error.response) in (400, 401, 403) and self._has_new_keys(connection):
                    continue
            except _BROKEN_CONNECTION as error:
                has_answered = has_answered or connection.has_answered
                failure = self._breakage(error, path, has_answered=has_answered)
                redirected_to.set(None)
                may_pass = has_answered or (
                    made < _ATTEMPTS_AT_FIRST_CONTACT
                    and time.monotonic() - started < _FIRST_CONTACT_SECONDS
                )
            except (exceptions.BotoCoreError, RuntimeError, ValueError) as error:
                if self._has_new_keys(connection):
                    continue
                failure, may_pass = self._not_sent(error, path), False
            if not may_pass or made >= (attempts or connection.attempts):
                break
            pause = min(_FIRST_PAUSE_SECONDS * 2 ** (made - 1), _LONGEST_PAUSE_SECONDS)
            time.sleep(pause * random.uniform(0.5, 1))
        if may_pass:  # Use short timeouts for the requests that clear up after this failure.
            connection.has_answered = False
        raise failure  # Outside `except`, so that botocore's error is in no traceback.

    def _has_new_keys(self, used: Connection) -> bool:
        """Connect again, and return whether the keys have changed.

        Temporary keys are renewed in their file, perhaps in the middle of a command.
        """
        self.connection = connect(self.scheme)
        self.connection.has_answered |= used.has_answered
        return self.connection is not used

    def _not_sent(self, error: Exception, path: PurePosixPath) -> StoreError:
        """The error for a request that was not sent.

        `error`'s text is left out: it may hold a secret.
        """
        if isinstance(error, RuntimeError) and "expired" in str(error):  # botocore has no type.
            return _expired(self.url(path))
        message = f"the request cannot be made: {type(error).__name__}"
        return StoreError(
            message, where=self.url(path), hint="check the AWS_* variables and ~/.aws"
        )

    def _refusal(self, response: Any, path: PurePosixPath) -> tuple[Exception, bool]:
        """The error to raise, and whether another attempt may succeed."""
        url, endpoint = self.url(path), self.connection.endpoint
        status = _status_of(response)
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
        elif code in _EXPIRED_KEYS:
            error = _expired(url)
        elif code == "RequestTimeTooSkewed":
            message = f"this machine's clock is too far from that of {endpoint}"
            error = StoreError(message, where=url, hint="set the clock")
        elif code == "NotImplemented" or status == 501:
            error = UnsupportedError(f"{endpoint} does not support the request", where=url)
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

    def _breakage(self, error: Exception, path: PurePosixPath, *, has_answered: bool) -> StoreError:
        url, endpoint = self.url(path), self.connection.endpoint
        if has_answered:
            return StoreError(f"lost the connection to {endpoint}", where=url, hint=_CARRY_ON_HINT)
        if isinstance(error, exceptions.SSLError):
            hint = f"{_ENDPOINT_HINT}; AWS_CA_BUNDLE names a private certificate authority"
            return StoreError(f"cannot reach {endpoint} over TLS", where=url, hint=hint)
        how = " through the proxy" if isinstance(error, exceptions.ProxyConnectionError) else ""
        return StoreError(f"cannot reach {endpoint}{how}", where=url, hint=_ENDPOINT_HINT)


def may_be_at_work(error: Exception) -> bool:
    """Whether a request that `send` raised this for may yet be carried out."""
    if isinstance(error, exceptions.ClientError):
        return _status_of(error.response) == 504
    return isinstance(error, _BROKEN_CONNECTION)


def _status_of(response: Any) -> int | None:
    status: int | None = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


def _redirect(response: Any, endpoint: str) -> str | None:
    """Where to send a request next. It is signed, so it stays within the endpoint's domain."""
    if _status_of(response) not in _REDIRECTS:
        return None
    location = str(response["ResponseMetadata"].get("HTTPHeaders", {}).get("location", ""))
    with suppress(ValueError):
        old, new = urlsplit(endpoint), urlsplit(location)
        labels = (old.hostname or "").split(".")
        domain = ".".join(labels[1:] if len(labels) > 3 and not labels[-1].isdigit() else labels)
        if new.scheme in (old.scheme, "https") and f".{new.hostname}".endswith(f".{domain}"):
            return location
    return None


def _expired(url: str) -> StoreError:
    hint = f"renew them, and {_CARRY_ON_HINT}"
    return StoreError("the keys for object storage have expired", where=url, hint=hint)


def key_of(path: PurePosixPath) -> str:
    return str(path).lstrip("/")


def version_of(response: Any) -> str:
    """A response's ETag, unquoted. Some services quote it in a header, but not in a listing."""
    return str(response.get("ETag", "")).strip('"')
