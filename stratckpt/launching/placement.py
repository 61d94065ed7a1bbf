"""The place step: the layouts and the parallelism that a target gives some tensors."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from stratckpt.checkpoint.outline import Outline
from stratckpt.errors import StratckptError
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.launching.deriving import derive
from stratckpt.launching.described import note_device_count
from stratckpt.launching.target import Target
from stratckpt.options import Degrees
from stratckpt.origin.evidence import evidence_of
from stratckpt.results.degrees import Derivation
from stratckpt.risks import Risk
from stratckpt.strategy.model import Strategy
from stratckpt.views.viewed import Viewed


@dataclass(frozen=True)
class Placed:
    strategy: Strategy
    parallelism: Parallelism
    derivation: Derivation | None = None
    is_certain: bool = True
    """False where the layouts fit several parallelisms."""
    keys: Mapping[str, object] = field(default_factory=dict)
    """The dotted keys that these layouts need, where there is no YAML."""


def place(viewed: Viewed, target: Target, batch: int | None, accepted: Collection[Risk]) -> Placed:
    """Take the target's strategy, keep the source's, or derive one. Chosen degrees keep `batch`."""
    run, origin, to = viewed.checkpoint, viewed.origin, target.to
    evidence = origin.degrees
    if isinstance(to, Strategy):
        shown = evidence_of(Outline(to))
        if not target.job:  # With one, a launch rule refuses it.
            note_device_count(shown.parallelism)
        return Placed(to, shown.parallelism, is_certain=not shown.rivals)
    no_layouts = Strategy(run.path, {})
    if to is None:
        if run.strategy or origin.parallelism.devices == 1 or not target.form.is_sharded:
            kept = replace(origin.parallelism, trainer=origin.trainer)
            return Placed(run.strategy or no_layouts, kept, is_certain=not evidence.rivals)
        if not origin.job:
            return Placed(no_layouts, Parallelism(trainer=origin.trainer))
    outline = Outline.of(run)
    if run.unseen.keys() - outline.shapes.keys():
        raise StratckptError(
            "this machine cannot see every tensor's shape, so it might derive another target",
            where=run.path,
            hint="derive it once, with `stratckpt reshard STRATEGY -o FILE …`, and give --to FILE",
        )
    # A view may have given the names of a known family, and keys that the job lacked.
    job = evidence.job if target.has_own_job else target.job or evidence.job
    evidence = replace(
        evidence, job=job, model=(job and job.model_among(run.names)) or origin.named
    )
    derived = derive(
        outline, evidence, to or Degrees(), target.devices, batch=batch, accepted=accepted
    )
    return Placed(derived.strategy, derived.parallelism, derived.derivation, keys=derived.keys)
