"""One `reshard` command from end to end."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from stratckpt.checkpoint.counters import COUNTERS, add_counters, read_counter
from stratckpt.checkpoint.coverage import require_seen
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.verification import require_consistent
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError
from stratckpt.forms.checkpoint2.planning import plan_checkpoint2
from stratckpt.forms.ranks import plan_ranks
from stratckpt.forms.unified import plan_unified
from stratckpt.jobs.derivation.setting import setting_of
from stratckpt.options import Reading
from stratckpt.planning.plan import Plan, Task, note_strings
from stratckpt.planning.schedule import batches
from stratckpt.planning.sourcing import Sourcing
from stratckpt.planning.targeting import Assignment, Targeting
from stratckpt.progress import Progress
from stratckpt.results import Form, RankPlan, Resharded, Setting
from stratckpt.storage.saving import free_bytes, require_space
from stratckpt.strategy.model import Strategy
from stratckpt.text import numbered, some
from stratckpt.writing.existing import require_apart
from stratckpt.writing.journal import digest
from stratckpt.writing.output import OutputFolder
from stratckpt.writing.runners import Batch, runner_for


@dataclass(frozen=True)
class Writing:
    """How to write the output."""

    form: Form | None = None
    """None keeps the source's file format."""
    ranks: Collection[int] | None = None
    counters: Mapping[str, float] = field(default_factory=dict)
    keep_unlisted: bool = False
    remove_redundancy: bool = False
    scheduler: str | None = None
    dry_run: bool = False
    force: bool = False
    choose: Callable[[str], bool | str] | None = None
    """For `compat`: whether a unified folder keeps a tensor, or under what other name."""
    doubts_only_warn: bool = False
    """For `compat`, which has no way to say how fused rows are ordered."""

    def __post_init__(self) -> None:
        if self.form not in (None, *get_args(Form)):
            raise StratckptError(f"form is {self.form!r}; expected {some(get_args(Form), 4)}")
        if self.remove_redundancy and self.form != "checkpoint2":
            raise StratckptError("--remove-redundancy goes with --as checkpoint2")


def reshard(
    source: Checkpoint,
    target: Strategy | None,
    output: Path,
    reading: Reading,
    writing: Writing,
    workers: Workers,
    progress: Progress,
) -> Resharded:
    """Every check that headers allow comes first, then those on the data, and only then a write."""
    form = writing.form or source.format
    add_counters(source, writing.counters)
    plan, assignment = _plan(source, target, form, reading, writing)
    own = _own_tasks(plan, writing.ranks)
    _require_in_view(source, assignment, own, form)
    sourcing = Sourcing(source)
    needs = {task: sourcing.files_for([task]) for task in own}
    require_apart(output, plan, source)

    fingerprint = _fingerprint(source, plan, reading)
    with closing(
        OutputFolder(output, plan, own, source, fingerprint, force=writing.force)
    ) as folder:
        remaining = folder.preview()
        free = free_bytes(output)
        owed: Sequence[Task] = ()
        if writing.dry_run:
            require_consistent(source, reading, workers, progress, glance=True)
        else:
            require_space(output, sum(task.size for task in remaining))
            with runner_for(writing.scheduler, workers, progress) as runner:
                # With the whole job in hand, a corrupt file is worth knowing of even if unread.
                is_share = len(remaining) < len(plan.tasks)
                read = sourcing.files_for(remaining) if is_share else source.files
                if reading.verify:
                    for problem in runner.verify([file for file in source.files if file in read]):
                        raise problem.error()
                require_consistent(
                    source, reading, workers, progress, files=read if is_share else None
                )
                remaining = folder.claim()
                progress.start("writing", sum(task.size for task in remaining))
                work = [
                    Batch(
                        tasks, list(sourcing.files_for(tasks)), folder.work_folder(tasks).absolute()
                    )
                    for tasks in batches(remaining, runner.least_batches)
                ]
                for batch, paths in runner.write(work):
                    for task in batch.tasks:
                        folder.accept(task, [paths.pop(0) for _ in task.files])
            owed = folder.finish()

    finished_before = set(own) - set(remaining)
    contents = {file.contents for task in own for file in task.files}
    return Resharded(
        source=source.path,
        output=output,
        form=form,
        step=str(source.step) if source.step else None,
        source_devices=source.devices,
        devices=assignment.strategy.devices if assignment else 1,
        stages=len(assignment.entries) if assignment else 1,
        tensors=len({entry.tensor.name for held in contents for entry in held.entries}),
        ranks=tuple(
            RankPlan(
                task.rank,
                tuple(file.name for file in task.files),
                task.size,
                tuple(sorted({source.files[file] for file in needs[task]})),
                task in finished_before,
            )
            for task in own
        ),
        awaited_ranks=tuple(task.rank for task in owed),
        free_bytes=free,
        dry_run=writing.dry_run,
        setting=setting_of(assignment.strategy) if assignment else Setting(1, 1, 1, "off"),
    )


def _plan(
    source: Checkpoint, target: Strategy | None, form: Form, reading: Reading, writing: Writing
) -> tuple[Plan, Assignment | None]:
    targeting = Targeting(source, reading, keep_unlisted=writing.keep_unlisted)
    note_strings(source.strings, form)
    if form == "unified":
        entries = targeting.unsharded(writing.choose)
        targeting.fusion.settle_doubts(only_warn=writing.doubts_only_warn)
        return plan_unified(source, entries), None
    assignment = targeting.assign(target or source.strategy or Strategy(source.path, {}))
    targeting.fusion.settle_doubts(only_warn=writing.doubts_only_warn)
    if form == "checkpoint2":
        return plan_checkpoint2(
            source, assignment, deduplicate=writing.remove_redundancy
        ), assignment
    return plan_ranks(source, assignment, form), assignment


def _own_tasks(plan: Plan, ranks: Collection[int] | None) -> Sequence[Task]:
    if ranks is None:
        return plan.tasks
    last = plan.tasks[-1].rank
    if not ranks or min(ranks) < 0 or max(ranks) > last:
        asked = numbered("rank", ranks) if ranks else "no ranks"
        raise StratckptError(f"--ranks asks for {asked}; the output has 0-{last}")
    return [task for task in plan.tasks if task.rank in ranks]


def _require_in_view(
    source: Checkpoint, assignment: Assignment | None, own: Sequence[Task], form: Form
) -> None:
    """On a machine that sees only some ranks' files, what it cannot see must not matter."""
    if assignment is None or form == "checkpoint2":  # Their indexes describe every tensor.
        require_seen(source, list(source.unseen))
    else:
        assignment.require_in_view(source, {task.stage for task in own})
    unlisted = [t.name for t in source.tensors.values() if not t.has_layout and not t.is_scalar]
    lost = set(source.lost_ranks)
    for stage in source.strategy.stages if source.strategy and unlisted else ():
        if source.strategy and lost.issuperset(source.strategy.ranks(stage)):
            raise StratckptError(
                f"tensors without a layout, such as {unlisted[0]}, go to every rank, and stage "
                f"{stage} may have more of them",
                where=source.path,
                hint="give this machine one file of every source stage",
            )


def _fingerprint(source: Checkpoint, plan: Plan, reading: Reading) -> str:
    """The same on every machine of a job, whichever source files each of them sees."""
    layouts = [
        (stage.number, name, spec.flattened().dev_matrix, spec.flat_map, spec.shard_size)
        for stage, name, spec in (source.strategy.entries() if source.strategy else ())
    ]
    counters = [read_counter(source, name) for name in COUNTERS]
    options = reading.optimizer, reading.whole, sorted(reading.fused), reading.replicas == "first"
    identity = source.step, source.restart, counters, source.has_checksums, sorted(layouts)
    opening = {name: digest(data) for name, data in plan.opening.items()}
    return digest([identity, options, plan.weight_names, opening])
