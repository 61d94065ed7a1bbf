"""`diff` of two runs, strategies or YAMLs: how their jobs differ, and then their layouts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault, Problem
from stratckpt.forms.registry import form_loaded_by, sharded_form_of
from stratckpt.jobs.constraints import obstacles
from stratckpt.jobs.job import Job, is_job
from stratckpt.launching.described import Described, deriver_for
from stratckpt.options import Reading
from stratckpt.origin.evidence import Evidence
from stratckpt.results import Verdict
from stratckpt.results.changes import Change, StrategyDiff
from stratckpt.workflows.diff import Side
from stratckpt.workflows.diff.strategies import compare_strategies

_AS_SAVED = "as it is saved"
_MISFITS: dict[Fault | None, tuple[Verdict, str]] = {
    Fault.OTHER_NAMES: ("reshard", "spelt otherwise"),
    Fault.OTHER_ROW_ORDER: ("reshard", "other row order"),
    Fault.UNKNOWN_FIT: ("unknown", "row order unknown"),
}
"""The verdict for each, and what the job's model is. Any other misfit is incompatible."""
_DOES_NOT_FIT: tuple[Verdict, str] = ("incompatible", "does not fit")


def compare_jobs(a: Side, b: Side, glob: str | None, devices: int | None) -> StrategyDiff:
    first = Described.read(*a, devices)
    if is_job(b[0]):
        return _compare_with_yaml(first, a[1], Job.read(b[0]), glob, devices)
    second = Described.read(*b, devices)
    changes = list(_job_changes(first, second))
    if first.is_yaml and not first.outline.parameters:
        return _by_degrees(first, second, changes)
    outlines = first.outline, second.outline
    diff = compare_strategies(*outlines, glob, changes, with_state=not first.is_yaml)
    diff = replace(diff, values_unread=all(outline.checkpoint for outline in outlines))
    job = second.evidence.job
    return _with_misfits(diff, _misfits(first, a[1], job)) if job else diff


def _compare_with_yaml(
    first: Described, reading: Reading, job: Job, glob: str | None, devices: int | None
) -> StrategyDiff:
    """The job's layouts are derived for the first side's tensors."""
    source, saved = first.outline, first.evidence.parallelism
    if job.trainer == "pynative" and devices is None:
        devices = saved.devices
    new = job.parallelism(devices, len(saved.layer_stages))
    second = Described(source, Evidence(new, job.model, job, is_stated=True), is_yaml=True)
    changes = [*_job_changes(first, second), *_form_change(source.checkpoint, job)]
    misfits = _misfits(first, reading, job)
    if not source.parameters:
        return _with_misfits(_by_degrees(first, second, changes), misfits)
    if any(_verdict(one) == _DOES_NOT_FIT or one.fault is Fault.OTHER_NAMES for one in misfits):
        return _with_misfits(_without_layouts(changes, "loads", ""), misfits)
    return _with_misfits(_by_layouts(first, second, job, glob, changes), misfits)


def _by_layouts(
    first: Described, second: Described, job: Job, glob: str | None, changes: list[Change]
) -> StrategyDiff:
    from stratckpt.launching.fit.loading import reshards_by_itself  # Only a YAML needs it.

    source, saved, new = first.outline, first.evidence.parallelism, second.evidence.parallelism
    deriver = deriver_for(source, first.evidence, job)
    for obstacle in obstacles(new, deriver.inventory.counts):
        change = Change("job", "", "model", None, _AS_SAVED, _DOES_NOT_FIT[1])
        return _without_layouts([*changes, change], "incompatible", obstacle.message)
    try:
        target = Outline(deriver.by_parallelism(new).strategy, element_bytes=source.element_bytes)
    except StratckptError:
        if new.mesh == saved.mesh or deriver.inventory.model:
            raise
        return _by_degrees(first, second, changes)
    diff = compare_strategies(source, target, glob, changes)
    if form := next((change.after for change in changes if change.kind == "form"), None):
        reason = f"the job loads the form {form}"
        return replace(diff, verdict="reshard", reason=reason) if diff.verdict == "loads" else diff
    if diff.verdict != "reshard" or not (
        source.checkpoint and reshards_by_itself(source.checkpoint, job)
    ):
        return diff
    if not source.has_layouts:
        return _without_layouts([], "loads", "the job cuts whole tensors as it loads them")
    return replace(diff, reason=f"{diff.reason}; MindFormers can also do that as it loads")


def _misfits(first: Described, reading: Reading, job: Job) -> list[Problem]:
    """What `fit` finds. For a run that the job spells otherwise, also after the translation."""
    # These are slow to import, and a diff of two strategies needs none of them.
    from stratckpt.launching.fit import fit
    from stratckpt.options import Edits
    from stratckpt.origin.facts import origin_of
    from stratckpt.views.viewed import Viewed
    from stratckpt.workflows.viewing import view

    source = first.outline
    origin = origin_of(source, reading, first.evidence.job, first.evidence)
    found = fit(source, origin, job, resumes=origin.optimizer is not None and reading.optimizer)
    if source.checkpoint and found and found[0].fault is Fault.OTHER_NAMES:
        try:
            viewed = view(Viewed(source.checkpoint, origin), reading, Edits(), job)
        except StratckptError:
            return found  # `reshard` names the option that it needs.
        viewed = viewed.showing(viewed.checkpoint, trainer=job.trainer)
        found += fit(Outline.of(viewed.checkpoint), viewed.origin, viewed.keyed(job), resumes=False)
    return found


def _verdict(misfit: Problem) -> tuple[Verdict, str]:
    return _MISFITS.get(misfit.fault, _DOES_NOT_FIT)


def _with_misfits(diff: StrategyDiff, misfits: Sequence[Problem]) -> StrategyDiff:
    """`diff` with the verdict of the worst misfit, unless that of the layouts is worse."""
    order: list[Verdict] = ["loads", "unknown", "reshard", "incompatible"]
    if not (worst := max(misfits, key=lambda one: order.index(_verdict(one)[0]), default=None)):
        return diff
    verdict, model = _verdict(worst)
    if order.index(verdict) < order.index(diff.verdict):
        return diff
    change = Change("job", "", "model", None, _AS_SAVED, model)
    reason = f"{worst.message}; {worst.hint}" if verdict == "unknown" else worst.message
    size = diff.reshard_bytes if verdict == "reshard" else None
    changes, folded = (change, *diff.changes), (change, *diff.folded)
    return replace(
        diff, changes=changes, folded=folded, verdict=verdict, reason=reason, reshard_bytes=size
    )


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
    if run and job.loading and (own := sharded_form_of(run)) is not form_loaded_by(job.loading):
        yield Change("job", "", "form", None, own.name, form_loaded_by(job.loading).name)


def _by_degrees(first: Described, second: Described, changes: list[Change]) -> StrategyDiff:
    """The verdict for a model whose layouts are unknown."""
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
    return _without_layouts(changes, "loads", "the degrees agree; the layouts were not compared")


def _without_layouts(changes: list[Change], verdict: Verdict, reason: str) -> StrategyDiff:
    return StrategyDiff(tuple(changes), tuple(changes), verdict, reason, None)
