"""Everything in a reshard that comes before its files are planned. Nothing here writes.

1. View the tensors as the target's job names them, and its optimizer counts.
2. Refuse a job that would not take them up.
3. Place them, and move fused rows for their new ranks.
"""

from dataclasses import dataclass, replace

from stratckpt.checkpoint.checks.resuming import lacking_ranks
from stratckpt.checkpoint.counters import with_counters
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.errors import warn
from stratckpt.findings import Fault
from stratckpt.forms.huggingface import config_path
from stratckpt.forms.registry import form_named, form_of_checkpoint
from stratckpt.jobs.job import Job
from stratckpt.jobs.keys import BATCH_RAMP
from stratckpt.jobs.loading import CHECKPOINT2
from stratckpt.launching.fit import fit, require_fit
from stratckpt.launching.fit.loading import has_layouts_of
from stratckpt.launching.fit.training import incomplete_state
from stratckpt.launching.launch import Launch
from stratckpt.launching.placement import Placed, place
from stratckpt.launching.skipping import samples_to_skip
from stratckpt.launching.sources import require_no_rival
from stratckpt.launching.target import Target, Writing
from stratckpt.models.comparing import differences
from stratckpt.models.huggingface import has_huggingface_names
from stratckpt.options import JOB_FILE, Degrees, Reading
from stratckpt.origin.facts import Origin
from stratckpt.planning.targeting import Assignment, Targeting
from stratckpt.risks import Risk
from stratckpt.strategy.model import Strategy
from stratckpt.views import training
from stratckpt.views.viewed import Viewed
from stratckpt.workflows import huggingface
from stratckpt.workflows.arithmetic import steps as arithmetic
from stratckpt.workflows.viewing import arranged, chosen, note_dtypes, view

_MADE_BY_EDITS = (Fault.OTHER_SHAPES, Fault.MISSING_WEIGHTS, Fault.DROPPED_TENSORS)


@dataclass(frozen=True)
class Prepared:
    source: Checkpoint
    """As it was opened."""
    viewed: Viewed
    assignment: Assignment
    target: Target
    placed: Placed
    launch: Launch | None
    """None for an output that no job of MindFormers is to load."""

    def for_job(self, job: Job | None) -> "Prepared":
        """This with the counters that depend on the keys of the job as it is written."""
        if not self.launch:
            return self
        viewed, size = self.viewed, self.launch.writing.new_batch
        if job:
            viewed = training.with_epochs(viewed, self.target.job, job, self.launch.accepted)
            size = None if job.config.get(BATCH_RAMP) else size  # Its steps have no one batch.
        if size and self.target.form.loading == CHECKPOINT2:
            viewed = training.with_step_for_batch(viewed, size)
        if viewed is self.viewed:
            return self
        tensors = viewed.checkpoint.tensors
        return replace(self, viewed=viewed, assignment=self.assignment.with_tensors(tensors))

    def loads_as_is(self, job: Job) -> bool:
        """Whether the source, as it lies, is all that an output for `job` would be."""
        source, run = self.source, self.for_job(job).viewed.checkpoint
        if form_of_checkpoint(source) is not self.target.form or run.extras != source.extras:
            return False
        if source.problems or source.lost_ranks or any(lacking_ranks(source)):
            return False
        return (
            run.tensors.keys() == source.tensors.keys()
            and all(
                tensor.stored == (tensor,) and tensor.content == source.tensors[name].content
                for name, tensor in run.tensors.items()
            )
            and has_layouts_of(source, self.assignment.strategy)
        )


def prepare(source: Checkpoint, viewed: Viewed, reading: Reading, writing: Writing) -> Prepared:
    """Work out the tensors and layouts to write.

    `viewed` is `source` with its origin, after any arithmetic.
    """
    if viewed.origin.job:
        require_no_rival(viewed.origin.job, source, reading.accepted)
    if _is_import_without_job(viewed.checkpoint, writing):
        viewed = huggingface.for_trainer(viewed, writing.trainer)
    target = Target.of(viewed, writing, reading.accepted)
    if target.form.is_model_folder:
        return _as_model_folder(source, viewed, target, reading, writing)
    if _is_model_to_import(viewed.checkpoint, target.to):
        reading = replace(reading, names="mindformers")
        if not target.job:  # With one, `fit` compares the two.
            huggingface.require_computable(viewed, reading.accepted)
    origin = viewed.origin
    skipped = writing.skip_samples
    if origin.resumes:
        skipped += samples_to_skip(origin, target.job, reading.accepted)
    viewed = view(viewed, reading, writing.edits, target.job)
    viewed = viewed.showing(with_counters(viewed.checkpoint, writing.counters))
    viewed = training.with_needed_counters(viewed, target.form.needed_counters, target.job)
    viewed, skipped = training.resumed_by(viewed, target.trainee(viewed.origin), skipped)
    _require_whole_state(viewed, origin, target)
    target = _fitting(viewed, target, reading, writing)
    viewed = _as_model_of(viewed, target)

    saved_batch = viewed.origin.position.batch_size if viewed.origin.resumes else None
    placed = place(viewed, target, writing.new_batch or saved_batch, reading.accepted)
    if viewed.origin.resumes and not (writing.form or writing.remove_redundancy):
        target = target.resumable(placed.parallelism)
    viewed = training.with_buffers_of(viewed, placed.strategy)
    targeting = Targeting(viewed.checkpoint, reading, keep_unlisted=writing.keep_unlisted)
    assignment = (
        targeting.assign(placed.strategy) if target.form.is_sharded else targeting.unsharded()
    )
    viewed, assignment = arranged(viewed, assignment, reading, target.job)
    launch = None
    if not has_huggingface_names(viewed.checkpoint.names):
        launch = Launch(viewed, target, placed, writing, reading.accepted, skipped)
    return Prepared(source, viewed, assignment, target, placed, launch)


def _as_model_folder(
    source: Checkpoint, viewed: Viewed, target: Target, reading: Reading, writing: Writing
) -> Prepared:
    edits = writing.edits
    viewed = arithmetic.exported(chosen(viewed, edits), target.form, reading, edits, writing.model)
    placed = Placed(Strategy(source.path, {}), viewed.origin.parallelism, is_certain=False)
    assignment = Targeting(viewed.checkpoint, reading).unsharded()
    return Prepared(source, viewed, assignment, target, placed, None)


def _is_import_without_job(run: Checkpoint, writing: Writing) -> bool:
    if writing.form and form_named(writing.form).is_model_folder:
        return False
    return isinstance(to := writing.to or Degrees(), Degrees) and _is_model_to_import(run, to)


def _is_model_to_import(run: Checkpoint, to: Job | Strategy | Degrees | None) -> bool:
    """Whether this is a Hugging Face model, unless a strategy shows a job that has its names."""
    is_taken_as_named = (isinstance(to, Degrees) and to.like is not None) or (
        isinstance(to, Strategy) and has_huggingface_names(to.parameters)
    )
    if is_taken_as_named or run.strategy or not has_huggingface_names(run.names):
        return False
    return config_path(run.path).is_file()


def _as_model_of(viewed: Viewed, target: Target) -> Viewed:
    """`viewed` with the new job's model, where the source's was unknown or is overruled."""
    saved = viewed.origin.model
    model = target.job.model if target.job and target.has_own_job else None
    if not model or (saved and not differences(model, saved)):
        return viewed
    return replace(viewed, origin=replace(viewed.origin, model=model.completed_by(saved)))


def _require_whole_state(viewed: Viewed, saved: Origin, target: Target) -> None:
    """Refuse a part of the optimizer's state, unless it is a plain copy of all there is."""
    for problem in incomplete_state(viewed.checkpoint, viewed.origin):
        if target.job or saved.resumes or viewed.origin.resumes:
            raise problem.error()
        warn(f"{problem.file}: {problem.message}")


def _fitting(viewed: Viewed, target: Target, reading: Reading, writing: Writing) -> Target:
    """Refuse a job that would not take up the tensors. The saved job may be left out instead."""
    outline, origin = Outline.of(viewed.checkpoint), viewed.origin
    if not target.job:
        return target
    job = viewed.keyed(target.job)
    # `arranged` moves the rows, or refuses, once their layouts are known.
    problems = [
        problem
        for problem in fit(outline, origin, job, resumes=origin.resumes)
        if problem.fault not in (Fault.OTHER_ROW_ORDER, Fault.UNKNOWN_FIT)
    ]
    edits = writing.edits
    if not target.has_own_job and (edits.include or edits.exclude or edits.rename or edits.vocab):
        for problem in (problem for problem in problems if problem.fault in _MADE_BY_EDITS):
            warn(f"writing no {JOB_FILE}: after the edits, {problem.message}")
            return replace(target, job=None)
    accepted = {*reading.accepted, *([Risk.MISSING_WEIGHTS] if reading.allow_missing else [])}
    require_fit(problems, accepted)
    if job.model and (target.has_own_job or edits.dtype):
        note_dtypes(viewed.checkpoint, job.model)
    return replace(target, job=job, to=job if target.has_own_job else target.to)
