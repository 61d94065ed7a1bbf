"""Two live commands keep out of each other's way, with the kernel's locks and without."""

import errno
import fcntl
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import stratckpt
from stratckpt.errors import StratckptError
from stratckpt.storage import leases
from stratckpt.storage.leases import LeaseLocks
from stratckpt.storage.location import locate
from stratckpt.storage.locks import exclusive
from tests.storage.memory import refusal

TARGET = stratckpt.Degrees(dp=1, mp=2)


def without_locks(monkeypatch, code=errno.ENOSYS):
    def lockf(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "lockf", lockf)


def take_turns(place):
    inside = []

    def hold(number):
        with exclusive(locate(place) / "lock") as require_held:
            inside.append(number)
            time.sleep(0.03)
            require_held()
            return inside.pop() == number and not inside

    with ThreadPoolExecutor(4) as pool:
        return all(pool.map(hold, range(4)))


def test_turns_in_a_bucket(bucket):
    assert take_turns(bucket.url) and not bucket.keys()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, 524])
def test_turns_on_a_mount_without_locks(tmp_path, monkeypatch, code):
    without_locks(monkeypatch, code)
    assert take_turns(tmp_path) and not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize("quirk", ["ignores conditions", "refuses conditions", "lists late"])
def test_turns_on_a_service_that(memory, quirk):
    def meddle(operation, arguments, carry_out):
        if quirk == "refuses conditions" and operation == "put_object" and len(arguments) > 2:
            raise refusal(501, "NotImplemented")
        if quirk == "lists late" and operation == "list_objects_v2":
            return {"IsTruncated": False}
        time.sleep(0.002)  # Lets rivals in between two requests.
        return carry_out()

    memory.meddle, memory.obeys_conditions = meddle, quirk == "lists late"
    assert take_turns(memory.url)


def test_another_process_waits_for_the_kernels_lock_until_its_holder_dies(tmp_path):
    code = (
        "import sys; from stratckpt.storage import location, locks\n"
        "with locks.exclusive(location.locate(sys.argv[1])): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "lock"], **pipes) as holder:
        holder.stdout.readline()
        killed = threading.Event()
        threading.Timer(0.2, lambda: killed.set() or holder.kill()).start()
        with exclusive(locate(tmp_path / "lock")):
            assert killed.is_set()
    assert not list(tmp_path.iterdir())


def test_a_holder_that_falls_silent_loses_its_ranks_and_learns_of_it(memory, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.1)
    monkeypatch.setattr(leases._Lease, "_keep", lambda _: None)
    silent, rival = (LeaseLocks(locate(f"{memory.url}/state")) for _ in range(2))
    with closing(silent), closing(rival):
        assert silent.claim([0, 1]) and rival.claim([1])
        with pytest.raises(StratckptError, match="another command took over"):
            silent.require_held()
        rival.require_held()


@pytest.mark.parametrize("place", ["bucket", "bucket without conditions", "mount"])
def test_a_second_command_keeps_off_a_live_ones_work(memory, run, tmp_path, monkeypatch, place):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 2.5)
    without_locks(monkeypatch)
    memory.obeys_conditions = place == "bucket"
    out, results = str(tmp_path) if place == "mount" else f"{memory.url}/out", []

    class Rivals(stratckpt.Progress):
        def start(self, activity, total_bytes):
            if activity == "writing":
                with pytest.raises(StratckptError, match="writing some of rank"):
                    stratckpt.reshard(run, out, TARGET)
                with pytest.raises(StratckptError, match="writing a different job"):
                    stratckpt.reshard(run, out, TARGET, ranks=[1], form="ckpt", force=True)
                results.append(stratckpt.reshard(run, out, TARGET, ranks=[1]))

    assert not stratckpt.reshard(run, out, TARGET, ranks=[0], progress=Rivals()).awaited_ranks
    assert results[0].awaited_ranks == (0,) and not (locate(out) / ".stratckpt").exists()
    assert not stratckpt.diff_values(run, out).differences
