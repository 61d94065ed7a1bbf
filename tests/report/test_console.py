"""A stream that is not UTF-8 still gets every result."""

import io
import json
import sys

import pytest

from stratckpt.report.console import print_json, say


@pytest.fixture
def printed(monkeypatch):
    def printed(encoding, call, *arguments):
        monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
        call(*arguments)
        stream.flush()
        return stream.buffer.getvalue().decode(encoding)

    return printed


def test_signs_are_spelt_plainly_and_names_are_escaped(printed):
    assert printed("ascii", say, "2 × 4 → 权…") == "2 x 4 -> \\u6743...\n"
    assert printed("latin-1", say, "2 × 4 → é") == "2 × 4 -> é\n"


def test_json_stays_json(printed):
    name = "2 × 权 \N{GRINNING FACE}"
    assert json.loads(printed("ascii", print_json, {"name": name}))["name"] == name
