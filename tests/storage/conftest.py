import logging
import os
import uuid

import pytest

from stratckpt.storage.s3 import service, uploads
from tests.storage.memory import Memory
from tests.storage.proxy import Proxy
from tests.storage.support import KEY, SECRET, SMALL, TOKEN, Bucket, client_for


@pytest.fixture(scope="session")
def servers():
    """The proxy, and a client that goes round it."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    proxy = Proxy(moto.get_host_and_port())
    yield proxy, client_for("http://{}:{}".format(*proxy.upstream))
    proxy.shutdown()
    moto.stop()


@pytest.fixture
def proxy(servers, monkeypatch):
    """All settings lead here, so that no client looks anywhere else."""
    proxy, _ = servers
    proxy.reset()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": proxy.url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": TOKEN,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(service, "_FIRST_PAUSE_SECONDS", 0)
    return proxy


@pytest.fixture
def bucket(proxy, servers):
    bucket = Bucket(servers[1], f"runs-{uuid.uuid4().hex[:8]}")
    bucket.client.create_bucket(Bucket=bucket.name)
    return bucket


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    return SMALL.save_run(tmp_path_factory.mktemp("cloud") / "run")


@pytest.fixture
def memory(monkeypatch):
    """Every URL leads to this."""
    memory = Memory()
    monkeypatch.setattr(service, "connect", lambda scheme: memory)
    monkeypatch.setattr(service, "_FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(uploads, "_COMPLETION_SECONDS", 0.2)
    monkeypatch.setattr(uploads, "_COMPLETION_PAUSE_SECONDS", 0.01)
    return memory
