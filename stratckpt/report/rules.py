"""The rules explained, in the terminal and as docs/rules.md."""

from collections.abc import Sequence
from itertools import groupby

from stratckpt.report.console import say, say_paragraph
from stratckpt.validation.catalogue import FAMILIES
from stratckpt.validation.registry import Rule

_INTRODUCTION = """# Rules

What `stratckpt validate` checks. `stratckpt rules CODE` prints the same text, and
`stratckpt rules --format markdown` writes this page. A code keeps its meaning in every release.
"""


def print_rules(rules: Sequence[Rule], *, explained: bool) -> None:
    for number, rule in enumerate(rules):
        if not explained:
            lead = f"{rule.code}  {rule.severity.value:<7}  "
            say_paragraph(rule.summary, lead, "bold")
            continue
        if number:
            say()
        say((f"{rule.code} {rule.name}", "bold"), f" ({rule.severity.value})")
        say_paragraph(rule.summary, "  ")
        say_paragraph(rule.explanation, "  ")


def markdown(rules: Sequence[Rule]) -> str:
    lines = [_INTRODUCTION]
    for family, members in groupby(rules, key=lambda rule: rule.code[:3]):
        lines += [
            f"## {FAMILIES[family]}\n",
            "| Code | Name | Severity | Meaning |",
            "|---" * 4 + "|",
        ]
        lines += [
            f"| {r.code} | {r.name} | {r.severity.value} | **{r.summary}** {r.explanation} |"
            for r in members
        ]
        lines.append("")
    return "\n".join(lines)
