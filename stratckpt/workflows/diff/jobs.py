"""`diff` of two runs, strategies or YAMLs: how their jobs differ, and then their layouts."""

from collections.abc import Iterator
from dataclasses import replace

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.errors import StratckptError
from stratckpt.forms.checkpoint2.reading import KIND as CHECKPOINT2
from stratckpt.jobs import keys
from stratckpt.jobs.constraints import obstacles
from stratckpt.jobs.job import Job, is_job
from stratckpt.launching.deriving import Described, deriver_for
from stratckpt.models import NAMING_OPTIONS, Model
from stratckpt.models.huggingface import has_huggingface_names
from stratckpt.origin.evidence import Evidence
from stratckpt.results import FormName, Verdict
from stratckpt.results.changes import Change, StrategyDiff
from stratckpt.workflows.diff import Side
from stratckpt.workflows.diff.strategies import compare_strategies


def compare_jobs(a: Side, b: Side, glob: str | None, devices: int | None) -> StrategyDiff:
    first = Described.read(*a, devices)
    if is_job(b[0]):
        return _compare_with_yaml(first, Job.read(b[0]), glob, devices)
    second = Described.read(*b, devices)
    changes = list(_job_changes(first, second))
    if first.is_yaml and not first.outline.parameters:
        return _by_degrees(first, second, changes)
    outlines = first.outline, second.outline
    diff = compare_strategies(*outlines, glob, changes, with_state=not first.is_yaml)
    return replace(diff, values_unread=all(outline.checkpoint for outline in outlines))


def _compare_with_yaml(
    first: Described, job: Job, glob: str | None, devices: int | None
) -> StrategyDiff:
    """The job's layouts are derived for the first side's tensors."""
    source, saved = first.outline, first.evidence.parallelism
    if job.trainer == "pynative" and devices is None:
        devices = saved.devices
    new = job.parallelism(devices, len(saved.layer_stages))
    second = Described(source, Evidence(new, job.model, job, is_stated=True), is_yaml=True)
    changes = [*_job_changes(first, second), *_form_change(source.checkpoint, job)]
    if not source.parameters:
        return _by_degrees(first, second, changes)
    if _is_spelt_otherwise(first, job):
        changes.append(Change("job", "", "model", None, "as it is saved", "spelt otherwise"))
        return _without_layouts(changes, "reshard", "the job names or shapes its tensors otherwise")
    deriver = deriver_for(source, first.evidence, job)
    unfit = (obstacle.message for obstacle in obstacles(new, deriver.inventory.counts))
    for reason in (
        *(f"the job is for another model: {x}" for x in deriver.inventory.misfits()),
        *unfit,
    ):
        changes.append(Change("job", "", "model", None, "as it is saved", "does not fit"))
        return _without_layouts(changes, "incompatible", reason)
    try:
        target = Outline(deriver.by_parallelism(new).strategy, element_bytes=source.element_bytes)
    except StratckptError:
        if new.mesh == saved.mesh or deriver.inventory.model:
            raise
        return _by_degrees(first, second, changes)
    diff = compare_strategies(source, target, glob, changes)
    has_its_form = all(change.kind != "form" for change in changes)
    cuts_itself = not source.has_layouts and job.config.get(keys.RESHARDS_ON_LOAD) is True
    may_load = diff.verdict == "loads" or (diff.verdict == "reshard" and cuts_itself)
    if may_load and (moving := _rows_that_must_move(first, job, target)):
        changes.append(Change("job", "", "model", None, "as it is saved", "other row order"))
        return _without_layouts(
            changes, "reshard", f"the job orders the rows of {moving} otherwise"
        )
    if diff.verdict == "reshard" and has_its_form and cuts_itself:
        return _without_layouts([], "loads", "the job cuts whole tensors as it loads them")
    if diff.verdict == "loads" and not has_its_form:
        return replace(diff, verdict="reshard", reason=f"the job loads the form {job.form}")
    stays_checkpoint2 = source.checkpoint and has_its_form and job.form == "checkpoint2"
    if diff.verdict == "reshard" and stays_checkpoint2:
        return replace(diff, reason=f"{diff.reason}; MindFormers can also do that as it loads")
    return diff


def _job_changes(first: Described, second: Described) -> Iterator[Change]:
    a, b = first.evidence, second.evidence
    degrees = {"devices": "devices", "stages": "pp", "ep": "ep", "interleave": "interleave"}
    if a.is_stated and b.is_stated:  # Otherwise dp counts all replicas.
        degrees["cp"] = "cp"
    if first.outline.has_layouts and (second.is_yaml or second.outline.has_layouts):
        degrees["trainer"] = "trainer"
    for kind, name in degrees.items():
        before, after = (getattr(side.parallelism, name) for side in (a, b))
        if before != after and not (kind == "ep" and (a.rivals or b.rivals)):
            yield Change("job", "", kind, None, str(before), str(after))


def _form_change(run: Checkpoint | None, job: Job) -> Iterator[Change]:
    if run and job.form not in (None, _form_of(run)):
        yield Change("job", "", "form", None, _form_of(run), job.form)


def _form_of(run: Checkpoint) -> FormName:
    return "checkpoint2" if run.kind == CHECKPOINT2 else run.format


def _is_spelt_otherwise(first: Described, job: Job) -> bool:
    is_other_trainer = first.evidence.parallelism.trainer != job.trainer
    if is_other_trainer or has_huggingface_names(first.outline.parameters):
        return True
    named = Model.from_names(first.outline.parameters)
    shown = [option for option in NAMING_OPTIONS if named and option in named.given]
    return bool(named and job.model and any(named.holds(x) != job.model.holds(x) for x in shown))


def _rows_that_must_move(first: Described, job: Job, target: Outline) -> str:
    """The fused weights that `reshard` would regroup for the job, in words."""
    return ""


def _by_degrees(first: Described, second: Described, changes: list[Change]) -> StrategyDiff:
    """For a model whose layouts are unknown."""
    a, b = first.evidence.parallelism, second.evidence.parallelism
    for kind, before, after in (
        ("mp", a.mp, b.mp),
        ("optimizer", a.opt_shard, b.opt_shard),
        ("offset", a.offset, b.offset),
    ):
        if before != after:
            changes.append(Change("job", "", kind, None, str(before), str(after)))
    if any(change.kind != "cp" for change in changes):
        return _without_layouts(changes, "reshard", "the degrees differ")
    return _without_layouts(changes, "loads", "the degrees agree; the models were not compared")


def _without_layouts(changes: list[Change], verdict: Verdict, reason: str) -> StrategyDiff:
    return StrategyDiff(tuple(changes), tuple(changes), verdict, reason, None)
