"""What each step of the view stage takes and gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.jobs.job import Job
from stratckpt.origin.facts import Origin

EXTRAS_TOPIC = "extras"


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
        """This with other tensors. `facts` are the fields of `Origin` that tensors do not show."""
        origin = replace(self.origin, **facts).showing(checkpoint)
        return replace(self, checkpoint=checkpoint, origin=origin)

    def keyed(self, job: Job) -> Job:
        """`job`, with the keys that its model's section must state."""
        return job.with_keys({f"{job.key('model')}.{key}": x for key, x in self.model_keys.items()})

    def known(self) -> dict[str, Any]:
        """What an output's record is to remember. Not every form has a place for the extras."""
        extras = dict(self.checkpoint.extras)
        return self.origin.as_json() | ({EXTRAS_TOPIC: extras} if extras else {})
