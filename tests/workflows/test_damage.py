"""Seeded fuzzing: damaged input gets a message, or a result that is right.

Each test first shows that its commands accept the undamaged input, and at the end that they refused
some of the damage. Otherwise it would pass without reaching the code that it is for.
"""

import json
import shutil
from collections import Counter
from random import Random

import pytest

import stratckpt
from stratckpt import Degrees, StratckptError
from tests import naive
from tests.naive import Cut, counting
from tests.support import MANUAL, RECORD, RUNS, cli, fails, layout, sharded, strategy

pytestmark = pytest.mark.filterwarnings("ignore::stratckpt.StratckptWarning")

NUMBERS = [-2, -1, 0, 1, 2, 3, 4, 7, 64, 2**20, 2**31 - 1, 2**32, 2**63 - 1, 2**70]
ODDITIES = [None, True, 1.5, "", "../x", "F32", {}, [[]], [[0, 1], -1], [2] * 40]
HUGE_VARINTS = [b"\xff" * 9 + b"\x01", b"\xff\xff\xff\x7f"]
TENSORS = {
    "l.0.w": counting(4, 4),
    "adam_m.l.0.w": counting(4, 4, start=100),
    "step_num": counting(1),
}
STAGE = {"l.0.w": Cut((2, 2), (0, -1), opt=-1), "adam_m.l.0.w": Cut((2, 2), (0, -1), opt=-1)}
TARGET = dict.fromkeys(STAGE, Cut((2,), (-1, 0)))
FOR_STRATEGIES = {"validate", "show", "diff", "to json", "to ckpt"}
FOR_WEIGHTS = {"validate", "show", "merge", "reshard", "diff values"}


def mutate_bytes(data, dice):
    data = bytearray(data)
    for _ in range(dice.randint(1, 3)):
        at, new = dice.randint(0, len(data)), dice.randbytes(dice.randint(0, 3))
        new = dice.choice([new, new, *HUGE_VARINTS])
        data[at : dice.choice([at + len(new)] * 4 + [at, len(data)])] = new
    return bytes(data)


def mutate_json(data, dice):
    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    document = json.loads(data)
    for _ in range(dice.randint(1, 2)):
        if found := list(places(document)):
            node, key = dice.choice(found)
            numbers = dice.choices(NUMBERS, k=dice.randint(0, 4))
            values = [*dice.choices(NUMBERS, k=2), numbers, dice.choice(ODDITIES)]
            node[key] = json.loads(json.dumps(dice.choice(values)))
            if dice.random() < 0.15:
                del node[key]
    return json.dumps(document).encode()


def mutate_header(data, dice):
    end = 8 + int.from_bytes(data[:8], "little")
    header = mutate_json(data[8:end], dice)
    return len(header).to_bytes(8, "little") + header + data[end:]


def use_every_way(source, original, target, out):
    """The result of each command that accepts `source`. Any other exception fails the test."""
    uses = {
        "validate": lambda: stratckpt.validate(source, deep=True),
        "show": lambda: stratckpt.describe(source, rank=0),
        "diff": lambda: stratckpt.diff(source, target),
        "to json": lambda: stratckpt.convert(source, out / "converted.json"),
        "to ckpt": lambda: stratckpt.convert(source, out / "converted.ckpt"),
        "derive": lambda: stratckpt.derive(source, out / "derived.ckpt", Degrees(dp=2, mp=2, pp=1)),
        "merge": lambda: stratckpt.merge_weights(source, out / "merged.safetensors"),
        "reshard": lambda: stratckpt.reshard(source, out / "run", target, form="safetensors"),
        "diff values": lambda: stratckpt.diff_values(original, source),
    }
    results = {}
    for name, use in uses.items():
        try:
            results[name] = use()
        except StratckptError as error:
            assert error.message
    if "validate" in results and not results["validate"].ok:
        del results["validate"]
    if "reshard" not in results:
        assert not list(out.glob("run/checkpoint/*/*.safetensors"))
    return results


def fuzz(source, files, mutate, *, rounds, accepted_by, check=lambda results, out: None):
    """Damage one of `files`, which are `source` or lie in it, and give it to every command."""
    folder = source.parent
    copy = shutil.copytree if source.is_dir() else shutil.copyfile
    original = copy(source, folder / f"original_{source.name}")
    target, out = naive.save_strategy(folder / "target" / "strategy.ckpt", TARGET), folder / "out"

    def attempt():
        out.mkdir()
        results = use_every_way(source, original, target, out)
        check(results, out)
        shutil.rmtree(out)
        return results.keys()

    assert attempt() >= accepted_by
    refusals = Counter()
    for seed in range(rounds):
        print("seed", seed)  # pytest shows it on a failure.
        dice = Random(seed)
        path = dice.choice(files)
        whole = path.read_bytes()
        path.write_bytes(mutate(whole, dice))
        refusals.update(accepted_by - attempt())
        path.write_bytes(whole)
    assert refusals.keys() == accepted_by


def only_bytes(ranks):
    return [{name: stored.data for name, stored in held.items()} for held in ranks]


def assert_exact(results, out):
    """What a command writes, it writes as if there had been no damage."""
    if "reshard" in results:
        assert only_bytes(naive.load_run(out / "run")) == only_bytes(naive.slices(TENSORS, TARGET))
    if "merge" in results:
        merged = naive.load(out / "merged.safetensors")
        assert only_bytes([merged]) == [{name: full.tobytes() for name, full in TENSORS.items()}]


@pytest.mark.parametrize("name", ["manual_split_rank_0.ckpt", "manual_split_rank_0.json"])
def test_mutated_strategy_bytes(name, tmp_path):
    path = shutil.copyfile(RUNS["special"] / name, tmp_path / name)
    fuzz(path, [path], mutate_bytes, rounds=120, accepted_by=FOR_STRATEGIES)


def test_mutated_group_bytes(tmp_path):
    path = shutil.copyfile(RUNS["special"] / "group_info_rank_1.pb", tmp_path / "group.pb")
    fuzz(path, [path], mutate_bytes, rounds=120, accepted_by={"validate", "to json"})


@pytest.mark.parametrize("suffix", [".ckpt", ".safetensors"])
@pytest.mark.parametrize("checksum", [False, True])
def test_mutated_weight_bytes(suffix, checksum, tmp_path):
    path = naive.save(tmp_path / f"w{suffix}", TENSORS, checksum=checksum)
    tensors = naive.load(path)

    def check(results, out):
        if "diff values" in results and results["diff values"].equal:
            assert only_bytes([naive.load(path)]) == only_bytes([tensors])
        if "reshard" in results:
            assert stratckpt.diff_values(path, out / "run").equal

    fuzz(path, [path], mutate_bytes, rounds=60, accepted_by=FOR_WEIGHTS, check=check)


def test_mutated_json_strategies(tmp_path):
    layouts = {name: layout(dev_matrix=[2, 2], **sharded(-1, 2)) for name in ("0-w", "0-adam_m.w")}
    layouts["1-t"] = layout(dev_matrix=[4], **MANUAL)
    operators = [("MatMul_w", [[2, 1], [2, 1]], 0), ("Gather_t", [[4, 1], [1, 4]], 1)]
    path = strategy(tmp_path, layouts, operators)
    fuzz(path, [path], mutate_json, rounds=250, accepted_by=FOR_STRATEGIES)


def test_mutated_headers_within_a_run(tmp_path):
    run = naive.save_run(tmp_path / "run", TENSORS, STAGE)
    files = [naive.rank_file(run, rank) for rank in range(4)]
    fuzz(run, files, mutate_header, rounds=120, accepted_by=FOR_WEIGHTS, check=assert_exact)


@pytest.mark.parametrize("suffix", [".ckpt", ".safetensors"])
def test_a_flipped_bit_in_a_shard_is_a_difference_and_fails_its_checksum(suffix, tmp_path):
    original = naive.save_run(tmp_path / "a", TENSORS, STAGE, suffix=suffix, checksum=True)
    run = shutil.copytree(original, tmp_path / "b")
    target = naive.save_strategy(tmp_path / "strategy.ckpt", TARGET)
    for rank, held in enumerate(naive.slices(TENSORS, STAGE)):
        path = naive.rank_file(run, rank)
        whole = path.read_bytes()
        at = whole.index(held["adam_m.l.0.w"].data) + 5 * rank
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        [difference] = stratckpt.diff_values(original, run).differences
        assert (difference.name, difference.count) == ("adam_m.l.0.w", 1)
        with pytest.raises(StratckptError, match="checksum"):
            stratckpt.reshard(run, tmp_path / f"out_{rank}", target)
        path.write_bytes(whole)


@pytest.mark.parametrize("name", ["metadata.json", "common.json", "param_name_map.json"])
def test_mutated_indexes(name, tmp_path):
    source, run = naive.save_run(tmp_path / "source", TENSORS, STAGE), tmp_path / "run"
    counters = {"epoch_num": 1, "global_step": 1, "global_batch_size": 1}
    form = "unified" if "map" in name else "checkpoint2"
    stratckpt.reshard(source, run, form=form, counters=counters)
    shutil.rmtree(run / RECORD)  # Or its checksums might refuse the damage before any reader did.

    def check(results, out):
        if "merge" in results:
            merged = naive.load(out / "merged.safetensors")
            assert all(merged[n].data == TENSORS[n].tobytes() for n in merged.keys() & STAGE)

    fuzz(run, list(run.rglob(name)), mutate_json, rounds=80, accepted_by=FOR_WEIGHTS, check=check)


def test_input_past_a_limit_is_refused_unread(tmp_path):
    with (tmp_path / "s.json").open("wb") as file:
        file.write(b"{")
        file.truncate(1 << 40)
    fails("show", tmp_path / "s.json", saying="limit of 256.0 MiB")
    (tmp_path / "w.safetensors").write_bytes((1 << 40).to_bytes(8, "little") + b"{}")
    fails("show", tmp_path / "w.safetensors", saying="the limit is 100,000,000")
    huge = strategy(tmp_path, {"w": layout(dev_matrix=[2**20, 4])})
    fails("show", huge, saying="limit of 1048576 devices")
    (tmp_path / "s.json").write_text("[" * 100_000)
    assert "FIL001" in cli("validate", tmp_path / "s.json", code=1).out
