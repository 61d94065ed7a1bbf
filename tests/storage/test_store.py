"""A bucket as a store: listings, reads, drafts and settings."""

import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import moto.s3.models
import pytest

from stratckpt.errors import StratckptError
from stratckpt.storage.location import locate
from stratckpt.storage.s3 import drafts
from stratckpt.storage.s3.connection import Connection
from stratckpt.storage.store import Extent
from tests.storage.proxy import CUT_BODY
from tests.storage.support import SECRET

DATA = random.Random(0).randbytes(2 << 20)


@pytest.mark.parametrize("scheme", ["s3", "obs"])
def test_listings_are_paged_and_follow_our_own_writes(bucket, proxy, scheme):
    for key in ("f/", "f/a b+é", "f/b", "f/c/d", "f/e/", "f/g"):
        bucket.put(key, b"")
    proxy.page_size = 2
    folder = locate(f"{scheme}://{bucket.name}/x/../f/")
    assert (folder / "g").is_file() and (folder / "c").is_dir() and not (folder / "h").exists()
    assert sorted(path.name for path in folder.files()) == ["a b+é", "b", "g"]
    assert sorted(path.name for path in folder.folders()) == ["c", "e"]
    (folder / "new/file").write(b"1")
    (folder / "b").remove()
    proxy.requests.clear()
    assert (folder / "new").is_dir() and not (folder / "b").exists()
    assert not (folder / "absent/deep/down").exists()
    assert not proxy.requests
    bucket.put("f/theirs", b"2")
    assert (folder / "theirs").read(1) == b"2" and not (folder / "theirs").exists()
    folder.store.refresh()
    assert (folder / "theirs").exists()


def test_nearby_ranges_share_a_request(bucket, proxy):
    path = locate(bucket.put("file", DATA))
    extents = [Extent(1_500_000, 9), Extent(5, 10), Extent(70_000, 3), Extent(9, 0), Extent(15, 1)]
    with path.open() as source:
        proxy.requests.clear()
        assert source.read_ranges(extents) == [DATA[at : at + n] for at, n in extents]
        assert len(proxy.requests) == 2
        source.read_runs(runs := memoryview(bytearray(30)), 7, 10, 900_000)
        assert runs == b"".join(DATA[at : at + 10] for at in range(7, len(DATA), 900_000))
        proxy.requests.clear()
        assert all(source.read(at, 512) == DATA[at : at + 512] for at in range(0, 2_000_000, 999))
        assert len(proxy.requests) < 9


def test_a_body_that_is_cut_off_is_resumed(bucket, proxy):
    path = locate(bucket.put("file", DATA))
    with path.open(path.status()) as source:
        proxy.requests.clear()
        proxy.fault = lambda _: CUT_BODY if len(proxy.requests) < 4 else None
        assert source.read(0, len(DATA)) == DATA
    assert not proxy.requests[-1].headers["range"].startswith("bytes=0-")


@pytest.mark.parametrize(
    ("ignored", "words"), [("", "changed"), ("if-match", "changed"), ("range", "range")]
)
def test_a_read_gets_its_range_of_its_version_or_fails(bucket, proxy, ignored, words):
    with locate(bucket.put("file", DATA)).open() as source:
        if ignored != "range":
            bucket.put("file", DATA[::-1])
        proxy.fault = lambda request: request.headers.pop(ignored, None) and None
        with pytest.raises(StratckptError, match=words):
            source.read(10, 10)


@pytest.mark.parametrize("held", [0, 150_000, 1 << 30])
def test_drafts_take_any_order_and_appear_only_when_committed(bucket, monkeypatch, held):
    monkeypatch.setattr(moto.s3.models, "S3_UPLOAD_PART_MIN_SIZE", 1)
    monkeypatch.setattr(drafts, "_PART_BYTES", 600_000)
    monkeypatch.setattr(drafts, "_HELD_BYTES", held)
    root = locate(bucket.url)
    paths, via = [root.path / "a", root.path / "b"], root.path / "work"
    draft = root.store.create(paths, len(DATA), via, link=False)

    def write(at):
        draft.write(memoryview(buffer := bytearray(DATA[at : at + 70_001])), at)
        buffer[:] = bytes(len(buffer))  # Callers use their buffers again.
        assert drafts._MEMORY._used <= held

    starts = list(range(0, len(DATA), 70_001))
    random.Random(1).shuffle(starts)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, starts))
    tickets, store = json.loads(json.dumps(draft.finish())), pickle.loads(pickle.dumps(root.store))
    for ticket, path in zip(tickets, paths, strict=True):
        assert not bucket.keys(path.name) and not store.is_committed(ticket, path)
        assert store.is_waiting(ticket, path, via)
        store.commit(ticket, path, via)
        assert store.is_committed(ticket, path) and not store.is_waiting(ticket, path, via)
        assert bucket.get(path.name) == DATA
    assert bucket.keys() == ["a", "b"] and not bucket.uploads() and not drafts._MEMORY._used
    bucket.put("a", DATA)
    assert not store.is_committed(tickets[0], paths[0])


def test_stores_are_equal_by_bucket_and_carry_no_secret(bucket):
    path = locate(bucket.put("file", b"1"))
    assert path.exists() and SECRET.encode() not in pickle.dumps(path)
    assert {path} == {pickle.loads(pickle.dumps(path)), locate(f"OBS://{bucket.name}//file")}
    assert path != locate("s3://other/file")


@pytest.mark.parametrize(
    ("scheme", "endpoint", "host"),
    [
        ("obs", None, "runs.obs.cn-north-4.myhuaweicloud.com"),
        ("obs", "https://obs.example.test", "runs.obs.example.test"),
        ("s3", "https://obs.x.myhuaweicloud.com", "runs.obs.x.myhuaweicloud.com"),
        ("s3", "https://minio.example.test", "minio.example.test/runs"),
    ],
)
def test_obs_has_the_bucket_in_its_host_name(proxy, monkeypatch, scheme, endpoint, host):
    """The address is only worked out. Nothing is sent."""
    monkeypatch.setenv("AWS_REGION", "cn-north-4")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    if endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    client = Connection(scheme).client
    url = client.generate_presigned_url("get_object", {"Bucket": "runs", "Key": "k"})
    assert url.startswith(f"https://{host}/k?")


def test_obs_obeys_a_setting_for_the_bucket_in_the_path(proxy, monkeypatch, tmp_path):
    """The address is only worked out. Nothing is sent."""
    (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = path\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://store.example.test")
    url = Connection("obs").client.generate_presigned_url(
        "get_object", {"Bucket": "runs", "Key": "k"}
    )
    assert url.startswith("https://store.example.test/runs/k?")
