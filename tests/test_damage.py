"""Seeded fuzzing: damaged input gets a result or a message, never a traceback or a hang."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stratckpt
from stratckpt import Degrees, StratckptError
from tests import naive
from tests.naive import Cut, counting
from tests.support import MANUAL, RUNS, cli, fails, layout, sharded, strategy

pytestmark = pytest.mark.filterwarnings("ignore::stratckpt.StratckptWarning")

DICE = st.randoms(use_true_random=True)
"""Seeded, but even: Hypothesis would favour a file's first bytes."""
NUMBERS = st.sampled_from([-2, -1, 0, 1, 2, 3, 4, 7, 64, 2**20, 2**31 - 1, 2**32, 2**63 - 1, 2**70])
ODD_VALUES = st.one_of(
    NUMBERS,
    NUMBERS,
    st.lists(NUMBERS, max_size=4),
    st.sampled_from([None, True, 1.5, "", "../x", "F32", {}, [[]], [[0, 1], -1], [2] * 40]),
)
TENSORS = {"l.0.w": counting(4, 4), "adam_m.l.0.w": counting(4, 4), "step_num": counting(1)}
STAGE = {"l.0.w": Cut((2, 2), (0, -1), opt=-1), "adam_m.l.0.w": Cut((2, 2), (0, -1), opt=-1)}


def mutate_bytes(data, draw):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        at, new = draw(DICE).randint(0, len(data)), draw(DICE).randbytes(draw(st.integers(0, 3)))
        new = draw(st.sampled_from([new, new, b"\xff" * 9 + b"\x01", b"\xff\xff\xff\x7f"]))
        data[at : draw(st.sampled_from([at + len(new)] * 4 + [at, len(data)]))] = new
    return bytes(data)


def mutate_json(document, draw):
    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    for _ in range(draw(st.integers(1, 2))):
        if found := list(places(document)):
            node, key = draw(DICE).choice(found)
            node[key] = json.loads(json.dumps(draw(ODD_VALUES)))
            if draw(DICE).random() < 0.15:
                del node[key]
    return json.dumps(document).encode()


def use_every_way(path, folder):
    """Any exception but the product's own fails the test."""
    for use in (
        lambda: stratckpt.validate(path, deep=True),
        lambda: stratckpt.describe(path, rank=0),
        lambda: stratckpt.diff(path, RUNS["special"] / "manual_split_rank_0.json"),
        lambda: stratckpt.convert(path, folder / "converted.json"),
        lambda: stratckpt.convert(path, folder / "converted.ckpt"),
        lambda: stratckpt.derive(path, folder / "derived.ckpt", Degrees(dp=2, mp=2, pp=1)),
        lambda: stratckpt.merge_weights(path, folder / "merged.safetensors"),
    ):
        with suppress(StratckptError):
            use()


@pytest.mark.parametrize("name", ["s.ckpt", "s.json", "group.pb", "w.ckpt", "w.safetensors"])
@settings(max_examples=120)
@given(st.data())
def test_mutated_bytes(name, data):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        if name.startswith("w"):
            naive.save(path, TENSORS, checksum=data.draw(st.booleans()))
        else:
            pattern = "group*" if name == "group.pb" else f"manual_split_rank_0{path.suffix}"
            shutil.copyfile(next(RUNS["special"].glob(pattern)), path)
        path.write_bytes(mutate_bytes(path.read_bytes(), data.draw))
        use_every_way(path, Path(folder))


@settings(max_examples=250)
@given(st.data())
def test_mutated_json_strategies(data):
    layouts = {"0-w": layout(**sharded(-1)), "0-adam_m.w": layout(), "1-t": layout(**MANUAL)}
    operators = [("MatMul_w", [[2, 1], [4, 1]], 0), ("Gather_t", [[4, 1], [1, 4]], 1)]
    with tempfile.TemporaryDirectory() as folder:
        path = strategy(Path(folder), layouts, operators)
        path.write_bytes(mutate_json(json.loads(path.read_text()), data.draw))
        use_every_way(path, Path(folder))


@settings(max_examples=120)
@given(st.data())
def test_mutated_headers_within_a_run(data):
    with tempfile.TemporaryDirectory() as folder:
        run = naive.save_run(Path(folder, "run"), TENSORS, STAGE)
        path = naive.rank_file(run, data.draw(st.integers(0, 3)))
        whole = path.read_bytes()
        end = 8 + int.from_bytes(whole[:8], "little")
        header = mutate_json(json.loads(whole[8:end]), data.draw)
        path.write_bytes(len(header).to_bytes(8, "little") + header + whole[end:])
        use_every_way(run, Path(folder))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("forms")
    run = naive.save_run(root / "run", TENSORS, STAGE)
    counters = {"epoch_num": 1, "global_step": 1, "global_batch_size": 1}
    for form in ("checkpoint2", "unified"):
        stratckpt.reshard(run, root / form, form=form, counters=counters)
    return root


@pytest.mark.parametrize("name", ["metadata.json", "common.json", "param_name_map.json"])
@settings(max_examples=80)
@given(data=st.data())
def test_mutated_indexes(name, folders, data):
    with tempfile.TemporaryDirectory() as folder:
        form = "unified" if "map" in name else "checkpoint2"
        run = Path(shutil.copytree(folders / form, Path(folder, form)))
        [path] = run.rglob(name)
        path.write_bytes(mutate_json(json.loads(path.read_text()), data.draw))
        use_every_way(run, Path(folder))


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
