"""`Origin`: all that is known of the job that saved some tensors."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from stratckpt.checkpoint.counters import GLOBAL_STEP, whole_number
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.models import Model, Trainer, huggingface
from stratckpt.models.record import recalled, remembered
from stratckpt.options import Reading
from stratckpt.origin import adapters, rows
from stratckpt.origin.adapters import Adapters
from stratckpt.origin.evidence import Evidence, evidence_of
from stratckpt.origin.optimizer import Optimizer
from stratckpt.origin.position import Position
from stratckpt.origin.rows import RowOrders

_MODEL_TOPIC = "model"


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What saved a checkpoint: its trainer, job, degrees, model, optimizer and place in the data.

    A fact that nothing shows is None. A view maps one origin to another.
    """

    trainer: Trainer
    """The trainer whose names, shapes and counters the tensors have."""
    job: Job | None
    """The YAML that saved them."""
    degrees: Evidence
    model: Model | None
    """With the keys that it was trained with, from the job or else from the record."""
    named: Model | None
    """The family and options that the tensors' names show. Its sizes are unknown."""
    rows: RowOrders
    optimizer: Optimizer | None
    """None for weights alone."""
    position: Position
    adapters: Adapters | None = None
    model_evidence: str = ""
    """What shows the model, in words. `rows` and `degrees` have their own evidence."""

    @property
    def parallelism(self) -> Parallelism:
        return self.degrees.parallelism

    @property
    def network(self) -> Model | None:
        """The best that is known of the model. It gives each name its role."""
        return self.model or self.named

    @property
    def resumes(self) -> bool:
        """Whether a job is to go on from these tensors, as opposed to starting from them."""
        has_state = self.optimizer is not None and not self.optimizer.lacked_moment
        return has_state and self.position.has_started

    def showing(self, checkpoint: Checkpoint) -> "Origin":
        """This origin, with the facts that tensors show read again from a view's tensors."""
        optimizer = _optimizer_of(checkpoint, self.trainer)
        batch_size = self.position.batch_size
        return replace(
            self,
            named=_named(checkpoint.names, self.trainer),
            optimizer=optimizer,
            position=Position.of(checkpoint, self.trainer, optimizer, batch_size),
        )

    def as_json(self) -> dict[str, Any]:
        """The facts to keep in an output's record, which `origin_of` reads."""
        known = self.rows.as_json()
        if self.model:
            known[_MODEL_TOPIC] = remembered(self.model)
        if self.adapters:
            known[adapters.RECORD_TOPIC] = self.adapters.as_json()
        return known


def origin_of(
    outline: Outline, reading: Reading, job: Job | None, degrees: Evidence | None = None
) -> Origin:
    """Weigh the evidence: the job, an output's record, the options and the tensors themselves.

    Raises if `job` cannot have saved them. `degrees` is for a caller that has them already.
    """
    checkpoint = outline.checkpoint
    degrees = degrees or evidence_of(outline, job)
    trainer = degrees.parallelism.trainer
    known = checkpoint.names if checkpoint else outline.strategy.parameters.keys()
    named = _named(known, trainer)
    model, shown_by = _model(known, job, checkpoint.recorded if checkpoint else {}, trainer)
    if checkpoint:
        optimizer = _optimizer_of(checkpoint, trainer)
        batch_size = job.batch_size(degrees.parallelism) if job else None
        position = Position.of(checkpoint, trainer, optimizer, batch_size)
    else:
        optimizer, position = Optimizer.shown_by(outline.owners), Position()
    return Origin(
        trainer=trainer,
        job=job,
        degrees=degrees,
        model=model,
        named=named,
        rows=rows.row_orders(outline, reading, job, model or named),
        optimizer=optimizer,
        position=position,
        adapters=adapters.adapters_of(checkpoint, job) if checkpoint else None,
        model_evidence=shown_by,
    )


def _named(known: Collection[str], trainer: Trainer) -> Model | None:
    named = Model.from_names(known)
    return named and replace(named, trainer=trainer)


def _model(
    known: Collection[str], job: Job | None, record: Mapping[str, Any], trainer: Trainer
) -> tuple[Model | None, str]:
    """The saved model, and what shows it. No job saved tensors under Hugging Face's names."""
    if huggingface.has_huggingface_names(known):
        return None, ""
    recorded = recalled(record.get(_MODEL_TOPIC), trainer)
    if not job or not (stated := job.model_among(known)):
        return recorded, "its record" if recorded else ""
    if recorded:
        stated.require_same_heads(recorded, "the job", "the source's record")
    return stated.completed_by(recorded), str(job.path)


def _optimizer_of(checkpoint: Checkpoint, trainer: Trainer) -> Optimizer | None:
    held = checkpoint.tensors.keys() | checkpoint.unseen.keys()
    optimizer = Optimizer.shown_by(checkpoint.owners.keys() & held)
    if optimizer and trainer == "pynative":  # Its fused AdamW keeps the plain one's names.
        step = checkpoint.extras.get(GLOBAL_STEP)
        lags = step is not None and whole_number(checkpoint, GLOBAL_STEP) == step - 1
        return replace(optimizer, lags=lags)
    return optimizer
