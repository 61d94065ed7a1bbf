"""State that differs between replicas by nature."""

import pytest

from tests import naive
from tests.naive import Cut, Stored, counting
from tests.support import cli

WEIGHT = {"w": counting(4, 4)}
BEFORE = Cut((2, 2), (-1, 0))


def state_of(rank):
    return Stored.of(counting(4, start=10 * rank))


def text_of(rank):
    return Stored("str", (0,), f"rank {rank}".encode("utf-32-le"))


def reshard(tmp_path, name, cut, *options, is_listed=True):
    def stage(cut):
        return {"w": cut, **({name: Cut(cut.mesh, (-1,))} if is_listed else {})}

    run = naive.save_run(tmp_path / "run", WEIGHT, stage(BEFORE), suffix=".ckpt")
    for rank in range(4):
        own = {name: state_of(rank), "note": text_of(rank)}
        naive.edit(naive.rank_file(run, rank), lambda held, own=own: held.update(own))
    target = naive.save_strategy(tmp_path / "target.ckpt", stage(cut))
    assert not cli("reshard", run, "--to", target, "-o", tmp_path / "out", *options).err
    return [(held[name], held["note"].data) for held in naive.load_run(tmp_path / "out")]


@pytest.mark.parametrize("cut", [BEFORE, Cut((2, 2), (-1, 0), opt=2)])
@pytest.mark.parametrize(
    ("name", "is_listed"), [("bn.moving_mean", True), ("random_op", False), ("drop.seed", True)]
)
def test_ranks_that_stay_keep_their_own(name, is_listed, cut, tmp_path):
    found = reshard(tmp_path, name, cut, "--link", is_listed=is_listed)
    assert found == [(state_of(rank), text_of(rank).data) for rank in range(4)]


@pytest.mark.parametrize(
    ("cut", "options"),
    [(Cut((4,), (-1, 0)), ()), (Cut((2,), (-1, 0)), ()), (BEFORE, ("--replicas", "first"))],
)
def test_other_ranks_get_the_lowest_ranks(cut, options, tmp_path):
    found = reshard(tmp_path, "bn.moving_mean", cut, *options)
    assert set(found) == {(state_of(0), text_of(0).data)}
