"""The two ways in which inference fails."""

from stratckpt.errors import StratckptError


class Refused(StratckptError):  # noqa: N818  (a result, not a failure)
    """A well-formed strategy that breaks one of the compiler's rules."""

    def __init__(self, rule: str, reason: str, *, hint: str = "") -> None:
        super().__init__(f"{rule}: {reason}", hint=hint)
        self.rule = rule
        self.reason = reason


class CaseError(StratckptError):
    """A case whose shapes or attributes are invalid, whatever its strategy."""
