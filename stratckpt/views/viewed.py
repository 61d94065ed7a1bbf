"""What each step of the view stage takes and gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.origin.facts import Origin


@dataclass(frozen=True)
class Viewed:
    """Tensors, with an origin that is true of them."""

    checkpoint: Checkpoint
    origin: Origin
    documents: Mapping[str, bytes] = field(default_factory=dict)
    """Small files that go with them, by name."""
    model_keys: Mapping[str, Any] = field(default_factory=dict)
    """What a job's model section must state to take them up."""

    def showing(self, checkpoint: Checkpoint, **facts: Any) -> "Viewed":
        """With other tensors. `facts` are the fields of `Origin` that tensors do not show."""
        origin = replace(self.origin, **facts).showing(checkpoint)
        return replace(self, checkpoint=checkpoint, origin=origin)
