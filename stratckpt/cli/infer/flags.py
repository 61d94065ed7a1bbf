"""The flags of `infer`. Each sets one key of the JSON case, and overrides a case file's value."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Annotated, Any

import typer

from stratckpt.cli.options import option
from stratckpt.errors import StratckptError

_KEY = re.compile(r"\.(\w+)")
_FLAG_OF_KEY = {
    "shapes": "shape",
    "strategy": "cut",
    "out_strategy": "out-cut",
    "attrs": "attr",
    "input_shape": "input",
    "weight_shape": "weight",
    "pad_list": "pad",
    "convs": "conv",
}
"""Other keys have flags of their own names."""


class GraphFormat(str, Enum):
    TEXT = "text"
    JSON = "json"
    DOT = "dot"


class Release(str, Enum):
    CURRENT = "2.10"
    LEGACY = "1.5"


class Mode(str, Enum):
    N = "N"
    H = "H"
    CIN = "CIN"
    COUT = "COUT"


Case = Annotated[
    str | None,
    typer.Argument(metavar="CASE.json", help="A case file, or - for standard input."),
]
GraphFormatOption = Annotated[
    GraphFormat, typer.Option("--format", help="How to print the report; dot is for Graphviz.")
]
Op = Annotated[str | None, option("--op", "The operator, such as MatMul.", metavar="NAME")]
Shapes = Annotated[
    list[str] | None,
    option("--shape", "An input's full shape. Give one for each input.", metavar="16,32"),
]
CutsOption = Annotated[
    list[str] | None,
    option(
        "--cut",
        "How many parts each dim of an input is cut into. Give one for each input.",
        metavar="2,1",
    ),
]
OutCut = Annotated[
    str | None, option("--out-cut", "The same for the output (out_strategy).", metavar="4,1")
]
Attrs = Annotated[
    list[str] | None,
    option("--attr", "An attribute or constant argument. Repeatable.", metavar="KEY=VALUE"),
]
Devices = Annotated[int | None, option("--devices", "The number of devices.", metavar="N")]
Rank = Annotated[int | None, option("--rank", "The rank to report on. Default: 0.", metavar="N")]
MindSpore = Annotated[
    Release | None,
    typer.Option("--mindspore", help="The MindSpore release whose rules convolutions follow."),
]
SourceLayout = Annotated[
    str | None,
    option(
        "--from",
        "The source layout: a device matrix and a tensor map, as in 2,4:1,-1.",
        metavar="MATRIX:MAP",
    ),
]
TargetLayout = Annotated[str | None, option("--to", "The target layout.", metavar="MATRIX:MAP")]
AllToAll = Annotated[
    bool | None,
    typer.Option("--alltoall/--no-alltoall", help="Whether redistribution may use AlltoAll."),
]


def load_case(path: str | None, flags: Mapping[str, Any]) -> tuple[Any, object]:
    """The case with the flags applied, and its file's name for messages, or "" without a file."""
    from stratckpt.storage.documents import parse_json, read_document
    from stratckpt.storage.location import locate

    if path is None:
        return overlaid({}, flags), ""
    return overlaid(parse_json(read_document(locate(path)), path), flags), path


def in_terms_of_flags(faults: Iterable[tuple[str, str]]) -> StratckptError:
    """Reword schema errors to name flags, for a user who gave no case file."""
    missing, wrong = [], []
    for path, message in faults:
        named = re.findall(r"'(\w+)'", message)
        if message.endswith("is a required property"):
            missing += named
        elif message.startswith("Additional properties"):
            wrong.append(f"{_flag_for(named[0])} does not go with the other flags")
        elif path.startswith("$.attrs."):
            wrong.append(f"--attr {_KEY.findall(path)[1]}: {message}")
        else:
            keys = _KEY.findall(path) or [""]
            wrong.append(f"{_flag_for('shape' if 'shape' in keys else keys[0])}: {message}")
    needed = ", ".join(dict.fromkeys(map(_flag_for, missing)))
    return StratckptError(
        wrong[0] if wrong else f"missing {needed}", hint="see --help, or give a case file"
    )


def _flag_for(key: str) -> str:
    return "--" + _FLAG_OF_KEY.get(key, key)


def operator_keys(
    op: str | None,
    shapes: list[str] | None,
    cuts: list[str] | None,
    out_cut: str | None,
    attrs: list[str] | None,
    devices: int | None,
    release: Release | None,
) -> dict[str, Any]:
    return {
        "op": op,
        "shapes": each(integers, shapes),
        "strategy": each(integers, cuts),
        "out_strategy": None if out_cut is None else [integers(out_cut)],
        "attrs": dict(map(_attribute, attrs)) if attrs else None,
        "devices": devices,
        "mindspore": release and release.value,
    }


def redistribution_keys(
    source: str | None, target: str | None, shapes: list[str] | None, alltoall: bool | None
) -> dict[str, Any]:
    if len(shapes := shapes or []) > 2:
        raise StratckptError("--shape takes the source's shape and at most one more, the target's")
    sides = {"from": _layout(source), "to": _layout(target)}
    for side, shape in zip(sides.values(), shapes, strict=False):
        side["shape"] = integers(shape)
    return {**{key: side or None for key, side in sides.items()}, "enable_alltoall": alltoall}


def integers(text: str) -> list[int]:
    """
    >>> integers("16,32"), integers("16x32"), integers("(2, -1)"), integers("1:3"), integers("")
    ([16, 32], [16, 32], [2, -1], [1, 3], [])
    """
    inner = text.strip("()[], ")
    try:
        return [int(word) for word in re.split("[,x:/]", inner)] if inner else []
    except ValueError:
        raise StratckptError(f"{text!r} is not a list of integers, such as 16,32") from None


def each(read: Callable[[str], Any], texts: Iterable[str] | None) -> list[Any] | None:
    return list(map(read, texts)) if texts else None


def sides(text: str | None, count: int) -> list[int] | None:
    """`count` numbers, or one that stands for them all."""
    if text is None:
        return None
    numbers = integers(text)
    return numbers * count if len(numbers) == 1 else numbers


def link(text: str) -> dict[str, int]:
    if not 1 <= len(numbers := integers(text)) <= 2:
        raise StratckptError(f"--conv is {text!r}; expected KERNEL or KERNEL/STRIDE")
    return dict(zip(("kernel", "stride"), numbers, strict=False))


def _layout(text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    if text.count(":") != 1:
        raise StratckptError(f"{text!r} is not a device matrix and a tensor map, such as 2,4:1,-1")
    return dict(zip(("dev_matrix", "tensor_map"), map(integers, text.split(":")), strict=True))


def _attribute(text: str) -> tuple[str, Any]:
    """
    >>> [_attribute(x)[1] for x in ("keep_dims=True", "pad=1,0,1,0", "axis=-1", "pad_mode=same")]
    [True, [1, 0, 1, 0], -1, 'same']
    >>> _attribute("shape=64,")
    ('shape', [64])
    """
    key, equals, value = text.partition("=")
    if not equals:
        raise StratckptError(f"--attr is {text!r}; expected KEY=VALUE, such as transpose_b=true")
    spelling = value.lower().replace("(", "[").replace(",)", "]").replace(")", "]")
    for candidate in (spelling, f"[{spelling.removesuffix(',')}]"):
        try:
            return key, json.loads(candidate)
        except (ValueError, RecursionError):
            continue
    return key, value


def overlaid(document: Any, flags: Mapping[str, Any]) -> Any:
    """`document` with the flags' values. If it is not an object, the schema check will say so."""
    if not isinstance(document, dict):
        return document
    given = {
        key: overlaid(document.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in flags.items()
        if value is not None
    }
    return document | given
