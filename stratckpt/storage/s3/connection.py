"""The botocore client that a process shares, set up from the usual AWS_* variables."""

import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore import handlers
from botocore.config import Config
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.exceptions import BotoCoreError, ClientError, ProfileNotFound

from stratckpt.storage.listing import REQUESTS_AT_ONCE
from stratckpt.storage.store import StoreError

KEYS_HINT = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_OBS_DOMAIN = "myhuaweicloud.com"
_CONNECT_SECONDS = 4
_SILENCE_SECONDS = 20
_ATTEMPTS = 10
_KEPT_CONNECTIONS = 128

_connecting = threading.Lock()


class Connection:
    def __init__(self, scheme: str) -> None:
        session = botocore.session.get_session()
        region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
        endpoint = _endpoint(session, scheme, region)
        host = (urlsplit(endpoint).hostname or "") if endpoint else ""
        self.is_obs = scheme == "obs" or host.endswith(f".{_OBS_DOMAIN}")
        if session.get_credentials() is None:
            raise StoreError("no keys for object storage were found", hint=KEYS_HINT)
        self.client: Any = session.create_client(
            "s3", region, endpoint_url=endpoint, config=_config(self.is_obs and "." in host)
        )
        self.client.meta.events.register("before-call.s3.UploadPart", _mark_as_binary)
        if self.is_obs:  # With encoded names, its parallel file system repeats the first page.
            event = "before-parameter-build.s3.ListObjects"
            self.client.meta.events.unregister(event, handlers.set_list_objects_encoding_type_url)
        address = urlsplit(self.client.meta.endpoint_url)
        self.endpoint = f"{address.scheme}://{address.netloc.rpartition('@')[2]}"
        self.attempts = max(1, session.get_config_variable("max_attempts") or _ATTEMPTS)
        checksums = session.get_config_variable("request_checksum_calculation")
        self.sends_checksums = checksums.lower() != "when_required"
        self.has_answered = False
        self.pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
        """For work that waits for nothing else in the pool."""
        self._credentials = session.get_credentials()

    def without_secrets(self, text: str) -> str:
        for secret in filter(None, self._credentials.get_frozen_credentials()[:3]):
            text = text.replace(secret, "…")
        return text


def connect(scheme: str) -> Connection:
    settings = frozenset((k, os.environ[k]) for k in os.environ if k.startswith("AWS_"))
    with _connecting:
        return _connection(scheme, settings, os.getpid())


@lru_cache(maxsize=4)
def _connection(scheme: str, settings: object, process: int) -> Connection:
    """Other settings need another client, and so does a forked process."""
    log = logging.getLogger("botocore")
    if log.level == logging.NOTSET:  # Its debug lines hold the key's ID and the session token.
        log.setLevel(max(logging.INFO, log.getEffectiveLevel()))
    try:
        return Connection(scheme)
    except ProfileNotFound as error:
        reason = str(error)
    except (BotoCoreError, ClientError, ValueError) as error:  # Its text may quote a secret.
        reason = type(error).__name__
    raise StoreError(
        f"the settings for object storage cannot be used: {reason}",
        hint=f"check the AWS_* variables and ~/.aws; {KEYS_HINT}",
    )


def _endpoint(session: Any, scheme: str, region: str | None) -> str | None:
    """None for Amazon's own."""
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
    """SeaweedFS tries to compress a part that has no type, and takes over twice as long."""
    params["headers"]["Content-Type"] = "application/octet-stream"


def _config(has_bucket_in_host: bool) -> Any:
    addressing = {"addressing_style": "virtual"} if has_bucket_in_host else {}
    return Config(
        connect_timeout=_CONNECT_SECONDS,
        read_timeout=_SILENCE_SECONDS,
        max_pool_connections=_KEPT_CONNECTIONS,
        retries={"total_max_attempts": 1},  # `Service` retries, as botocore cannot once it streams.
        parameter_validation=False,
        # Uploads carry a CRC-32 in a header. It costs far less than a signed SHA-256, and more
        # services take it than take the trailer that botocore would send.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False, **addressing},
    )
