"""The write step of a reshard: carry out a plan in an output folder, and say what was done."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from functools import partial

from stratckpt.checkpoint.checks.coverage import require_seen
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.forms.form import Request
from stratckpt.forms.registry import form_named, occupants
from stratckpt.launching.target import Writing
from stratckpt.options import Reading
from stratckpt.planning.own_state import with_own_state
from stratckpt.planning.plan import Plan, Task, note_strings
from stratckpt.results.degrees import Setting
from stratckpt.results.written import RankPlan, Resharded
from stratckpt.storage.location import Location
from stratckpt.text import numbered
from stratckpt.writing.folder import OutputFolder
from stratckpt.writing.sequence import Execution, Outcome, write

WHOLE = Setting(1, 1, 1, "off")


def write_folder(
    source: Checkpoint,
    request: Request,
    plan: Plan,
    output: Location | None,
    reading: Reading,
    writing: Writing,
    execution: Execution,
    setting: Setting = WHOLE,
) -> Resharded:
    """Write a plan's folder. `source` is the run as it was opened, which is what gets checked."""
    assignment = request.assignment
    note_strings(request.source.strings, request.form)
    plan = replace(plan, unseen_stages=[n for n, names in assignment.unseen.items() if names])
    if reading.replicas != "first":
        plan = with_own_state(plan, source)
    own = _own_tasks(plan, writing.ranks)
    _require_in_view(request, own)
    options = {
        "form": request.form,
        "setting": asdict(setting),
        "optimizer": reading.optimizer,
        "fused": list(reading.fused),
        "fused_fixed": list(reading.fused_fixed),
        "names": reading.names,
        "edits": asdict(writing.edits),
    }
    about = {
        "source": str(source.path.absolute()),
        "step": source.step and str(source.step),
        "options": options,
        "known": request.source.recorded,
    }
    folder = None
    if output:
        found = partial(occupants, output, request, plan)
        folder = OutputFolder(
            output,
            source,
            plan,
            own,
            about=about,
            reading=reading,
            occupants=found,
            force=writing.force,
        )
    outcome = write(source, plan, own, folder, reading, execution)
    contents = {file.contents for task in own for file in task.files}
    return Resharded(
        source=source.path.public,
        output=output.public if output else "",
        form=request.form,
        step=str(request.source.step) if request.source.step else None,
        source_devices=source.devices,
        devices=assignment.strategy.devices,
        stages=len(assignment.entries),
        tensors=len({entry.tensor.name for held in contents for entry in held.entries}),
        ranks=tuple(_rank_plan(task, source, outcome) for task in own),
        awaited_ranks=tuple(task.rank for task in outcome.owed),
        free_bytes=outcome.free_bytes,
        dry_run=execution.dry_run,
        setting=setting,
    )


def _rank_plan(task: Task, source: Checkpoint, outcome: Outcome) -> RankPlan:
    read = tuple(sorted({source.all_files[file] for file in outcome.sources[task]}))
    names = tuple(file.name for file in task.files)
    return RankPlan(task.rank, names, task.size, read, task in outcome.finished_before)


def _own_tasks(plan: Plan, ranks: Collection[int] | None) -> Sequence[Task]:
    if ranks is None:
        return plan.tasks
    last = plan.tasks[-1].rank
    if not ranks or min(ranks) < 0 or max(ranks) > last:
        asked = numbered("rank", ranks) if ranks else "no ranks"
        raise StratckptError(f"--ranks asks for {asked}; the output has 0-{last}")
    return [task for task in plan.tasks if task.rank in ranks]


def _require_in_view(request: Request, own: Sequence[Task]) -> None:
    """Raise if this machine sees only some ranks' files, and its tasks may need the others."""
    source, strategy = request.source, request.source.strategy
    if not form_named(request.form).needs_every_tensor:
        request.assignment.require_in_view(source, {task.stage for task in own})
    else:
        require_seen(source, list(source.unseen))
    unlisted = [t.name for t in source.tensors.values() if not t.has_layout and not t.is_scalar]
    lost = set(source.lost_ranks)
    for stage in strategy.stages if strategy and unlisted else ():
        if strategy and lost.issuperset(strategy.ranks(stage)):
            raise StratckptError(
                f"tensors without a layout, such as {unlisted[0]}, go to every rank, and stage "
                f"{stage} may have more of them",
                where=source.path,
                hint="give this machine one file of every source stage",
            )
