"""The one way that output reaches a stream."""

import codecs
import io
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path
from textwrap import wrap
from typing import TYPE_CHECKING

from stratckpt.errors import StratckptError
from stratckpt.text import printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

REPORT_VERSION = 1
Part = str | tuple[str, str]
"""Some text, perhaps with a style."""

# A list such as [[2, 1], [4, 1]] stays on one line.
_SPACE_IN_LIST = re.compile(r"(?<=,) (?=[-\w]{1,20}(?:, [-\w]{1,20}){0,32}\])|(?<=\],) (?=\[)")
_GLUE = "\N{NO-BREAK SPACE}"
_PLAIN = "stratckpt.plain"
_PLAIN_SIGNS = {
    "×": "x",
    "…": "...",
    "→": "->",
    "←": "<-",
    "·": ".",
    "─": "-",
    "│": "|",
    _GLUE: " ",
}


class Screen:
    """Standard output or standard error. rich is slow to load, so plain text bypasses it."""

    def __init__(self, *, stderr: bool) -> None:
        self.file = sys.stderr if stderr else sys.stdout
        accept_any_text(self.file)
        self.width = shutil.get_terminal_size().columns

    @cached_property
    def rich(self) -> "Console":
        """A console that takes strings as they are: no markup, emoji codes or highlighting."""
        from rich.console import Console

        class PassingBrokenPipes(Console):
            def on_broken_pipe(self) -> None:
                raise BrokenPipeError  # rich would exit 1, which here means findings.

        return PassingBrokenPipes(file=self.file, markup=False, emoji=False, highlight=False)

    def print(self, renderable: "RenderableType") -> None:
        self.rich.print(renderable)

    def write(self, lines: Iterable[Iterable[Part]]) -> None:
        """Print lines. None is wrapped, so that paths stay whole for grep and copying."""
        may_be_styled = self.file.isatty() or "FORCE_COLOR" in os.environ
        for parts in lines:
            if may_be_styled:
                self.rich.print(styled(*parts), soft_wrap=True)
            else:
                self.file.write("".join(text for text, _ in _pairs(parts)) + "\n")


def accept_any_text(stream: object) -> None:
    """Make a stream that is not UTF-8 write what it can in place of each character it lacks."""
    if isinstance(stream, io.TextIOWrapper) and stream.errors != _PLAIN and not _is_utf8(stream):
        codecs.register_error(_PLAIN, _plain_signs)
        stream.reconfigure(errors=_PLAIN)


def console(*, stderr: bool = False) -> Screen:
    return Screen(stderr=stderr)


def styled(*parts: Part) -> "Text":
    """The parts as rich's text."""
    from rich.text import Text

    return Text.assemble(*_pairs(parts))


def say(*parts: Part, stderr: bool = False) -> None:
    """Print one line."""
    console(stderr=stderr).write([parts])


def say_lines(lines: Iterable[Iterable[Part]], *, stderr: bool = False) -> None:
    console(stderr=stderr).write(lines)


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Aligned columns. Nothing is cut or wrapped, so every figure can be copied."""
    from rich.cells import cell_len

    table = [list(header), *([printable(_cell(value)) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    lines = (
        "  ".join(cell + " " * (n - cell_len(cell)) for cell, n in zip(row, widths, strict=True))
        for row in table
    )
    console().write((indent, (x.rstrip(), "" if n else "bold")) for n, x in enumerate(lines))


def say_paragraph(text: str, lead: str = "", style: str = "", *, stderr: bool = False) -> None:
    """Print wrapped text. `lead` stands before the first line, and the others hang under it."""
    width = max(console(stderr=stderr).width - len(lead), 20)
    glued = _SPACE_IN_LIST.sub(_GLUE, printable(text))
    lines = wrap(glued, width, break_long_words=False, break_on_hyphens=False)
    for number, line in enumerate(lines):
        say((" " * len(lead) if number else lead, style), line.replace(_GLUE, " "), stderr=stderr)


def print_json(document: Mapping[str, object]) -> None:
    """Print a report as one versioned JSON document."""
    import orjson

    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    versioned = _plain({"version": REPORT_VERSION, **document})
    text = orjson.dumps(versioned, option=options).decode()
    if not _is_utf8(sys.stdout):
        text = re.sub(r"[^\x00-\x7f]+", lambda found: json.dumps(found[0])[1:-1], text)
    sys.stdout.write(text)


def fields_of(result: object, *properties: str) -> dict[str, object]:
    """A result as a JSON object, whose keys are its attributes' names."""
    return {name: getattr(result, name) for name in properties} | vars(result)


def print_warning(message: str) -> None:
    say(("warning: ", "bold yellow"), message, stderr=True)


def print_error(error: StratckptError) -> None:
    where = f"{error.where}: " if error.where else ""
    say(("error: ", "bold red"), (where, "bold"), error.message, stderr=True)
    if error.hint:
        say_paragraph(error.hint, "  hint: ", "cyan", stderr=True)


def _is_utf8(stream: object) -> bool:
    return codecs.lookup(getattr(stream, "encoding", None) or "utf-8").name == "utf-8"


def _plain_signs(error: UnicodeError) -> tuple[str, int]:
    """Our own signs in ASCII, and other characters as escapes."""
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return "".join(_PLAIN_SIGNS.get(sign) or ascii(sign)[1:-1] for sign in lacking), error.end


def _pairs(parts: Iterable[Part]) -> Iterator[tuple[str, str]]:
    """Each part's text and style. Control characters in names from files are spelled out."""
    for part in parts:
        text, style = (part, "") if isinstance(part, str) else part
        yield printable(text), style


def _cell(value: object) -> str:
    return str(list(value) if isinstance(value, tuple) else value)


def _plain(value: object) -> object:
    """A value in types that orjson accepts. It refuses invalid UTF-8, and integers over 64 bits."""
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
