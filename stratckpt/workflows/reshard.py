"""`reshard`: open a run, view its tensors, place them for the target, plan the files, write."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import get_args

from stratckpt.checkpoint.checks.coverage import require_seen
from stratckpt.checkpoint.counters import with_counters
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.forms.form import Request
from stratckpt.forms.opening import form_named, occupants, open_run
from stratckpt.options import JOB_FILE, Degrees, Edits, Reading, StrPath
from stratckpt.planning.plan import Plan, Task, note_strings
from stratckpt.planning.targeting import Targeting
from stratckpt.results import FormName
from stratckpt.results.degrees import Setting
from stratckpt.results.written import RankPlan, Resharded
from stratckpt.storage.location import Location
from stratckpt.text import numbered, some
from stratckpt.views.training import resumed_by, with_statistics
from stratckpt.views.viewed import Viewed
from stratckpt.workflows.huggingface import exported
from stratckpt.workflows.target import Target
from stratckpt.workflows.viewing import arranged, as_saved, chosen, view
from stratckpt.writing.folder import OutputFolder
from stratckpt.writing.sequence import Execution, Outcome, write

_WHOLE = Setting(1, 1, 1, "off")


@dataclass(frozen=True, kw_only=True)
class Writing:
    """What to write."""

    to: StrPath | Degrees | None = None
    form: FormName | None = None
    devices: int | None = None
    ranks: Collection[int] | None = None
    counters: Mapping[str, float] = field(default_factory=dict)
    keep_unlisted: bool = False
    remove_redundancy: bool = False
    force: bool = False
    edits: Edits = field(default_factory=Edits)
    model: Location | None = None
    part_size: int | None = None

    def __post_init__(self) -> None:
        if self.part_size is not None and self.part_size < 1:
            raise StratckptError(f"--part-size is {self.part_size}; expected at least 1 byte")
        if self.form not in (None, *get_args(FormName)):
            raise StratckptError(f"form is {self.form!r}; expected {some(get_args(FormName), 9)}")


def reshard(
    run: Location, output: Location | None, reading: Reading, writing: Writing, execution: Execution
) -> Resharded:
    """A dry run needs no output."""
    if not (writing.to or writing.form or writing.edits or reading.names or writing.devices):
        raise StratckptError(
            "there is no target", hint="give --to JOB, degrees such as --mp 2, or --as"
        )
    path = run.absolute() if execution.scheduler else run  # A cluster's workers start elsewhere.
    if writing.form == "huggingface":
        reading = replace(reading, optimizer=False)
    source = open_run(path, reading, in_part=writing.ranks is not None)
    target = Target.of(source, writing.to, writing.form, reading, writing.devices)
    form = form_named(target.form)
    if writing.remove_redundancy and target.form != "checkpoint2":
        raise StratckptError("--remove-redundancy goes with --as checkpoint2")

    viewed = _view(source, target, reading, writing, output)
    placed = target.place(viewed.checkpoint)
    strategy = placed.strategy
    viewed = viewed.showing(with_counters(viewed.checkpoint, writing.counters))
    viewed = with_statistics(viewed, strategy)
    viewed = resumed_by(viewed, placed.parallelism.trainer, None, target.job)
    viewed = viewed.showing(target.fitted(viewed.checkpoint, placed))
    targeting = Targeting(viewed.checkpoint, reading, keep_unlisted=writing.keep_unlisted)
    assignment = targeting.assign(strategy) if form.is_sharded else targeting.unsharded()
    viewed, assignment = arranged(viewed, assignment, reading, target.job)
    tensors = viewed.checkpoint
    tensors = replace(tensors, recorded={**tensors.recorded, **viewed.origin.as_json()})
    request = Request(
        tensors, assignment, target.form, writing.remove_redundancy, writing.part_size
    )
    plan = form.plan(request)
    advice = target.advice(tensors, viewed.origin, placed, output, is_edited=bool(writing.edits))
    opening = {**plan.opening, **viewed.documents, **advice.documents}
    plan = replace(plan, opening=opening, advisory=[*advice.documents])
    setting = placed.parallelism.setting if form.is_sharded else _WHOLE
    result = write_folder(source, request, plan, output, reading, writing, execution, setting)
    return replace(
        result,
        derivation=placed.derivation,
        resumes=advice.resumes,
        job=(output / JOB_FILE).public if output and advice.job else None,
        keys=advice.keys,
        launch_devices=placed.parallelism.devices,
    )


def _view(
    source: Checkpoint, target: Target, reading: Reading, writing: Writing, output: Location | None
) -> Viewed:
    viewed = as_saved(source, reading, target.saved_job)
    if target.form != "huggingface":
        return view(viewed, reading, writing.edits, target.job)
    if output and writing.model and output.resolve() == writing.model.resolve():
        raise StratckptError("the output is the --model folder", where=output, hint="pick another")
    return exported(chosen(viewed, writing.edits), reading, writing.edits, writing.model)


def write_folder(
    source: Checkpoint,
    request: Request,
    plan: Plan,
    output: Location | None,
    reading: Reading,
    writing: Writing,
    execution: Execution,
    setting: Setting = _WHOLE,
) -> Resharded:
    """`source` is the run as it was opened, which is what gets checked."""
    assignment = request.assignment
    note_strings(request.source.strings, request.form)
    plan = replace(plan, unseen_stages=[n for n, names in assignment.unseen.items() if names])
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
    read = tuple(sorted({source.files[file] for file in outcome.sources[task]}))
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
    """On a machine that sees only some ranks' files, what it cannot see must not matter."""
    source, strategy = request.source, request.source.strategy
    if request.form in ("ckpt", "safetensors"):
        request.assignment.require_in_view(source, {task.stage for task in own})
    else:  # Their indexes describe every tensor.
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
