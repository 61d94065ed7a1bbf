"""Reading a job's YAML as MindFormers does, and editing its text."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import stratckpt
from stratckpt.jobs.config import Config
from stratckpt.jobs.job import Job
from stratckpt.jobs.yaml_text import YamlText
from stratckpt.jobs.yaml_values import spelled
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
        ("c:\n  p: &n q\nt: *n\n", "c", None, 'c: null\n  # p: &n q\nt: "q"\n'),
        ("d: &d\n  x: 1\ne: *d", "d.z", 2, "d: &d\n  x: 1\n  z: 2\ne: *d"),
        ("d: &d {x: 1}\ne: *d", "e.z", 2, "d: &d {x: 1}\ne: {x: 1, z: 2}"),
        (
            "d: &d {s: {x: 1}}\ne: {<<: *d}",
            "e.s.z",
            2,
            "d: &d {s: {x: 1}}\ne: {<<: *d, s: {x: 1, z: 2}}",
        ),
        ("l:\n- type: a # r\n", "l", [{"type": "a", "n": 1}], "l:\n- type: a # r\n  n: 1\n"),
        ("model: {}", "model.rope_scaling", None, "model: {rope_scaling: null}"),
        ("a: {}", "a.absent", None, "a: {}"),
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


def test_two_merge_keys_in_one_mapping_are_read_as_pyyaml_reads_them(tmp_path):
    text = "a: &a {x: 1}\nb: &b {z: 2}\nboth:\n  <<: *a\n  <<: *b\n"
    config = read(tmp_path, text)
    assert config.values == yaml.safe_load(text)
    assert config.problem("both.z", "").line == 2


def test_aliases_follow_a_degree_except_where_they_define_the_training():
    text = "parallel_config: {data_parallel: &n 2}\nshards: *n\nseed: *n\nmodel: {top_k: *n}"
    job = Job.from_text(locate("job.yaml"), text).with_keys({"parallel_config.data_parallel": 4})
    assert job.text == text.replace("&n 2", "&n 4").replace("seed: *n", "seed: 2").replace(
        "k: *n", "k: 2"
    )
    assert job.config.values == parsed(job.text)


TEXT = st.lists(st.sampled_from([*"a1 \n\"'\\:#,模\x85\U000e0001", "no"])).map("".join)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT
NAMES = st.sampled_from(["a", "b", "c", "on", "x y"])
VALUES = st.recursive(
    SCALARS, lambda x: st.lists(x, max_size=3) | st.dictionaries(NAMES, x), max_leaves=6
)


@settings(max_examples=60)
@given(VALUES)
def test_pyyaml_reads_back_what_is_spelled(value):
    assert yaml.safe_load(spelled(value)) == value


@settings(max_examples=60)
@given(
    st.dictionaries(NAMES, VALUES, min_size=1),
    st.sampled_from([True, False, None]),
    st.dictionaries(st.lists(NAMES, min_size=1, max_size=3).map(".".join), VALUES, max_size=3),
)
def test_the_edited_text_has_the_changed_values(values, is_flow, changes):
    values["shared"] = [*values.values()]  # PyYAML writes these as aliases.
    text = yaml.safe_dump(values, default_flow_style=is_flow)
    config = Config(YamlText(locate("job.yaml"), text)).with_keys(changes)
    assert without_nulls(parsed(config.text)) == without_nulls(config.values)


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
