"""Tables, paragraphs and refusals, as all of these reports print them."""

import re
from collections.abc import Iterable, Sequence
from textwrap import wrap

from rich.cells import cell_len

from stratckpt.operators.errors import Refused
from stratckpt.report.console import console, say
from stratckpt.text import printable

# A list such as [[2, 1], [4, 1]] stays on one line.
_SPACE_IN_LIST = re.compile(r"(?<=,) (?=[-\w]+(?:, [-\w]+)*\])|(?<=\],) (?=\[)")
_GLUE = "\N{NO-BREAK SPACE}"


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Aligned columns. Nothing is cut or wrapped, so every figure can be copied."""
    table = [list(header), *([printable(_cell(value)) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for number, row in enumerate(table):
        cells = (cell + " " * (n - cell_len(cell)) for cell, n in zip(row, widths, strict=True))
        say(indent, ("  ".join(cells).rstrip(), "" if number else "bold"))


def show_paragraph(text: str, lead: str = "", style: str = "") -> None:
    """`lead` stands before the first line, and the others hang under it."""
    width = max(console().width - len(lead), 20)
    glued = _SPACE_IN_LIST.sub(_GLUE, printable(text))
    lines = wrap(glued, width, break_on_hyphens=False, break_long_words=False)
    for number, line in enumerate(lines):
        say((" " * len(lead) if number else lead, style), line.replace(_GLUE, " "))


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say()
        show_paragraph(note, "note: ", "cyan")


def show_refusal(refusal: Refused) -> None:
    show_paragraph(refusal.message, "refused: ", "bold red")
    if refusal.hint:
        show_paragraph(refusal.hint, "   hint: ", "cyan")


def refusal_document(refusal: Refused) -> dict[str, object]:
    return {"refused": refusal.reason, "rule": refusal.rule, "hint": refusal.hint or None}


def _cell(value: object) -> str:
    return str(list(value) if isinstance(value, tuple) else value)
