"""Checking what a Python caller passes, against the annotations of a function or a dataclass.

A value that has one meaning is converted: any iterable serves as a list, and numpy's numbers as
Python's. Annotations are read as they stand, so a quoted one is not checked.
"""

import collections.abc as abc
import os
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from itertools import islice
from numbers import Integral, Real
from reprlib import repr as short_repr
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from stratckpt.errors import StratckptError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MOST_ITEMS = 1 << 20
_LISTS = (abc.Sequence, abc.Collection, abc.Iterable, list, tuple)
_MAPPINGS = (abc.Mapping, dict)
_UNIONS = (Union, UnionType)
_WORDS = {
    NoneType: "None",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    object: "anything",
    os.PathLike: "a path",
}


class _MismatchError(Exception):
    """A value is not of the type that was tried."""


def checking_arguments(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function, so that it gets each argument as `checked` returns it."""

    @wraps(function)
    def call(*given: Any, **named: Any) -> Any:
        code, types = function.__code__, function.__annotations__
        names = code.co_varnames[: code.co_argcount]
        leading = (checked(n, x, types.get(n, object)) for n, x in zip(names, given, strict=False))
        others = {name: checked(name, x, types.get(name, object)) for name, x in named.items()}
        run: Callable[..., Any] = function
        return run(*leading, *given[len(names) :], **others)

    return call


def check_fields(options: Any) -> None:
    """Replace each field of a dataclass with what `checked` returns. For `__post_init__`."""
    for field in fields(options):
        value = checked(field.name, getattr(options, field.name), field.type)
        object.__setattr__(options, field.name, value)


def checked(name: str, value: object, annotation: object) -> Any:
    """`value` as the type that `annotation` names. Raises if it cannot be taken for one.

    >>> checked("ranks", (2 * n for n in range(3)), abc.Collection[int] | None)
    (0, 2, 4)
    >>> checked("ranks", "0-1", abc.Collection[int] | None)
    Traceback (most recent call last):
    stratckpt.errors.StratckptError: ranks is '0-1'; expected a list of whole numbers or None
    """
    if isinstance(value, abc.Iterator) and not hasattr(value, "read"):
        value = tuple(islice(value, _MOST_ITEMS + 1))  # A union may go through it twice.
    try:
        return _converted(value, annotation)
    except _MismatchError:
        message = f"{name} is {short_repr(value)}; expected {_in_words(annotation)}"
        raise StratckptError(message) from None


def conforms(value: object, annotation: object) -> bool:
    """Whether `checked` would take the value."""
    try:
        _converted(value, annotation)
    except _MismatchError:
        return False
    return True


def _converted(value: Any, annotation: Any) -> Any:
    if type(value) is annotation:
        return value
    kind, inner = get_origin(annotation) or annotation, get_args(annotation)
    if kind in _UNIONS:
        for member in inner:
            try:
                return _converted(value, member)
            except _MismatchError:
                continue
    elif kind is Literal:
        if any(isinstance(value, type(choice)) and value == choice for choice in inner):
            return value
    elif kind in _MAPPINGS:
        keys, items = inner or (object, object)
        if isinstance(value, abc.Mapping):
            return {_converted(key, keys): _converted(item, items) for key, item in value.items()}
    elif kind in _LISTS:
        return _as_list(value, inner[0] if inner else object, is_ordered=kind is not abc.Collection)
    elif kind is os.PathLike:
        if isinstance(value, os.PathLike) and isinstance(os.fspath(value), str):
            return value
    elif kind is bool:
        if (isinstance(value, Integral) or type(value).__name__ in ("bool", "bool_")) and (
            value in (0, 1)
        ):
            return bool(value)
    elif kind in (int, float):
        if isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool):
            return int(value) if isinstance(value, Integral) else float(value)
    elif kind is Any or not isinstance(kind, type) or isinstance(value, kind):
        return value
    raise _MismatchError


def _as_list(value: Any, item: Any, *, is_ordered: bool) -> Any:
    """`value` as a list or tuple of `item`. A lone string is refused.

    A string is iterable too, but as a list of globs its `*` would match every tensor.
    """
    if isinstance(value, range) and item is int:
        return value
    if isinstance(value, str | bytes | bytearray | abc.Mapping) or hasattr(value, "read"):
        raise _MismatchError
    try:
        found = list(islice(value, _MOST_ITEMS + 1))
    except TypeError:
        raise _MismatchError from None
    if is_ordered and isinstance(value, set | frozenset):
        if item in (int, float):  # Numbers are matched to stages or saves by their places.
            raise _MismatchError
        found.sort(key=str)
    if len(found) > _MOST_ITEMS:
        raise _MismatchError
    found = [_converted(one, item) for one in found]
    return found if isinstance(value, list) else tuple(found)


def _in_words(annotation: Any, *, plural: bool = False) -> str:
    kind, inner = get_origin(annotation) or annotation, get_args(annotation)
    if kind in _UNIONS or kind is Literal:
        each = (repr(x) if kind is Literal else _in_words(x, plural=plural) for x in inner)
        *others, last = each
        return f"{', '.join(others)} or {last}" if others else last
    noun, of = _WORDS.get(kind) or f"a {getattr(kind, '__name__', kind)}", ""
    if kind in _LISTS:
        noun, of = "a list", f" of {_in_words(inner[0], plural=True)}" if inner else ""
    elif kind in _MAPPINGS:
        keys, items = (_in_words(one, plural=True) for one in inner or (object, object))
        noun, of = "a dict", f" from {keys} to {items}"
    elif kind not in _WORDS:
        return f"an instance of {noun[2:]}"
    return f"{noun[2:]}s{of}" if plural and noun.startswith("a ") else noun + of
