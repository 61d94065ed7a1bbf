"""What a command reads and stores, and the file systems that it can live with."""

import errno
import fcntl
import os
import stat
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from tests import naive, saboteur
from tests.naive import Cut, noise
from tests.support import RUNS, cli, fails, snapshot

MIB = 1 << 20


@pytest.fixture
def io(monkeypatch):
    """Counts the bytes that are read and written, and the files that are opened."""
    counts, turn = Counter(), threading.Lock()

    def counted(name, amount):
        real = getattr(os, name)

        def call(*args, **named):
            result = real(*args, **named)
            with turn:
                counts[name] += amount(result)
            return result

        monkeypatch.setattr(os, name, call)

    counted("preadv", int)
    counted("pwrite", int)
    counted("open", lambda _: 1)
    return counts


def one_matrix(folder, cut=None, **options):
    tensors = {"w": noise(256, 8192)}
    return tensors, naive.save_run(folder, tensors, {"w": cut or Cut((1,), (-1, -1))}, **options)


@pytest.mark.parametrize(
    "cut",
    [
        Cut((64,), (-1, 0)),
        Cut((8, 8), (-1, 0), opt=2),
        Cut((40, 2), (0, -1)),
        Cut((4, 16), (0, 1)),
    ],
)
def test_no_source_byte_is_read_twice(cut, io, tmp_path):
    tensors, source = one_matrix(tmp_path / "run")
    target = naive.save_strategy(tmp_path / "t.ckpt", {"w": cut})
    cli("reshard", source, "--to", target, "-o", tmp_path / "out", "--link", "--jobs", 1)
    assert 8 * MIB <= io["preadv"] < 8.1 * MIB
    assert (
        naive.load(naive.rank_file(tmp_path / "out", 37))["w"].data
        == cut.shard(tensors["w"], 37).tobytes()
    )


def test_a_share_of_thin_columns_reads_only_those(io, tmp_path):
    _, source = one_matrix(tmp_path / "run")
    target = naive.save_strategy(tmp_path / "t.ckpt", {"w": Cut((64,), (-1, 0))})
    cli("reshard", source, "--to", target, "-o", tmp_path / "out", "--ranks", "8-15", "--jobs", 1)
    assert io["preadv"] < 1.1 * MIB


def test_the_checks_of_a_share_do_not_grow_with_the_replicas(io, tmp_path):
    tensors = {f"layers.{n}.norm": noise(7168, seed=n) for n in range(25)}
    source = naive.save_run(tmp_path / "run", tensors, dict.fromkeys(tensors, Cut((64,), (-1,))))
    io.clear()
    cli("reshard", source, "--dp", 8, "-o", tmp_path / "out", "--ranks", 0, "--jobs", 1)
    assert io["open"] < 4 * 64 and io["preadv"] < 4 * MIB  # The source has 44 MiB.


@pytest.mark.parametrize("suffix", [".ckpt", ".safetensors"])
def test_checksums_are_verified_by_the_reads_that_copy(suffix, io, tmp_path):
    _, source = one_matrix(tmp_path / "run", Cut((2,), (0, -1)), suffix=suffix, checksum=True)
    cli("reshard", source, "--mp", 4, "-o", tmp_path / "out", "--jobs", 1)
    assert io["preadv"] < 8.2 * MIB
    cli("validate", "--deep", "--select", "DAT001,RUN", tmp_path / "out")


def test_no_file_is_named_before_its_sources_have_passed(tmp_path):
    _, source = one_matrix(tmp_path / "run", Cut((2,), (0, -1)), checksum=True)
    path = naive.rank_file(source, 1)
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    fails("reshard", source, "--mp", 64, "-o", tmp_path / "out", saying=["rank_1", "corrupt"])
    assert not (tmp_path / "out").exists()
    share = "--mp", 64, "--ranks", "1-63", "-o", tmp_path / "share"
    fails("reshard", source, *share, saying="corrupt")
    written = (tmp_path / "share").glob("checkpoint/*/*.safetensors")
    assert {int(path.parent.name[5:]) for path in written} <= set(range(32))
    assert not list((tmp_path / "share").rglob("*.part"))


def test_equal_files_are_linked_and_never_written_through(io, tmp_path):
    source, out = RUNS["dp2_mp4"], tmp_path / "out"
    cli("reshard", source, "--dp", 4, "--mp", 2, "-o", tmp_path / "plain")
    plain = io.pop("pwrite")
    cli("reshard", source, "--dp", 4, "--mp", 2, "-o", out, "--link")
    assert snapshot(out) == snapshot(tmp_path / "plain")
    assert [naive.rank_file(out, rank).stat().st_nlink for rank in range(8)] == [4] * 8
    spared = 3 * sum(naive.rank_file(out, rank).stat().st_size for rank in (0, 1))
    assert plain - io["pwrite"] in (0, spared)  # The first where the file system clones.
    twin = naive.rank_file(out, 2).stat()
    cli("reshard", source, "--dp", 4, "--mp", 2, "-o", out, "--ranks", 0, "--force")
    assert naive.rank_file(out, 0).stat().st_nlink == 1
    assert naive.rank_file(out, 2).stat().st_mtime_ns == twin.st_mtime_ns


def test_equal_files_are_cloned_where_that_works(io, monkeypatch, tmp_path):
    def clone(target, _, source):
        with open(target, "r+b", closefd=False) as copy:
            copy.seek(0)
            copy.write(os.pread(source, os.fstat(source).st_size, 0))

    arguments = "reshard", RUNS["dp2_mp4"], "--dp", 4, "--mp", 2, "-o"
    cli(*arguments, tmp_path / "plain", "--link")
    linked = io.pop("pwrite")
    monkeypatch.setattr(fcntl, "ioctl", clone)
    cli(*arguments, tmp_path / "out")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "plain")
    assert io["pwrite"] == linked


@pytest.mark.parametrize(
    ("command", "output"), [(["reshard"], "out"), (["merge", "--weights"], "out/w.ckpt")]
)
def test_a_dead_commands_drafts_do_not_count_against_free_space(
    command, output, monkeypatch, tmp_path
):
    _, source = one_matrix(tmp_path / "run")
    words = *command, source, "--as", "ckpt", "-o", tmp_path / output
    saboteur.exit_code(saboteur.start(words, tmp_path / "log", saboteur.kill, 3, among="write"))

    def disk_of(size):
        def usage(_):
            used = sum(p.stat().st_size for p in (tmp_path / "out").rglob("*") if p.is_file())
            return SimpleNamespace(f_blocks=size, f_bavail=size - used, f_frsize=1)

        monkeypatch.setattr(os, "statvfs", usage)

    assert list((tmp_path / "out").rglob("*.part"))
    disk_of(7 * MIB)
    fails(*words, saying="free")
    disk_of(9 * MIB)
    cli(*words)
    assert not list((tmp_path / "out").rglob("*.part"))


def test_a_file_system_without_locks_or_folder_sync_serves(monkeypatch, tmp_path):
    arguments = "reshard", RUNS["dp2_mp4_opt"], "--mp", 2, "-o"
    cli(*arguments, tmp_path / "plain")
    sync = os.fsync

    def refuse(code):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "lockf", lambda *_: refuse(errno.ENOLCK))
    monkeypatch.setattr(
        os,
        "fsync",
        lambda fd: refuse(errno.EINVAL) if stat.S_ISDIR(os.fstat(fd).st_mode) else sync(fd),
    )
    for ranks in ("0-1", "2-3"):
        cli(*arguments, tmp_path / "out", "--ranks", ranks)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "plain")
    assert not (tmp_path / "out" / ".stratckpt").exists()
