"""Notes and refusals, as all of these reports print them."""

from collections.abc import Iterable

from stratckpt.operators.errors import Refused
from stratckpt.report.console import say, say_paragraph


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say()
        say_paragraph(note, "note: ", "cyan")


def show_refusal(refusal: Refused) -> None:
    say_paragraph(refusal.message, "refused: ", "bold red")
    if refusal.hint:
        say_paragraph(refusal.hint, "   hint: ", "cyan")


def refusal_document(refusal: Refused) -> dict[str, object]:
    return {"refused": refusal.reason, "rule": refusal.rule, "hint": refusal.hint or None}
