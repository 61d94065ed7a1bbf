"""How two jobs differ."""

from dataclasses import dataclass
from typing import Literal

from stratckpt.results import Verdict


@dataclass(frozen=True)
class Change:
    """One way in which two strategies differ."""

    subject: Literal["job", "parameter", "operator"]
    name: str
    kind: str
    """added, removed, moved, cut, optimizer, manual, shape or layout.

    For the job: devices, stages, ep, cp, interleave, trainer, form or model; and, where the layouts
    are unknown, mp, optimizer or offset.
    """
    stage: int | None
    """In the second strategy, or in the first for what was removed."""
    before: str | None
    after: str | None


@dataclass(frozen=True)
class StrategyDiff:
    changes: tuple[Change, ...]
    folded: tuple[Change, ...]
    """The same, with patterns for names, and without what only follows from a parameter's."""
    verdict: Verdict
    """What it takes for the first job's weights to serve the second."""
    reason: str
    reshard_bytes: int | None
    values_unread: bool = False
    """Whether both sides have weights, whose values `diff_values` would compare."""

    @property
    def equal(self) -> bool:
        return not self.changes
