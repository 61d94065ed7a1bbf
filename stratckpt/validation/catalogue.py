"""All rules, and choosing among them."""

from collections.abc import Sequence

from stratckpt.errors import StratckptError
from stratckpt.validation.registry import RULES, Rule
from stratckpt.validation.rules import (  # noqa: F401
    files,
    fit,
    groups,
    jobs,
    layouts,
    operators,
    runs,
    stages,
)

FAMILIES = {
    "FIL": "Files",
    "SCH": "Schema",
    "LAY": "Layouts",
    "MAN": "Manual splits",
    "OPS": "Operators",
    "STG": "Pipeline stages",
    "GRP": "Communication groups",
    "RUN": "Runs",
    "DAT": "Data (--deep)",
    "JOB": "Jobs",
    "FIT": "A job against a save",
    "LOS": "Losses that a command refuses",
}


def rules_matching(choices: Sequence[str]) -> list[Rule]:
    """The rules that `choices` select.

    Each choice is a code, the start of one or a rule's name, or several with commas.
    """
    everything = sorted(RULES.values(), key=lambda r: (list(FAMILIES).index(r.code[:3]), r.code))
    chosen: set[Rule] = set()
    for word in ",".join([choices] if isinstance(choices, str) else choices).split(","):
        word = word.strip()
        found = [r for r in everything if r.code.startswith(word.upper()) or r.name == word]
        if not found:
            raise StratckptError(f"there is no rule {word!r}", hint="`stratckpt rules` lists them")
        chosen.update(found if word else ())
    return [rule for rule in everything if rule in chosen or not choices]


def chosen_codes(select: Sequence[str], ignore: Sequence[str]) -> set[str]:
    ignored = rules_matching(ignore) if ignore else ()
    return {rule.code for rule in rules_matching(select) if rule not in ignored}
