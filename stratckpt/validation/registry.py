"""What a rule is. A check yields problems, and its rule adds a code and a severity to each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from inspect import cleandoc
from typing import Generic, TypeVar

from stratckpt.findings import Fault, Finding, Problem, Severity

Subject = TypeVar("Subject")
Check = Callable[[Subject], Iterator[Problem]]

ERROR, WARNING = Severity.ERROR, Severity.WARNING


@dataclass(frozen=True)
class Rule:
    code: str
    name: str
    severity: Severity
    summary: str
    explanation: str

    def finding(self, problem: Problem) -> Finding:
        return Finding(
            self.code,
            self.name,
            self.severity,
            str(problem.file),
            problem.item,
            problem.message,
            problem.actual,
            problem.expected,
            problem.hint,
            problem.line,
        )


RULES: dict[str, Rule] = {}
_BY_FAULT: dict[Fault, Rule] = {}


@dataclass
class Checks(Generic[Subject]):
    """The rules that look at one kind of subject."""

    _checks: list[tuple[Rule, Check[Subject]]] = field(default_factory=list)

    def rule(
        self, code: str, severity: Severity = ERROR
    ) -> Callable[[Check[Subject]], Check[Subject]]:
        """Register a check. Its name names the rule, and its docstring explains it to users."""

        def add(check: Check[Subject]) -> Check[Subject]:
            name = check.__name__.replace("_", "-")
            self._checks.append((register(code, name, severity, check.__doc__ or ""), check))
            return check

        return add

    def findings(self, subject: Subject) -> Iterator[Finding]:
        for rule, check in self._checks:
            yield from map(rule.finding, check(subject))


def fault_rule(code: str, fault: Fault, text: str, severity: Severity = ERROR) -> None:
    """A rule for what the readers find on their own way, so that all commands agree."""
    _BY_FAULT[fault] = register(code, fault.name.lower().replace("_", "-"), severity, text)


def finding_for(problem: Problem) -> Finding:
    return _BY_FAULT[problem.fault or Fault.UNREADABLE].finding(problem)


def register(code: str, name: str, severity: Severity, text: str) -> Rule:
    summary, _, explanation = cleandoc(text).partition("\n\n")
    RULES[code] = Rule(code, name, severity, summary, " ".join(explanation.split()))
    return RULES[code]
