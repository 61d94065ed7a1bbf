"""What `validate` found."""

from dataclasses import dataclass

from stratckpt.findings import Finding, Severity


@dataclass(frozen=True)
class Validation:
    findings: tuple[Finding, ...]
    checked: tuple[str, ...]
    """The files, strategy folders and runs that were looked at."""
    strict: bool = False

    @property
    def ok(self) -> bool:
        return not any(self.strict or f.severity is Severity.ERROR for f in self.findings)
