"""How far training has come, which the two trainers count differently."""

from dataclasses import dataclass

from stratckpt.checkpoint.counters import BATCH_SIZE, GLOBAL_STEP, SAMPLES, whole_number
from stratckpt.checkpoint.model import Checkpoint, Step
from stratckpt.models import Trainer
from stratckpt.origin.optimizer import Optimizer


@dataclass(frozen=True)
class Position:
    """A save's place in its training and in the data. Each figure is None where it is unknown."""

    step: int | None = None
    """The optimizer's steps so far."""
    batch_size: int | None = None
    samples: int | None = None
    """How many the job had taken from the data."""
    has_started: bool = False
    """Whether anything shows a step to go on from, if only a file's name."""

    @classmethod
    def of(
        cls, run: Checkpoint, trainer: Trainer, optimizer: Optimizer | None, job_batch: int | None
    ) -> "Position":
        """A save's position, from its counters. `job_batch` stands in for a missing batch size."""
        step, batches = global_step(run), whole_number(run, "step_num")
        batch_size = whole_number(run, BATCH_SIZE) or job_batch
        has_started = run.step not in (None, Step(0, 0)) or bool(batches)
        if trainer == "pynative":  # Its `step_num` is the total that it plans.
            batches = step
        elif step is not None and optimizer and optimizer.lags and step != batches:
            step += 1
        counted = None if batches is None or batch_size is None else batches * batch_size
        samples = run.extras.get(SAMPLES, counted) if trainer == "pynative" else counted
        return cls(step, batch_size, samples, has_started)


def global_step(run: Checkpoint) -> int | None:
    """The global step as the run stores it."""
    return run.extras.get(GLOBAL_STEP, whole_number(run, GLOBAL_STEP))
