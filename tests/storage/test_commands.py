"""Commands on URLs give what they give on a disk, through faults, and explain their failures."""

import itertools
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import stratckpt
from stratckpt.storage import leases
from tests.storage.proxy import CUT_BODY, DROP, LOSE_ANSWER, Refusal
from tests.storage.support import KEY, SECRET, TOKEN
from tests.support import cli, fails, snapshot
from tests.views.support import PAIRS

TARGET = "--dp", 1, "--mp", 2


@pytest.fixture(scope="module")
def expected(run, tmp_path_factory):
    cli("reshard", run, *TARGET, "-o", output := tmp_path_factory.mktemp("expected") / "out")
    return snapshot(output)


def die_at(proxy, is_fatal):
    """The service carries out that request. Like a killed command, this one then does no more."""
    fatal = []

    def fault(request):
        if fatal:
            return DROP
        if is_fatal(request):
            fatal.append(request)
            return LOSE_ANSWER
        return None

    proxy.fault = fault


def test_every_command_takes_urls(bucket, run, expected):
    source, out = bucket.upload(run, "run"), f"{bucket.url}/out"
    cli("reshard", source, *TARGET, "-o", out, "--dry-run")
    assert not bucket.keys("out")
    assert "--link has no effect" in cli("reshard", source, *TARGET, "-o", out, "--link").said
    assert bucket.snapshot("out") == expected
    fails("reshard", source, "--mp", 1, "-o", out, saying="--force")
    fails("reshard", source, "--mp", 1, "-o", f"obs://{bucket.name}/run/x", saying="overlaps")
    cli("convert", f"{out}/strategy/ckpt_strategy_rank_0.ckpt", "-o", f"{bucket.url}/to.json")
    cli("reshard", source, "--to", f"{bucket.url}/to.json", "-o", out, "--force", "--as", "ckpt")
    assert not [key for key in bucket.keys("out") if key.endswith(".safetensors")]
    cli("validate", out, "--deep")
    assert "mp 2" in cli("show", out).said
    cli("merge", out, "--weights", "-o", f"{bucket.url}/full.safetensors")
    cli("diff", "--values", run, f"{bucket.url}/full.safetensors")
    assert not bucket.uploads() and not bucket.keys(".")


@pytest.mark.parametrize("form", [["checkpoint2", "--mp", 2, "--ep", 2], ["unified"]])
def test_a_hugging_face_model_goes_in_and_out_within_a_bucket(bucket, form):
    model, between = bucket.upload(PAIRS / "qwen3_moe/hf", "model"), f"{bucket.url}/between"
    cli("reshard", model, "--names", "mindformers", "--as", *form, "-o", between)
    cli("validate", between, "--deep")
    cli("reshard", between, "--as", "huggingface", "--model", model, "-o", f"{bucket.url}/out")
    cli("diff", "--values", PAIRS / "qwen3_moe/hf", f"{bucket.url}/out")
    assert b"qwen3_moe" in bucket.get("out/config.json") and not bucket.uploads()


def test_opening_lists_no_folder_twice(bucket, proxy, run):
    cli("show", bucket.upload(run, "run"))
    targets = [request.target for request in proxy.requests]
    assert len(targets) == len(set(targets)) < 20


def test_throttling_and_broken_connections_are_retried(bucket, proxy, run, expected):
    source, faults = bucket.upload(run, "run"), [Refusal(503, "SlowDown"), DROP, LOSE_ANSWER]
    seen, turns = set(), itertools.cycle([*faults, CUT_BODY])

    def fault(request):
        if request[:2] in seen:
            return None
        seen.add(request[:2])
        return LOSE_ANSWER if request.method == "POST" else next(turns)

    proxy.fault = fault
    cli("reshard", source, *TARGET, "-o", f"{bucket.url}/out")
    assert bucket.snapshot("out") == expected and not bucket.uploads()


@pytest.mark.parametrize(
    ("method", "part"),
    [
        ("PUT", "job.json"),
        ("POST", "?uploads"),
        ("PUT", "partNumber"),
        ("POST", "uploadId"),
        ("DELETE", "receipts/"),
    ],
)
def test_a_killed_reshard_carries_on(bucket, proxy, run, expected, monkeypatch, method, part):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.3)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    key = next(f"out/{name}" for name in sorted(expected) if name.endswith(".safetensors"))
    theirs = bucket.client.create_multipart_upload(Bucket=bucket.name, Key=key)["UploadId"]
    command = "reshard", run, *TARGET, "-o", f"{bucket.url}/out"
    die_at(proxy, lambda request: request.method == method and part in request.target)
    cli(*command, code=2)
    proxy.reset()
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    if part == "uploadId":
        fails("show", command[-1], saying="unfinished")
    cli(*command)
    assert bucket.snapshot("out") == expected and bucket.uploads() == [theirs]
    if part == "uploadId":
        assert sum("partNumber" in request.target for request in proxy.requests) < 2


@pytest.mark.parametrize("part", ["?uploads", "partNumber"])
def test_a_killed_merge_leaves_nothing_once_repeated(bucket, proxy, run, monkeypatch, part):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    bucket.put("mine", b"1")
    command = "merge", run, "--weights", "-o", f"{bucket.url}/full.ckpt"
    die_at(proxy, lambda request: request.method != "GET" and part in request.target)
    cli(*command, code=2)
    assert bucket.uploads() and not bucket.keys("full")
    proxy.reset()
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    cli(*command)
    assert bucket.keys() == ["full.ckpt", "mine"] and not bucket.uploads()


def test_commands_with_their_own_ranks_finish_at_once(bucket, run, expected):
    def write(rank):
        stratckpt.reshard(run, f"{bucket.url}/out", to=stratckpt.Degrees(dp=1, mp=2), ranks=[rank])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, range(2)))
    assert bucket.snapshot("out") == expected
    assert bucket.keys("out/.") == ["out/.stratckpt-record/record.json"]


def test_dask_workers_write_to_a_bucket(bucket, run, expected):
    from distributed import LocalCluster

    settings = {"processes": False, "dashboard_address": None, "protocol": "tcp://"}
    with LocalCluster(n_workers=1, host="127.0.0.1", **settings) as cluster:
        where = "-o", f"{bucket.url}/out", "--scheduler", cluster.scheduler_address
        cli("reshard", bucket.upload(run, "run"), *TARGET, *where)
    assert bucket.snapshot("out") == expected and not bucket.uploads()


def test_keys_may_be_confined_to_the_folders_that_are_named(bucket, proxy, run, expected):
    def fault(request):
        is_allowed = "team/run/" in request.target or "team/out/" in request.target
        return None if is_allowed else Refusal(403, "AccessDenied")

    proxy.fault = fault
    cli("reshard", bucket.upload(run, "team/run"), *TARGET, "-o", f"{bucket.url}/team/out")
    assert bucket.snapshot("team/out") == expected
    fails("show", f"{bucket.url}/team/other", saying="access is denied")


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        (Refusal(403, "InvalidAccessKeyId", KEY), "does not accept the keys"),
        (Refusal(404, "NoSuchBucket"), "there is no bucket"),
        (Refusal(400, "Odd", f"{KEY} {SECRET} {TOKEN}"), "refused the request (Odd"),
    ],
)
def test_refusals_are_explained_at_once_without_secrets(bucket, proxy, caplog, refusal, words):
    proxy.fault = lambda _: refusal
    with caplog.at_level(logging.DEBUG):
        said = fails("--debug", "validate", f"{bucket.url}/run", saying=words).said
    assert len(proxy.requests) == 1
    assert not [secret for secret in (KEY, SECRET, TOKEN) if secret in said + caplog.text]


def test_what_is_missing_is_named(bucket, monkeypatch):
    fails("show", f"{bucket.url}/absent", saying=[f"{bucket.url}/absent", "No such file"])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        fails("show", bucket.url, saying="cannot reach http://127.0.0.1")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    fails("show", bucket.url, saying="AWS_ACCESS_KEY_ID")
    monkeypatch.setattr("stratckpt.storage.s3.find_spec", lambda _: None)
    fails("show", bucket.url, saying="[cloud]")


@pytest.mark.parametrize("url", ["s3://id:hush/hush@runs/a", "obs://runs/a?Signature=hush"])
def test_a_url_with_a_secret_is_not_repeated(proxy, run, url):
    for command in (["show", url], ["validate", url], ["reshard", run, *TARGET, "-o", url]):
        assert "hush" not in fails(*command, saying="without keys").said
    assert not proxy.requests
