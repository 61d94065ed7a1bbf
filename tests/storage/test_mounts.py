"""File systems that lack a call, or answer one oddly."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

import stratckpt
from stratckpt.storage.local import LocalStore
from tests import naive
from tests.support import cli, fails, snapshot

TARGET = "--dp", 2, "--mp", 1


def failing(code):
    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


def clones_only_empty_files(fd, request, source):
    if any(os.pread(source, 64, 0)):
        failing(errno.EAGAIN)()


def settling(commit):
    """The mount finishes writing drafts back, and gives them new times."""

    def call(path, *more, **named):
        for draft in Path("out").rglob("*.part"):
            os.utime(draft, (1, 1))
        return commit(path, *more, **named)

    return call


QUIRKS = {
    "no size": (os, "statvfs", lambda _: os.statvfs_result((512, 512, 0, 0, 0, 0, 0, 0, 0, 255))),
    "no statfs": (os, "statvfs", failing(errno.ENOSYS)),
    "no fsync": (os, "fsync", failing(524)),
    "no advice": (os, "posix_fadvise", failing(errno.EINVAL)),
    "no locks": (fcntl, "lockf", failing(524)),
    "late clones": (fcntl, "ioctl", clones_only_empty_files),
    "settling times": (os, "replace", settling(os.replace)),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("quirk", QUIRKS)
def test_the_output_is_written_and_replaced(run, monkeypatch, quirk):
    cli("reshard", run, *TARGET, "-o", "plain")
    monkeypatch.setattr(*QUIRKS[quirk], raising=False)
    for _ in range(2):
        cli("reshard", run, *TARGET, "-o", "out", "--force")
        assert snapshot(Path("out")) == snapshot(Path("plain"))


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs /proc")
def test_no_folder_is_removed_with_a_file_open_in_it(run, monkeypatch):
    def rmdir(path, remove=os.rmdir):
        opened = (Path(os.path.realpath(fd)) for fd in Path("/proc/self/fd").iterdir())
        assert Path(path).resolve() not in {file.parent for file in opened}
        remove(path)

    monkeypatch.setattr(os, "rmdir", rmdir)
    cli("reshard", run, *TARGET, "-o", "out")
    assert not Path("out/.stratckpt").exists()


@pytest.mark.parametrize("lost", ["rank_1/*.safetensors", "rank_1/meta.json"])
def test_a_file_that_the_disk_loses_fails_the_command(run, monkeypatch, lost):
    def replace(old, new, rename=os.replace):
        rename(old, new)
        if Path(new).match(lost):
            Path(new).unlink()

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        fails("reshard", run, *TARGET, "-o", "out", saying=["rank_1", "is not there"])
    fails("show", "out", saying="unfinished")
    cli("reshard", run, *TARGET, "-o", "out")
    cli("validate", "--deep", "out")


def test_an_old_output_stays_if_the_new_ones_drafts_are_lost(run, monkeypatch):
    cli("reshard", run, "--as", "ckpt", "-o", "out")
    monkeypatch.setattr(LocalStore, "is_waiting", lambda *_: False)
    fails("reshard", run, *TARGET, "-o", "out", "--force", saying="is not there")
    cli("diff", "--values", run, "out")


def test_a_source_rewritten_with_its_time_put_back_stops_the_command(run):
    cli("reshard", run, "--as", "safetensors", "-o", "source")

    class Rsync(stratckpt.Progress):
        def start(self, activity, total_bytes):
            if activity == "writing":
                before = (path := naive.rank_file(Path("source"), 1)).stat()
                path.write_bytes(path.read_bytes()[:-4] + b"oops")
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    with pytest.raises(stratckpt.StratckptError, match="changed while it was being read"):
        stratckpt.reshard("source", "out", form="ckpt", progress=Rsync())
