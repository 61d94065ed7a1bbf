"""Damaged cases and dumps get an answer or a message, never a traceback."""

import copy
import os

from hypothesis import given, settings
from hypothesis import strategies as st

from stratckpt.operators.family import families
from tests.operators.support import DUMPS, RECORDED, ask
from tests.support import cli

EXAMPLES = int(os.environ.get("STRATCKPT_FUZZ_EXAMPLES", "80"))
COMMANDS = {
    **dict.fromkeys(("operator", "conv_halo", "conv_strategies"), ("op", "graph")),
    **dict.fromkeys(("lite_ranges", "lite_conv", "lite_chain"), ("split",)),
    "redistribution": ("redistribute", "graph"),
}
KEYS = sorted(
    {key for case in RECORDED for key in case["input"]}
    | {key for x in families().values() for key in (*x.constants, *(x.attributes or ()))}
    | {"context", "mindspore", "weights", "group", "width", "name"}
)

numbers = st.integers(-2, 9) | st.sampled_from([16, 24, 4096, 1 << 31, 1 << 40, 1 << 64])
words = st.sampled_from(["", "same", "pad", "1.5", "H", "\x1b[0m", *families()])
lists = st.lists(numbers, max_size=5)
oddities = st.sampled_from([None, True, 2.0, float("nan"), float("inf"), {}, [[]], [None]])
values = numbers | lists | st.lists(lists, max_size=3) | words | oddities


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


@st.composite
def damaged_cases(draw):
    """Mostly numbers for numbers, since other damage seldom gets past the schema."""
    kind = draw(st.sampled_from([*COMMANDS, "operator", "operator"]))
    case = copy.deepcopy(draw(st.sampled_from([x["input"] for x in RECORDED if x["kind"] == kind])))
    for _ in range(draw(st.integers(1, 3))):
        holder = draw(st.sampled_from(list(containers(case))))
        places = list(holder if isinstance(holder, dict) else range(len(holder)))
        action = draw(st.sampled_from(["alike", "alike", "alike", "replace", "drop", "add"]))
        if action == "add" or not places:
            if isinstance(holder, dict):
                holder[draw(st.sampled_from(KEYS))] = copy.deepcopy(draw(values))
            else:
                holder.append(draw(numbers))
            continue
        place = draw(st.sampled_from(places))
        if action == "drop":
            del holder[place]
        else:
            alike = {int: numbers, str: words, list: lists}.get(type(holder[place]), values)
            holder[place] = copy.deepcopy(draw(alike if action == "alike" else values))
    return draw(st.sampled_from(COMMANDS[kind])), case


def assert_explained(outcome):
    if outcome.code == 2:
        assert "error: " in outcome.err
    else:
        assert outcome.code in (0, 1)
        assert outcome.out
        assert ("refused" in outcome.out) >= (outcome.code == 1)
    assert "\x1b" not in outcome.out + outcome.err


@settings(max_examples=2 * EXAMPLES)
@given(damaged_cases(), st.sampled_from(["text", "json"]))
def test_damaged_case(asked, output_format):
    assert_explained(ask(*asked, "--format", output_format, code=None))


SPLICES = [*(bytes([x]) for x in b'(){}[]",%\n\xff\x00\x1b'), b"", b"%17", b"9" * 5000, b"\n}\n"]


@settings(max_examples=EXAMPLES)
@given(st.data(), st.sampled_from(["text", "json"]))
def test_damaged_dump(data, output_format):
    whole = (DUMPS / "sharded_8.ir").read_bytes().splitlines(keepends=True)
    lines = [line for line in whole if b"# In file" not in line]
    telling = [n for n, x in enumerate(lines) if b"MatMul" in x or b"group" in x or b"->" in x]
    for number in data.draw(st.lists(st.sampled_from(telling), min_size=1, max_size=3)):
        line = lines[number]
        start = data.draw(st.integers(0, len(line)))
        stop = start + data.draw(st.sampled_from([0, 0, 1, 3, 40, 1000]))
        lines[number] = line[:start] + data.draw(st.sampled_from(SPLICES)) + line[stop:]
    damaged = b"".join(lines)
    assert_explained(
        cli("infer", "overlap", "-", "--format", output_format, stdin=damaged, code=None)
    )
