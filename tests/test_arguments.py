"""From Python, an argument of the wrong type is one error that names it."""

import inspect
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

import stratckpt
from stratckpt import compat
from stratckpt.arguments import checked
from stratckpt.errors import StratckptError
from stratckpt.options import StrPath

FUNCTIONS = [
    member
    for member in vars(compat).values()
    if inspect.isfunction(member) and hasattr(member, "__wrapped__")
] + [member for name in stratckpt.__all__ if inspect.isfunction(member := getattr(stratckpt, name))]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_every_argument_of_every_function_is_checked(function):
    parameters = inspect.signature(function).parameters
    required = {name: object() for name, one in parameters.items() if one.default is one.empty}
    for name in parameters:
        with pytest.raises(StratckptError, match=f"^{name} is <object"):
            function(**{name: object()} | required)


@pytest.mark.parametrize("options", [stratckpt.Reading, stratckpt.Degrees, stratckpt.Edits])
def test_every_option_is_checked(options):
    for field in fields(options):
        with pytest.raises(StratckptError, match=f"^{field.name} is <object"):
            options(**{field.name: object()})


def test_a_generator_of_globs_is_kept():
    assert stratckpt.Edits(exclude=(f"{name}.*" for name in "ab")).exclude == ("a.*", "b.*")


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        (np.int64(3), int | None, 3),
        (np.bool_(True), bool, True),
        (np.float32(0.5), float, 0.5),
        (2, float, 2),
        (np.arange(2), Collection[int], (0, 1)),
        ({"b", "a"}, Sequence[str], ("a", "b")),
        (iter([Path("a"), "b"]), StrPath | Sequence[StrPath], (Path("a"), "b")),
        (iter([[0], [1]]), int | Sequence[int] | Sequence[Sequence[int]], ([0], [1])),
        ({"step": np.int32(1)}, Mapping[str, float], {"step": 1}),
    ],
)
def test_what_has_one_meaning_is_converted(value, annotation, expected):
    assert repr(checked("x", value, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "annotation", "words"),
    [
        (True, int, "a whole number"),
        (2.0, int, "a whole number"),
        ("no", bool, "True or False"),
        (b"run", StrPath, "a string or a path"),
        ("*", Sequence[str], "a list of strings"),
        ({2, 1}, Sequence[float], "a list of numbers"),
        (itertools.count(), Collection[int], "a list of whole numbers"),
        ({"step": "1"}, Mapping[str, float], "a dict from strings to numbers"),
        (["full"], Literal["full", "off"] | None, "'full' or 'off' or None"),
    ],
)
def test_anything_else_is_refused(value, annotation, words):
    with pytest.raises(StratckptError, match=f"^x is .*; expected {words}$"):
        checked("x", value, annotation)
