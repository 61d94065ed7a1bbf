"""The botocore client that a process shares, set up from the usual AWS_* variables."""

import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore import handlers
from botocore.config import Config
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.exceptions import BotoCoreError, ClientError, ProfileNotFound

from stratckpt.storage.store import REQUESTS_AT_ONCE, StoreError

KEYS_HINT = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_OBS_DOMAIN = "myhuaweicloud.com"
_FIRST_CONNECT_SECONDS, _FIRST_SILENCE_SECONDS = 4, 20
_SILENCE_SECONDS = 60  # The default of Amazon's and Huawei's own clients.
_KEY_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}
_ATTEMPTS = 10
_KEPT_CONNECTIONS = 128

_connecting = threading.Lock()
redirected_to: ContextVar[str | None] = ContextVar("redirected_to", default=None)
"""Where the service has asked for the present request to be sent."""


class Connection:
    def __init__(self, scheme: str) -> None:
        session = botocore.session.get_session()
        region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
        endpoint = _endpoint(session, scheme, region)
        host = (urlsplit(endpoint).hostname or "") if endpoint else ""
        self.is_obs = scheme == "obs" or host.endswith(f".{_OBS_DOMAIN}")
        if session.get_credentials() is None:
            raise StoreError("no keys for object storage were found", hint=KEYS_HINT)
        self._session, self._region, self._endpoint = session, region, endpoint
        style = (session.get_config_variable("s3") or {}).get("addressing_style")
        needs_virtual = self.is_obs and "." in host and style in (None, "auto")
        self._addressing = {"addressing_style": "virtual"} if needs_virtual else {}
        self._hasty = self._new_client(_FIRST_CONNECT_SECONDS, _FIRST_SILENCE_SECONDS)
        self._patient: Any = None
        self._creating = threading.Lock()
        address = urlsplit(self._hasty.meta.endpoint_url)
        self.endpoint = f"{address.scheme}://{address.netloc.rpartition('@')[2]}"
        self.attempts = max(1, session.get_config_variable("max_attempts") or _ATTEMPTS)
        checksums = session.get_config_variable("request_checksum_calculation")
        self.sends_checksums = checksums.lower() != "when_required"
        self.has_answered = False
        self.takes_conditions = True
        """Whether a write may carry If-Match or If-None-Match, until the service refuses one."""
        self.pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
        """For work that waits for nothing else in the pool."""
        self._credentials = session.get_credentials()

    @property
    def client(self) -> Any:
        """The botocore client.

        Its timeouts are short until the endpoint answers, since a silent one is probably mistyped.
        """
        if not self.has_answered:
            return self._hasty
        with self._creating:  # urllib3 sends a body under the timeout for connecting.
            self._patient = self._patient or self._new_client(_SILENCE_SECONDS, _SILENCE_SECONDS)
        return self._patient

    def without_secrets(self, text: str) -> str:
        for secret in filter(None, self._credentials.get_frozen_credentials()[:3]):
            text = text.replace(secret, "…")
        return text

    def _new_client(self, connect_seconds: float, silence_seconds: float) -> Any:
        config = _config(connect_seconds, silence_seconds, self._addressing)
        client = self._session.create_client(
            "s3", self._region, endpoint_url=self._endpoint, config=config
        )
        client.meta.events.register("before-call.s3.UploadPart", _mark_as_binary)
        client.meta.events.register("before-sign.s3", _follow_redirect)
        if self.is_obs:  # With encoded names, its parallel file system repeats the first page.
            event = "before-parameter-build.s3.ListObjects"
            client.meta.events.unregister(event, handlers.set_list_objects_encoding_type_url)
        return client


def connect(scheme: str) -> Connection:
    """The shared connection. It is reused until the AWS_* variables or the key files change."""
    variables = frozenset((k, os.environ[k]) for k in os.environ if k.startswith("AWS_"))
    files = tuple(_version_of(os.environ.get(*item)) for item in _KEY_FILES.items())
    with _connecting:
        return _connection(scheme, (variables, files), os.getpid())


def _version_of(name: str) -> int | None:
    with suppress(OSError, RuntimeError):  # There is no such file, or no home.
        return hash(Path(name).expanduser().read_bytes())
    return None


@lru_cache(maxsize=4)
def _connection(scheme: str, settings: object, process: int) -> Connection:
    """A connection for these settings. A forked process needs one of its own."""
    log = logging.getLogger("botocore")
    if log.level == logging.NOTSET:  # Its debug lines hold the key's ID and the session token.
        log.setLevel(max(logging.INFO, log.getEffectiveLevel()))
    try:
        return Connection(scheme)
    except ProfileNotFound as error:
        reason = str(error)
    except (
        BotoCoreError,
        ClientError,
        RuntimeError,
        ValueError,
    ) as error:  # Its text may quote a secret.
        reason = type(error).__name__
    raise StoreError(
        f"the settings for object storage cannot be used: {reason}",
        hint=f"check the AWS_* variables and ~/.aws; {KEYS_HINT}",
    )


def _endpoint(session: Any, scheme: str, region: str | None) -> str | None:
    """The address of the service. None for Amazon's own."""
    provider = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3")
    if endpoint := provider.provide():
        if not endpoint.lower().startswith(("http://", "https://")) or "@" in endpoint:
            raise StoreError(
                "the endpoint is not a plain http:// or https:// address",
                hint="set AWS_ENDPOINT_URL to one such as https://HOST:PORT, without keys",
            )
        return str(endpoint)
    if scheme == "obs" and not region:
        raise StoreError(
            "obs:// URLs need a region or an endpoint",
            hint="set AWS_REGION to one such as cn-north-4, or set AWS_ENDPOINT_URL",
        )
    return f"https://obs.{region}.{_OBS_DOMAIN}" if scheme == "obs" else None


def _mark_as_binary(params: Any, **_: object) -> None:
    """Give a request a binary content type.

    SeaweedFS tries to compress a part that has no type, and takes over twice as long.
    """
    params["headers"]["Content-Type"] = "application/octet-stream"


def _follow_redirect(request: Any, **_: object) -> None:
    if location := redirected_to.get():
        request.url = urlsplit(location)._replace(query=urlsplit(request.url).query).geturl()


def _config(connect_seconds: float, silence_seconds: float, addressing: dict[str, str]) -> Any:
    return Config(
        connect_timeout=connect_seconds,
        read_timeout=silence_seconds,
        max_pool_connections=_KEPT_CONNECTIONS,
        retries={"total_max_attempts": 1},  # `Service` retries, as botocore cannot once it streams.
        parameter_validation=False,
        # Uploads carry a CRC-32 in a header. It costs far less than a signed SHA-256, and more
        # services take it than take the trailer that botocore would send.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False, **addressing},
    )
