"""What `convert`, `merge` and a derivation wrote."""

from stratckpt.report.console import fields_of, print_json, say, say_paragraph
from stratckpt.results.degrees import Derivation
from stratckpt.results.written import Written
from stratckpt.text import byte_size, counted


def print_written(written: Written, *, as_json: bool) -> None:
    if list(map(str, written.files)) == ["-"]:  # Standard output has the file itself.
        print_derivation(written.derivation, stderr=True)
    elif as_json:
        print_json(fields_of(written))
    else:
        print_derivation(written.derivation)
        count = len(written.files)
        what = str(written.files[0]) if count == 1 else counted(count, "file")
        say("wrote ", (what, "bold"), f": {written.summary}, {byte_size(written.bytes)}")


def print_derivation(derivation: Derivation | None, *, stderr: bool = False) -> None:
    if derivation is None:
        return
    say(("source: ", "bold"), str(derivation.source), stderr=stderr)
    say(("target: ", "bold"), str(derivation.target), stderr=stderr)
    if len(derivation.stage_layers) > 1:
        layers = ", ".join(map(str, derivation.stage_layers))
        say(("layers per stage: ", "bold"), layers, stderr=stderr)
    for assumption in derivation.assumptions:
        say_paragraph(assumption, "note: ", "yellow", stderr=stderr)
