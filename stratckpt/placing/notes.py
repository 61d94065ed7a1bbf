"""What a derivation has to say beside its layouts."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Notes:
    remarks: dict[str, None] = field(default_factory=dict)
    """How layouts were worked out where no table or strategy gives them, each said once."""
    guesses: dict[str, str] = field(default_factory=dict)
    """Choices that nothing settles, each with what to type to settle it."""
    keys: dict[str, Any] = field(default_factory=dict)
    """Keys that the new job must have for the layouts to hold, where there is no YAML to read."""

    def remark(self, text: str) -> None:
        self.remarks[text] = None

    def guess(self, text: str, way_out: str) -> None:
        self.guesses[text] = way_out
