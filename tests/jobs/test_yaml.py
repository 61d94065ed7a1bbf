"""Reading a job's YAML as MindFormers does, and editing its text."""

import json

import pytest

import stratckpt
from stratckpt.jobs.config import Config
from stratckpt.storage.location import locate
from tests.jobs.support import at, parsed, varied
from tests.support import cli


def read(folder, text, name="job.yaml"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Config.read(locate(folder / name))


def test_a_later_base_replaces_whole_sections(tmp_path):
    read(tmp_path, "a: {x: 1, y2: 1}\nb: {x: 1}", "first.yaml")
    read(tmp_path, "a: {x: 2, list: [1, 2]}", "second.yaml")
    config = read(tmp_path, "base_config: [first.yaml, second.yaml]\na: {list: [3]}\nb: {z: 3}")
    assert (config.get("a"), config.get("b")) == ({"x": 2, "list": [3]}, {"x": 1, "z": 3})


def test_scalars_and_repeated_keys_are_pyyamls(tmp_path):
    config = read(tmp_path, "a: off\nb: 010\nc: 1\nc: 2\nd: &d {x: 1, z: 1}\ne: {<<: *d, z: 2}")
    assert [config.get(key) for key in "abce"] == [False, 8, 2, {"x": 1, "z": 2}]


def test_the_model_folder_gives_the_keys_that_the_yaml_omits(tmp_path):
    sizes = {"model_type": "qwen3", "num_key_value_heads": 2, "num_hidden_layers": 6}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    changes = {"pretrained_model_dir": str(tmp_path), "model.model_config": {}}
    job = varied("qwen3_dp2_mp4", tmp_path / "job.yaml", changes)
    assert "2 KV heads" in cli("validate", job, code=1).said
    varied("qwen3_dp2_mp4", job, changes | {"model.model_config": {"num_key_value_heads": 4}})
    assert not stratckpt.validate(job).findings


LAUGHS = "a0: &a0 [1, 1, 1, 1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(30)
)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("model: !!python/object/apply:os.getcwd []", "python/object"),
        (LAUGHS, "aliases expanded"),
        ("a: &a [*a]", "no anchor"),
        ("a: " + "[" * 500, "nested deeper"),
        ("#" * 300_000, "larger than the limit"),
        ("base_config: job.yaml", "loop"),
        ("model:\n\tx: 1", "not valid YAML"),
        ("parallel_config:\n\u00a0\u00a0data_parallel: 2", "no-break space"),
        ("model:\n  a: 1\n\u3000b: 1", "ideographic space"),
        ("model:\n  a\uff1a1\n  b: 1", "fullwidth colon"),
        ("run_mode:\u00a0train\nseed:\u00a01", "no-break space"),
        ("model: 2024-13-45", "not valid YAML"),
        ("a: 1\n---\nb: 1", "not valid YAML"),
        ("- 1", "not a MindFormers job"),
        ("# nothing", "not a MindFormers job"),
        ("name: ci", "not a MindFormers job"),
        ("model: {}  # 模型".encode("gbk"), "UTF-8"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_unusable_files_are_findings(text, phrase, tmp_path):
    job = tmp_path / "job.yaml"
    job.write_bytes(text if isinstance(text, bytes) else text.encode())
    assert phrase in cli("validate", job, code=1).said
    assert phrase in cli("show", job, code=2).said


@pytest.mark.parametrize(
    ("before", "key", "value", "after"),
    [
        ("a: &n 1  # 一\nb: *n\n", "a", 2, "a: &n 2  # 一\nb: *n\n"),
        ("a: &n 1\nb: *n\n", "b", 2, "a: &n 1\nb: 2\n"),
        ("a:\r\n    x: 1 # x\r\nb: 1", "a.z", 2, "a:\r\n    x: 1 # x\r\n    z: 2\r\nb: 1"),
        ("a: {x: 1}", "a.z.k", 2, "a: {x: 1, z: {k: 2}}"),
        ("a: {}", "a.z", 2, "a: {z: 2}"),
        ("a:  # none\nb: 1", "a", "p", 'a: "p"  # none\nb: 1'),
        ("a:\nb: 1", "a.x", 1, "a: {x: 1}\nb: 1"),
        ("a:\n  x:\n# b\nb: 1", "a.z", 1, "a:\n  x:\n  z: 1\n# b\nb: 1"),
        ("a: |\n  text\n\n", "b.c", 1, "a: |\n  text\nb:\n  c: 1\n\n"),
        ("a:\n- [1, 1] # r\n- [1, 1]", "a", [[2, 1], [2, 1]], "a:\n- [2, 1] # r\n- [2, 1]"),
        ("a: # c\n  x: 1\n  z: 2\nb: 1", "a", None, "a: null # c\n  # x: 1\n  # z: 2\nb: 1"),
        ("a:\n  - 1\n  - 2\n", "a", 0, "a: 0\n  # - 1\n  # - 2\n"),
        ("a: 1\na: 2", "a", 3, "a: 1\na: 3"),
    ],
)
def test_an_edit_changes_nothing_else(before, key, value, after, tmp_path):
    assert read(tmp_path, f"\ufeff{before}").with_keys({key: value}).text == after


def test_keys_that_share_an_anchor_can_part(tmp_path):
    changes = {"p.mp": 2, "p.dp": 4, "q.x": 5}
    text = (
        read(tmp_path, "p: {dp: &n 2, mp: *n}\nd: &d {x: 1}\nq: {<<: *d}").with_keys(changes).text
    )
    assert {key: at(parsed(text), key) for key in changes} == changes
    assert parsed(text)["d"] == {"x": 1}
