"""The checks that ride on a copy: replicas, recorded checksums, and NaN."""

from dataclasses import replace

import numpy as np
import pytest

from stratckpt.checkpoint.checks.finite import first_non_finite, non_finite_problems
from stratckpt.checkpoint.workers import Workers
from stratckpt.forms.opening import open_run
from stratckpt.options import Reading
from stratckpt.progress import Progress
from stratckpt.storage.location import locate
from tests import naive
from tests.naive import Cut, counting
from tests.support import cli, copy_of, fails

FULL = counting(256, 256, start=1)
ROWS, COLUMNS = Cut((2,), (0, -1)), Cut((2,), (-1, 0))
SMALL = Cut((4, 4), (1, 0))
"""Its shards are small enough to be written as a sheet."""
LATE = "adam_v.layers.3.w1"
"""A tensor that the last stage holds, so that other ranks are written before it is read."""
UNSAMPLED = slice(32, 48)
"""Rows that lie between the windows of a sample."""


def whole(replicas):
    return Cut((replicas,), (-1, -1))


def damage(run, *ranks, value=0, rows=UNSAMPLED):
    for rank in ranks:
        held = naive.load(naive.rank_file(run, rank))["w"].array.copy()
        held[rows] = value
        naive.save(naive.rank_file(run, rank), {"w": held})


def resharding(run, cut, *options):
    target = naive.save_strategy(run.parent / "target.ckpt", {"w": cut})
    return "reshard", run, "--to", target, "-o", run.parent / "out", *options


def refuses(words, saying):
    fails(*words, saying=saying)
    assert not list(words[5].rglob("*.safetensors"))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("cut", [ROWS, COLUMNS, SMALL])
@pytest.mark.parametrize("value", [0, -1])
def test_a_damaged_replica_is_outvoted(rank, cut, value, tmp_path):
    run = naive.save_run(tmp_path / "run", {"w": FULL}, {"w": whole(3)})
    damage(run, rank, value=value, rows=UNSAMPLED if value == 0 else 33)
    assert (
        f"rank_{rank}-1_10.safetensors: its copy of w is damaged" in cli(*resharding(run, cut)).said
    )
    assert naive.load_run(tmp_path / "out") == naive.slices({"w": FULL}, {"w": cut})


@pytest.mark.parametrize(
    "options", [(), ("--ranks", 0), ("--dtype", "bfloat16"), ("--memory", "64K")]
)
def test_two_replicas_that_differ_in_one_value_are_refused(options, tmp_path):
    run = naive.save_run(tmp_path / "run", {"w": FULL}, {"w": Cut((2, 2), (-1, 0))})
    damage(run, 2, rows=(40, 5))
    refuses(resharding(run, ROWS, *options), ["w: differs between rank 0 and rank 2"])


def test_another_stages_copy_serves_as_the_second_replica(tmp_path):
    run = naive.save_run(tmp_path / "run", {"w": FULL}, {"w": ROWS}, {"w": COLUMNS})
    damage(run, 0, rows=(70, 5))
    refuses(resharding(run, ROWS), "pipeline stages share it")


@pytest.mark.parametrize(
    ("replicas", "ranks", "value"),
    [(4, (0, 3), 0), (3, (1, 2), 0), (3, (0,), -1)],
    ids=["a tie", "most have lost a block", "too unlike to be a replica"],
)
def test_no_guess_is_made(replicas, ranks, value, tmp_path):
    run = naive.save_run(tmp_path / "run", {"w": FULL}, {"w": whole(replicas)})
    damage(run, *ranks, value=value)
    refuses(resharding(run, ROWS, "--memory", "64K", "--jobs", 1), "w: differs")


def test_the_first_replica_can_be_trusted(tmp_path):
    run = naive.save_run(tmp_path / "run", {"w": FULL}, {"w": whole(2)})
    damage(run, 1)
    cli(*resharding(run, ROWS, "--replicas", "first"))
    assert naive.load_run(tmp_path / "out") == naive.slices({"w": FULL}, {"w": ROWS})


@pytest.mark.parametrize("options", [(), ("--ranks", 0)])
def test_every_byte_of_an_earlier_output_is_checked_against_its_record(options, tmp_path):
    run = naive.save_run(tmp_path / "first", {"w": FULL}, {"w": whole(1)})
    cli(*resharding(run, COLUMNS))
    run = (tmp_path / "out").rename(tmp_path / "run")
    path = naive.rank_file(run, 1)
    path.write_bytes(path.read_bytes().replace(FULL[200, 130].tobytes(), b"oops"))
    refuses(resharding(run, ROWS, *options), [path.name, "record"])


@pytest.mark.parametrize(
    ("bad", "degrees"), [(np.nan, ("--mp", 2, "--pp", 2)), (-np.inf, ("--dp", 2, "--mp", 8))]
)
def test_a_save_that_is_not_finite_is_not_resharded_for_a_job(bad, degrees, tmp_path):
    run = copy_of("dp2_mp4_opt", tmp_path)

    def spoil(held):
        held[LATE] = held[LATE].array.copy()
        held[LATE][-1, -1] = bad

    naive.edit(naive.rank_file(run, 7), spoil)
    words = "reshard", run, *degrees, "-o", tmp_path / "out"
    fails(*words, saying=["rank_7", f"{LATE}: NaN or infinity at [", "--accept DAT005"])
    assert not (tmp_path / "out").exists()
    cli(*words, "--accept", "DAT005")


def test_a_scan_counts_the_bad_values_of_all_but_per_rank_state(tmp_path):
    bad = FULL.copy()
    bad[200, 1] = bad[7, 250] = np.nan
    tensors = {"v": FULL, "w": bad, "accu_grads.w": bad, "ids": bad.view("<i4")}
    run = naive.save_run(tmp_path / "run", tensors, dict.fromkeys(tensors, COLUMNS))
    save, how = open_run(locate(run), Reading()), (Workers(1 << 16), Progress())
    [problem] = non_finite_problems(save, *how)
    assert problem.text == "w: NaN or infinity in 2 of its elements, first at [7, 250]"
    assert "rank_1" in str(problem.file)
    assert first_non_finite(save, *how).item == "w"
    sound = {name: tensor for name, tensor in save.tensors.items() if name != "w"}
    assert first_non_finite(replace(save, tensors=sound), *how) is None
