"""The requests of a copy within a bucket: joined reads, and kept samples."""

import io
from collections import Counter

import pytest

from stratckpt.checkpoint import joining, stored
from stratckpt.storage.s3 import drafts
from tests import naive
from tests.naive import Cut, counting
from tests.support import cli, fails, snapshot

ROWS, TWICE = Cut((4,), (0, -1)), Cut((2, 2), (0, -1))


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """So that kibibytes are treated as mebibytes are."""
    monkeypatch.setattr(stored, "_SMALL_TENSOR_BYTES", 1 << 10)
    monkeypatch.setattr(joining, "_SHORTEST_STREAM_BYTES", 1 << 10)
    monkeypatch.setattr(drafts, "_PART_BYTES", 64 << 10)


def layers(count, cut):
    tensors, cuts = {}, {}
    for n in range(count):
        matrix, norm = f"layers.{n:02}.matrix", f"layers.{n:02}.norm"
        tensors |= {matrix: counting(128, 256, start=1 + n), norm: counting(64, start=n)}
        cuts |= {matrix: cut, norm: Cut(cut.mesh, (-1,))}
    return tensors, cuts


class Copying:
    """A reshard within the bucket, and what it asks of the service."""

    def __init__(self, memory, folder, count, before, after, **saving):
        self.memory, self.folder = memory, folder
        self.run = naive.save_run(folder / "run", *layers(count, before), **saving)
        self.target = naive.save_strategy(folder / "target.ckpt", layers(count, after)[1])
        self.counts = Counter()
        memory.meddle = self.meddle

    def words(self):
        self.memory.objects = {f"run/{name}": (x, {}) for name, x in snapshot(self.run).items()}
        return "reshard", "s3://runs/run", "--to", self.target, "-o", "s3://runs/out"

    def is_as_on_disk(self):
        cli("reshard", self.run, "--to", self.target, "-o", self.folder / "out")
        return self.memory.snapshot("out") == snapshot(self.folder / "out")

    def meddle(self, operation, arguments, carry_out):
        self.counts[operation] += operation != "get_object" or "rank_" in arguments["Key"]
        return carry_out()


@pytest.mark.parametrize("before", [ROWS, TWICE])
@pytest.mark.parametrize("after", [Cut((2,), (-1, 0)), Cut((1,), (0, -1))])
def test_more_tensors_take_no_more_reads(before, after, memory, tmp_path):
    reads = []
    for count in (4, 16):
        copying = Copying(memory, tmp_path / str(count), count, before, after)
        cli(*copying.words())
        assert copying.is_as_on_disk()
        reads.append(copying.counts["get_object"])
    assert reads[1] <= reads[0] + 8


def test_a_joined_read_that_breaks_off_goes_on_from_there(memory, tmp_path):
    copying = Copying(memory, tmp_path, 8, ROWS, Cut((2,), (-1, 0)), checksum=True)
    cuts = []

    def cut_short(operation, arguments, carry_out):
        answer = carry_out()
        if operation == "get_object" and len(data := answer["Body"].getvalue()) > 50_000:
            cuts.append(arguments["Range"])
            answer["Body"] = io.BytesIO(data[:50_000])
        return answer

    memory.meddle = cut_short
    cli(*copying.words())
    assert len(cuts) > 8 and copying.is_as_on_disk()


@pytest.mark.parametrize(
    ("before", "rank", "change", "saying"),
    [
        (TWICE, 2, lambda own, _: own + (own == own[20, 3]), "differs between rank 0 and rank 2"),
        (Cut((3,), (-1, -1)), 2, lambda own, _: own + 1, "differs between rank 0 and rank 2"),
        (Cut((2,), (0, -1)), 1, lambda _, first: first, "should differ"),
    ],
    ids=["outside the sample", "in a replica that is not read", "saved whole"],
)
def test_a_late_tensor_is_checked_as_on_disk(before, rank, change, saying, memory, tmp_path):
    copying, name = Copying(memory, tmp_path, 4, before, ROWS), "layers.03.matrix"
    first = naive.load(naive.rank_file(copying.run, 0))[name].array
    path = naive.rank_file(copying.run, rank)
    naive.edit(path, lambda held: held.update({name: change(held[name].array, first)}))
    fails(*copying.words(), saying=[name, saying])
    assert not memory.snapshot("out") and not memory.uploads


def test_a_damaged_replica_is_outvoted_as_on_disk(memory, tmp_path):
    whole = Cut((3,), (-1, -1))
    copying, name = Copying(memory, tmp_path, 3, whole, whole), "layers.01.matrix"

    def lose_rows(held):
        held[name] = held[name].array.copy()
        held[name][70:74] = 0

    naive.edit(naive.rank_file(copying.run, 0), lose_rows)
    assert "damaged" in cli(*copying.words()).err
    assert copying.is_as_on_disk()
