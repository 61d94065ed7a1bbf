"""The one way that output reaches a stream."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from textwrap import wrap

import orjson
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from stratckpt.errors import StratckptError
from stratckpt.text import printable

REPORT_VERSION = 1
Part = str | tuple[str, str]
"""Some text, perhaps with a style."""

# A list such as [[2, 1], [4, 1]] stays on one line.
_SPACE_IN_LIST = re.compile(r"(?<=,) (?=[-\w]{1,20}(?:, [-\w]{1,20}){0,32}\])|(?<=\],) (?=\[)")
_GLUE = "\N{NO-BREAK SPACE}"


def console(*, stderr: bool = False) -> Console:
    """A console that takes strings as they are: no markup, emoji codes or highlighting."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def styled(*parts: Part) -> Text:
    """Text from strings and (string, style) pairs. Names from files are safe in it."""
    text = Text()
    for part in parts:
        string, style = (part, None) if isinstance(part, str) else part
        text.append(printable(string), style)
    return text


def say(*parts: Part, stderr: bool = False) -> None:
    """Print one line. It is never wrapped, so paths stay whole for grep and copying."""
    say_lines([styled(*parts)], stderr=stderr)


def say_lines(lines: Iterable[Text], *, stderr: bool = False) -> None:
    stream = console(stderr=stderr)
    for line in lines:
        if stream.is_terminal:
            stream.print(line, soft_wrap=True)
        else:  # Far quicker, and the same.
            stream.file.write(f"{line.plain}\n")


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Aligned columns. Nothing is cut or wrapped, so every figure can be copied."""
    table = [list(header), *([printable(_cell(value)) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    lines = (
        "  ".join(cell + " " * (n - cell_len(cell)) for cell, n in zip(row, widths, strict=True))
        for row in table
    )
    say_lines(styled(indent, (x.rstrip(), "" if n else "bold")) for n, x in enumerate(lines))


def say_paragraph(text: str, lead: str = "", style: str = "", *, stderr: bool = False) -> None:
    """`lead` stands before the first line, and the others hang under it."""
    width = max(console(stderr=stderr).width - len(lead), 20)
    glued = _SPACE_IN_LIST.sub(_GLUE, printable(text))
    lines = wrap(glued, width, break_long_words=False, break_on_hyphens=False)
    for number, line in enumerate(lines):
        say((" " * len(lead) if number else lead, style), line.replace(_GLUE, " "), stderr=stderr)


def print_json(document: Mapping[str, object]) -> None:
    """Print a report as one versioned JSON document."""
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    versioned = _plain({"version": REPORT_VERSION, **document})
    sys.stdout.write(orjson.dumps(versioned, option=options).decode())


def fields_of(result: object, *properties: str) -> dict[str, object]:
    """A result's JSON keys are its attributes' names."""
    return {name: getattr(result, name) for name in properties} | vars(result)


def print_warning(message: str) -> None:
    say(("warning: ", "bold yellow"), message, stderr=True)


def print_error(error: StratckptError) -> None:
    where = f"{error.where}: " if error.where else ""
    say(("error: ", "bold red"), (where, "bold"), error.message, stderr=True)
    if error.hint:
        say_paragraph(error.hint, "  hint: ", "cyan", stderr=True)


def _cell(value: object) -> str:
    return str(list(value) if isinstance(value, tuple) else value)


def _plain(value: object) -> object:
    """As orjson takes it. A path may not be UTF-8, and a number from a file may be any size."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str | Path):
        return str(value).encode(errors="backslashreplace").decode()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    return str(value) if isinstance(value, int) and value.bit_length() > 64 - (value < 0) else value
