"""Findings for people, for GitHub, and as JUnit XML."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath

from stratckpt.core.patterns import fold
from stratckpt.findings import Finding, Severity
from stratckpt.report.console import say, say_paragraph
from stratckpt.results.validation import Validation
from stratckpt.text import counted, printable, some

_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow"}
_GITHUB_DATA = str.maketrans({"%": "%25", "\n": "%0A"})
_GITHUB_PROPERTY = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def print_text(validation: Validation) -> None:
    for group in _by_cause(validation.findings):
        first = group[0]
        label = (f"{first.severity.value} {first.code}", _STYLES[first.severity])
        item = f"{first.item}: " if first.item else ""
        say((f"{_place(first)}: ", "bold"), item, label, f": {first.message}")
        if len(group) > 1:
            say_paragraph(_repeats(group), "  ")
        if first.hint:
            say_paragraph(first.hint, "  hint: ", "cyan")
    checked = validation.checked
    where = checked[0] if len(checked) == 1 else counted(len(checked), "path")
    errors = sum(finding.severity is Severity.ERROR for finding in validation.findings)
    totals = f"{counted(errors, 'error')}, {counted(len(validation.findings) - errors, 'warning')}"
    verdict = ("ok", "bold green") if validation.ok else ("failed", "bold red")
    say(verdict, f": {totals} in {where}")


def print_github(validation: Validation) -> None:
    """Workflow commands. GitHub shows only a step's first few, so repeats are folded here too."""
    for group in _by_cause(validation.findings):
        first = group[0]
        lines = [_text(first), _repeats(group) if len(group) > 1 else "", first.hint]
        message = "\n".join(map(printable, filter(None, lines))).translate(_GITHUB_DATA)
        file = printable(first.file).translate(_GITHUB_PROPERTY)
        place = f"file={file}" if first.line is None else f"file={file},line={first.line}"
        print(f"::{first.severity.value} {place},title={first.code} {first.rule}::{message}")


def print_junit(validation: Validation) -> None:
    """A case for each finding, and a passing one for each path that has none."""
    from xml.etree import ElementTree

    suite = ElementTree.Element("testsuite", name="stratckpt validate")
    for finding in validation.findings:
        name = printable(f"{finding.code} {finding.rule} {finding.item}".rstrip())
        case = ElementTree.SubElement(
            suite, "testcase", classname=printable(finding.file), name=name
        )
        if finding.line is not None:
            case.attrib |= {"file": printable(finding.file), "line": str(finding.line)}
        if validation.strict or finding.severity is Severity.ERROR:
            message = printable(_text(finding))
            detail = ElementTree.SubElement(case, "failure", message=message, type=finding.code)
            detail.text = printable(finding.hint)
        else:
            ElementTree.SubElement(case, "system-out").text = printable(_text(finding))
    files = {PurePath(finding.file) for finding in validation.findings}
    faulty = files.union(*(file.parents for file in files))
    for path in validation.checked:
        if PurePath(path) not in faulty:
            ElementTree.SubElement(suite, "testcase", classname=printable(path), name="valid")
    totals = {"tests": str(len(suite)), "failures": str(len(suite.findall("*/failure")))}
    suite.attrib |= {**totals, "errors": "0"}
    root = ElementTree.Element("testsuites", totals)
    root.append(suite)
    ElementTree.indent(root)
    sys.stdout.buffer.write(ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n")


def _by_cause(findings: Iterable[Finding]) -> Iterable[list[Finding]]:
    """Group findings of one rule whose messages differ only in their numbers.

    Findings that have a line stay apart, since each is a place to edit.
    """
    groups: dict[tuple[str, ...], list[Finding]] = defaultdict(list)
    for finding in findings:
        place = "" if finding.line is None else _place(finding)
        groups[finding.code, place, re.sub(r"[0-9][0-9,]*", "#", finding.message)].append(finding)
    return groups.values()


def _repeats(group: list[Finding]) -> str:
    files = list(dict.fromkeys(finding.file for finding in group))
    items = fold({finding.item for finding in group if finding.item})
    others = f"; also in {some(files[1:])}" if files[1:] else ""
    return f"{len(group):,} times{': ' * bool(items)}{some(items)}{others}"


def _place(finding: Finding) -> str:
    return finding.file if finding.line is None else f"{finding.file}:{finding.line}"


def _text(finding: Finding) -> str:
    return f"{finding.item}: {finding.message}" if finding.item else finding.message
