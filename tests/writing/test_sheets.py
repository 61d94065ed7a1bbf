"""Small shards, which are dealt out together."""

import os

import numpy as np
import pytest

from tests import naive
from tests.naive import Cut, counting
from tests.support import cli

MESH = (4, 2, 4)
TENSORS = {
    "a.rows": (counting(32, 6), Cut(MESH, (0, -1), opt=-1)),
    "b.columns": (counting(8, 16, start=1), Cut(MESH, (-1, 0), opt=4)),
    "c.large": (counting(128, 256, start=2), Cut(MESH, (1, -1))),
    "d.three": (counting(4, 6, 8, start=3), Cut(MESH, (0, 1, 2))),
    "e.empty": (counting(0, 4), Cut(MESH, (-1, 0))),
    "f.whole": (counting(5, start=4), Cut(MESH, (-1,))),
    "g.halves": (counting(32, 2).astype("<f2"), Cut(MESH, ((0, 2), -1))),
    "h.scalar": (np.array(7, "<i8"), Cut(MESH, ())),
}


def reshard(tmp_path, tensors, *options):
    values, cuts = ({name: pair[n] for name, pair in tensors.items()} for n in (0, 1))
    source = naive.save(tmp_path / "whole.ckpt", values)
    target = naive.save_strategy(tmp_path / "target.ckpt", cuts)
    cli("reshard", source, "--to", target, "-o", tmp_path / "out", *options)
    return naive.slices(values, cuts)


@pytest.mark.parametrize("form", ["ckpt", "safetensors"])
@pytest.mark.parametrize("options", [(), ("--memory", "16K", "--jobs", 2)])
def test_every_rank_gets_its_shards(form, options, tmp_path):
    expected = reshard(tmp_path, TENSORS, "--as", form, *options)
    assert naive.load_run(tmp_path / "out") == expected
    cli("validate", "--deep", "--select", "DAT,RUN", tmp_path / "out")


def test_a_share_whose_shards_do_not_fill_a_box_gets_them_too(tmp_path):
    expected = reshard(tmp_path, TENSORS, "--ranks", "1-12,17-29")
    for rank in (1, 12, 17, 29):
        assert naive.load(naive.rank_file(tmp_path / "out", rank)) == expected[rank]


@pytest.mark.parametrize("form", ["ckpt", "safetensors"])
def test_the_writes_do_not_grow_with_the_tensors(form, monkeypatch, tmp_path):
    writes, write = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *args: writes.append(1) or write(*args))
    cut = Cut((32,), (0, -1))
    reshard(tmp_path, {f"w{n}": (counting(32, 4, start=n), cut) for n in range(50)}, "--as", form)
    assert 32 <= len(writes) <= 8 * 32
