"""The one way that output reaches a stream."""

import sys
from collections.abc import Mapping

import orjson
from rich.console import Console
from rich.text import Text

from stratckpt.errors import StratckptError
from stratckpt.text import printable

REPORT_VERSION = 1


def console(*, stderr: bool = False) -> Console:
    """A console that takes strings as they are: no markup, emoji codes or highlighting."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def styled(*parts: str | tuple[str, str]) -> Text:
    """Text from strings and (string, style) pairs. Names from files are safe in it."""
    text = Text()
    for part in parts:
        string, style = (part, None) if isinstance(part, str) else part
        text.append(printable(string), style)
    return text


def say(*parts: str | tuple[str, str], stderr: bool = False) -> None:
    """Print one line. It is never wrapped, so paths stay whole for grep and copying."""
    console(stderr=stderr).print(styled(*parts), soft_wrap=True)


def print_json(document: Mapping[str, object]) -> None:
    """Print a report as one versioned JSON document."""
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    sys.stdout.write(orjson.dumps({"version": REPORT_VERSION, **document}, option=options).decode())


def print_warning(message: str) -> None:
    say(("warning: ", "bold yellow"), message, stderr=True)


def print_error(error: StratckptError) -> None:
    where = f"{error.where}: " if error.where else ""
    say(("error: ", "bold red"), (where, "bold"), error.message, stderr=True)
    if error.hint:
        say(("  hint: ", "cyan"), error.hint, stderr=True)
