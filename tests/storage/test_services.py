"""What the documents of S3 and OBS call ordinary is lived with."""

import threading

import pytest

from stratckpt.storage.location import locate
from stratckpt.storage.s3 import connection
from stratckpt.storage.s3.service import _redirect
from tests.storage.memory import broken, refusal
from tests.storage.proxy import Refusal
from tests.support import cli, fails


def merge(run, url):
    return "merge", run, "--weights", "-o", f"{url}/full.ckpt"


def test_a_completion_that_outlasts_its_connection_is_waited_for(memory, run):
    looks, taken = [], {}

    def meddle(operation, arguments, carry_out):
        if operation == "complete_multipart_upload" and not taken:
            taken.update(upload=memory.uploads.copy(), complete=carry_out)
            memory.uploads.clear()
            raise broken()
        if operation == "head_object" and taken:
            looks.append(arguments)
            if len(looks) == 3:
                memory.uploads.update(taken["upload"])
                taken["complete"]()
        return carry_out()

    memory.meddle = meddle
    cli(*merge(run, memory.url))
    assert list(memory.objects) == ["full.ckpt"] and len(looks) == 3


@pytest.mark.parametrize("output", ["file", "folder"])
@pytest.mark.parametrize("loss", ["is not there", "has 5 bytes"])
def test_a_service_that_says_done_is_not_believed(memory, run, output, loss):
    def meddle(operation, arguments, carry_out):
        answer = carry_out()
        if operation == "complete_multipart_upload":
            data, metadata = memory.objects.pop(arguments["Key"])
            if loss != "is not there":
                memory.objects[arguments["Key"]] = data[:5], metadata
        return answer

    memory.meddle = meddle
    folder = "reshard", run, "--as", "ckpt", "-o", f"{memory.url}/out"
    fails(*(folder if output == "folder" else merge(run, memory.url)), saying=loss)
    assert not [key for key in memory.objects if key.endswith("record.json")]


def test_a_403_for_an_absent_key_is_told_from_a_refusal(memory, run):
    def meddle(operation, arguments, carry_out):
        key = arguments.get("Key", "")
        is_hidden = key not in memory.objects or key == "secret"
        if operation in ("get_object", "head_object") and is_hidden:
            raise refusal(403, "AccessDenied")
        return carry_out()

    memory.meddle, memory.objects["secret"] = meddle, (b"{}", {})
    cli("reshard", run, "--as", "ckpt", "-o", f"{memory.url}/out")
    cli("validate", f"{memory.url}/out")
    fails("convert", f"{memory.url}/secret", "-o", "-", saying="access is denied")


def test_a_redirect_is_followed(bucket, proxy):
    bucket.put("moved", b"here")
    there = {"Location": f"{proxy.url}/{bucket.name}/moved"}
    away = Refusal(307, "TemporaryRedirect", headers=there)
    proxy.fault = lambda request: away if request.target.endswith("/file") else None
    assert locate(f"{bucket.url}/file").read(9) == b"here"


@pytest.mark.parametrize(
    ("endpoint", "location", "is_followed"),
    [
        ("https://obs.r1.example.test", "https://runs.obs2.r1.example.test/k", True),
        ("https://obs.r1.example.test", "http://runs.obs.r1.example.test/k", False),
        ("https://s3.example.test", "https://other.test/k", False),
        ("https://s3.example.test", "https://evils3.example.test/k", False),
        ("http://192.0.2.1:9000", "http://193.0.2.1:9000/k", False),
    ],
)
def test_a_signed_request_stays_in_the_endpoints_domain(endpoint, location, is_followed):
    """The address is only worked out. Nothing is sent."""
    answer = {"ResponseMetadata": {"HTTPStatusCode": 307, "HTTPHeaders": {"location": location}}}
    assert _redirect(answer, endpoint) == (location if is_followed else None)


def test_a_service_that_has_answered_may_stall(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("AWS_UNUSED", bucket.name)  # Other settings get a new connection.
    monkeypatch.setattr(connection, "_FIRST_CONNECT_SECONDS", 0.2)
    path = locate(f"{bucket.url}/file")
    assert not path.exists()
    monkeypatch.setattr(proxy, "before_body", lambda: threading.Event().wait(1.6))
    path.write(bytes(16 << 20))
    assert path.status().size == 16 << 20


def test_keys_that_are_renewed_in_their_file_are_taken_up(bucket, proxy, tmp_path, monkeypatch):
    def renew(key):
        file.write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = x\n")
        proxy.fault = lambda request: (
            None if f"={key}/" in request.headers["authorization"] else Refusal(400, "ExpiredToken")
        )

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "keys"))
    path = locate(bucket.put("file", b"1"))
    for key in ("monday", "tuesday"):
        renew(key)
        assert path.read(1) == b"1"
    proxy.fault = lambda _: Refusal(400, "ExpiredToken")
    fails("show", bucket.url, saying="have expired")


def test_keys_past_their_stated_time_are_named(bucket, monkeypatch):
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "2020-01-01T00:00:00Z")
    fails("show", bucket.url, saying="have expired")
