"""One job shared between commands or Dask workers gives the bytes of a single command."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

from benchmarks.llama import Llama
from tests import naive
from tests.support import PROGRAM, RUNS, cli, copy_of, fails, report, snapshot

PAIRS = [
    ("dp2_mp4_opt", "dp2_mp2_pp2_opt"),
    ("dp2_mp2_pp2_opt", "dp2_mp4_nested"),
    ("dp4_mp2_opt2_dedup", "dp1_mp2_pp4"),
    ("dp2_mp2_pp2_tied", "dp1_mp4_pp2_tied"),
]
SOURCE, TARGET = RUNS["dp2_mp4_opt"], RUNS["dp2_mp2_pp2_opt"] / "strategy"


def single_command(tmp_path, source, *options):
    cli("reshard", source, *options, "-o", tmp_path / "single")
    return snapshot(tmp_path / "single")


def view_of(source, ranks, folder):
    """What one node's disk holds: every strategy, and some ranks' weights."""
    shutil.copytree(source / "strategy", folder / "strategy")
    for rank in ranks:
        shutil.copytree(source / f"checkpoint/rank_{rank}", folder / f"checkpoint/rank_{rank}")
    return folder


@pytest.mark.parametrize("form", ["ckpt", "safetensors", "checkpoint2"])
def test_commands_share_a_folder_at_the_same_time(tmp_path, form):
    options = ["--to", TARGET, "--as", form]
    options += ["--global-batch-size", "8"] * (form == "checkpoint2")
    command = [*PROGRAM, "reshard", SOURCE, *options, "-o", tmp_path / "out", "--ranks"]
    nodes = [subprocess.Popen([*command, ranks]) for ranks in ("0-2", "3,5", "4,6-7")]
    assert [node.wait() for node in nodes] == [0, 0, 0]
    assert snapshot(tmp_path / "out") == single_command(tmp_path, SOURCE, *options)


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_nodes_need_only_the_files_that_they_read(tmp_path, source, target):
    source, options = RUNS[source], ["--to", RUNS[target] / "strategy"]
    plan = report("reshard", "reshard", source, *options, "-o", tmp_path / "out", "--dry-run")
    for rank in plan["ranks"]:
        number = rank["rank"]
        view = view_of(source, rank["source_ranks"], tmp_path / f"node_{number}")
        own = view.with_suffix(".out")
        cli("reshard", view, *options, "-o", own, "--ranks", number, "--step", plan["step"])
        assert "unfinished" in cli("validate", own, code=1).said
        shutil.copytree(own, tmp_path / "gathered", dirs_exist_ok=True)
    cli("validate", "--deep", tmp_path / "gathered")
    shutil.rmtree(tmp_path / "gathered" / ".stratckpt")
    assert snapshot(tmp_path / "gathered") == single_command(tmp_path, source, *options)


def test_a_node_that_sees_part_of_the_source_must_be_told_the_step(tmp_path):
    view = view_of(SOURCE, [0, 1, 4, 5], tmp_path / "node")
    fails("reshard", view, "--to", TARGET, "-o", tmp_path / "out", "--ranks", "0", saying="--step")


def test_a_node_names_the_source_ranks_that_it_lacks(tmp_path):
    view = view_of(SOURCE, [0, 4], tmp_path / "node")
    step = report("show", "show", SOURCE)["step"]
    options = "--to", TARGET, "-o", tmp_path / "out", "--step", step
    fails("reshard", view, *options, "--ranks", "1", saying="missing")
    assert not (tmp_path / "out").exists()


def test_nodes_never_write_different_steps_into_one_folder(tmp_path):
    source, out = copy_of("dp2_mp4_opt", tmp_path), tmp_path / "out"
    cli("reshard", source, "--to", TARGET, "-o", out, "--ranks", "0-3")
    for rank in range(8):  # Training has saved again since.
        saved = naive.rank_file(source, rank)
        shutil.copy(saved, saved.with_name(f"{saved.name.rpartition('-')[0]}-9_9{saved.suffix}"))
        (saved.parent / "meta.json").unlink(missing_ok=True)
    fails("reshard", source, "--to", TARGET, "-o", out, "--ranks", "4-7", saying="step")


def test_ranks_beyond_the_target_are_refused(tmp_path):
    fails("reshard", SOURCE, "--to", TARGET, "-o", tmp_path, "--ranks", "6-8", saying="has 0-7")


@pytest.fixture
def cluster(tmp_path):
    """A scheduler's address and its two workers. Every listener is on the loopback interface."""
    from distributed import Client

    contact = tmp_path / "scheduler.json"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    kinds = {
        "scheduler": ["--port", "0", "--idle-timeout", "120s"],
        "worker": ["--nthreads", "1", "--no-nanny", "--death-timeout", "60", "--lifetime", "180s"],
    }
    with ExitStack() as stack:

        def start(kind):
            command = [sys.executable, "-m", "dask", kind, "--scheduler-file", contact]
            process = stack.enter_context(subprocess.Popen([*command, *local, *kinds[kind]]))
            stack.callback(process.kill)
            return process

        scheduler, *workers = map(start, ("scheduler", "worker", "worker"))
        with Client(scheduler_file=str(contact), timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            address = client.scheduler.address
        sockets = [
            s for p in (scheduler, *workers) for s in psutil.Process(p.pid).net_connections()
        ]
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        yield address, workers


def stop_one_while_it_writes(workers, command):
    """Returns a worker that has an unfinished file open, and is frozen."""
    while command.poll() is None:
        for worker in workers:
            worker.send_signal(signal.SIGSTOP)
            os.waitpid(worker.pid, os.WUNTRACED)
            if any(file.path.endswith(".part") for file in psutil.Process(worker.pid).open_files()):
                return worker
            worker.send_signal(signal.SIGCONT)
        time.sleep(0.005)
    pytest.fail("no worker was seen writing")


def test_a_dask_cluster_outlives_a_worker(tmp_path, cluster):
    address, workers = cluster
    sizes = {"hidden": 128, "ffn": 256, "vocabulary": 256}
    source = Llama(2, 4, **sizes).save_run(tmp_path / "source")
    options = "--to", Llama(2, 2, 2, **sizes).save_strategy(tmp_path / "target.ckpt")
    command = [*PROGRAM, "reshard", source, *options, "-o", tmp_path / "out"]
    with subprocess.Popen([*command, "--scheduler", address, "--memory", "4K"]) as reshard:
        stop_one_while_it_writes(workers, reshard).kill()
    assert reshard.returncode == 0
    assert snapshot(tmp_path / "out") == single_command(tmp_path, source, *options)

    damaged = naive.rank_file(source, 3)
    naive.save(damaged, naive.load(damaged), checksum=True)
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    fails(*command[3:], "--force", "--scheduler", address, saying=["rank_3", "corrupt"])


def test_an_address_that_is_none_is_one_message(tmp_path):
    options = "--to", TARGET, "-o", tmp_path / "out", "--scheduler", "tcp://127.0.0.1:port"
    fails("reshard", SOURCE, *options, saying="cannot reach the Dask scheduler")
