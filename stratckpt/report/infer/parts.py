"""Tables, paragraphs and refusals, as all of these reports print them."""

from collections.abc import Iterable, Sequence
from textwrap import wrap

from rich.cells import cell_len

from stratckpt.operators.errors import Refused
from stratckpt.report.console import console, say
from stratckpt.text import printable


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
    for number, line in enumerate(wrap(printable(text), width, break_on_hyphens=False)):
        say((" " * len(lead) if number else lead, style), line)


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say()
        show_paragraph(note, "note: ", "cyan")


def show_refusal(refusal: Refused) -> None:
    say(("refused: ", "bold red"), (f"{refusal.rule}: ", "bold"), refusal.reason)
    if refusal.hint:
        say(("  hint: ", "cyan"), refusal.hint)


def refusal_document(refusal: Refused) -> dict[str, object]:
    return {"refused": refusal.reason, "rule": refusal.rule, "hint": refusal.hint or None}


def _cell(value: object) -> str:
    return str(list(value) if isinstance(value, tuple) else value)
