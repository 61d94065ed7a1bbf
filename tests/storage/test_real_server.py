"""Opt-in: STRATCKPT_BUCKET names a bucket at AWS_ENDPOINT_URL that these tests may write to."""

import os
import subprocess
import time
import uuid

import botocore.session
import pytest

from benchmarks.llama import Llama
from tests.storage.support import Bucket
from tests.support import PROGRAM, cli, fails, snapshot

_SETTINGS = "STRATCKPT_BUCKET", "AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
pytestmark = pytest.mark.skipif(
    not all(map(os.environ.get, _SETTINGS)), reason=f"needs {', '.join(_SETTINGS)}"
)


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    client = botocore.session.Session().create_client("s3", os.environ.get("AWS_REGION"))
    return Bucket(client, os.environ["STRATCKPT_BUCKET"])


@pytest.fixture
def prefix(bucket):
    yield (prefix := f"stratckpt-test-{uuid.uuid4().hex[:8]}")
    for key in bucket.keys(prefix):
        bucket.client.delete_object(Bucket=bucket.name, Key=key)


def test_a_reshard_that_is_killed_midway_carries_on_and_ends_exact(bucket, prefix, tmp_path):
    run = Llama(1, 2, layers=2, hidden=512, ffn=1024).save_run(tmp_path / "run")
    target, out = ("--dp", "1", "--mp", "4", "--pp", "2"), f"{bucket.url}/{prefix}/out"
    cli("reshard", run, *target, "-o", tmp_path / "out")
    command = "reshard", bucket.upload(run, f"{prefix}/run"), *target, "-o", out
    with subprocess.Popen([*PROGRAM, *command]) as process:
        while not (bucket.keys(f"{prefix}/out/checkpoint/rank_3/") and bucket.uploads(prefix)):
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    fails("show", out, saying="unfinished")
    cli(*command)
    assert bucket.snapshot(f"{prefix}/out") == snapshot(tmp_path / "out")
    assert not bucket.uploads(prefix)


def test_commands_with_their_own_ranks_share_an_output(bucket, prefix, run, tmp_path):
    words = "reshard", str(run), "--dp", "2", "--mp", "2", "-o"
    cli(*words, tmp_path / "out")
    command = *PROGRAM, *words, f"{bucket.url}/{prefix}", "--ranks"
    processes = [subprocess.Popen([*command, str(rank)]) for rank in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert bucket.snapshot(prefix) == snapshot(tmp_path / "out")


def test_wrong_keys_and_a_missing_bucket_are_named(bucket, prefix, monkeypatch):
    fails("show", f"s3://{prefix}/run", saying="there is no bucket")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    fails("show", f"{bucket.url}/{prefix}", saying="does not accept the keys")
