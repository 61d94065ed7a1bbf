"""MindSpore's checkpoint functions, under their own names and arguments.

A script that uses them changes one import. Where MindSpore would return wrong weights these raise
`StratckptError`. `fused` and `fused_fixed` are those of `Reading`, for weights whose rows may move.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from stratckpt.api import writing as api
from stratckpt.checkpoint.assembly import assemble
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.names import is_accumulator
from stratckpt.errors import StratckptError
from stratckpt.forms.checking import inspected, require_usable
from stratckpt.forms.form import Request
from stratckpt.forms.opening import open_run
from stratckpt.forms.ranks import Ranks, rank_files
from stratckpt.forms.registry import form_named
from stratckpt.forms.saves import FileGroup, grouped
from stratckpt.forms.unified import is_hyper_parameter
from stratckpt.launching.target import Writing
from stratckpt.options import Reading, StrPath
from stratckpt.planning.own_state import with_own_state
from stratckpt.planning.plan import Plan, Task, note_strings
from stratckpt.planning.sourcing import source_ranks
from stratckpt.planning.targeting import Targeting
from stratckpt.storage.location import Location, locate
from stratckpt.strategy.files import GroupFile
from stratckpt.strategy.loading import StrategyReader, load_strategy
from stratckpt.strategy.model import Strategy
from stratckpt.text import counted
from stratckpt.views.edits import with_names
from stratckpt.views.viewed import Viewed
from stratckpt.weights.files import WeightIndexer, weight_format_for
from stratckpt.workflows import command
from stratckpt.workflows.folders import write_folder
from stratckpt.workflows.viewing import arranged, as_saved
from stratckpt.writing.output import LooseFiles
from stratckpt.writing.sequence import Execution, write

__all__ = [
    "merge_pipeline_strategys",
    "rank_list_for_transform",
    "restore_group_info_list",
    "transform_checkpoint_by_rank",
    "transform_checkpoints",
    "unified_safetensors",
]


@command
def transform_checkpoints(
    src_checkpoints_dir: StrPath,
    dst_checkpoints_dir: StrPath,
    ckpt_prefix: str,
    src_strategy_file: StrPath | None = None,
    dst_strategy_file: StrPath | None = None,
    process_num: int = 1,
    output_format: str = "ckpt",
    *,
    fused: Sequence[str] = (),
    fused_fixed: Sequence[str] = (),
) -> None:
    """Write `rank_N/{ckpt_prefix}N.{output_format}` for every target rank. None means unsplit."""
    source = open_run(locate(src_checkpoints_dir), _reading(src_strategy_file))
    target = _strategy(dst_strategy_file)
    folder, ranks = locate(dst_checkpoints_dir), range(target.devices)
    paths = {n: folder / f"rank_{n}" / f"{ckpt_prefix}{n}.{output_format}" for n in ranks}
    reading = Reading(fused=fused, fused_fixed=fused_fixed)
    _write_ranks(source, reading, target, paths, process_num if process_num > 1 else None)


@command
def transform_checkpoint_by_rank(
    rank_id: int,
    checkpoint_files_map: Mapping[int, StrPath],
    save_checkpoint_file_name: StrPath,
    src_strategy_file: StrPath | None = None,
    dst_strategy_file: StrPath | None = None,
    *,
    fused: Sequence[str] = (),
    fused_fixed: Sequence[str] = (),
) -> None:
    """Write one target rank's file, from those of the ranks in `rank_list_for_transform`."""
    if not checkpoint_files_map:
        raise StratckptError("checkpoint_files_map is empty")
    indexer = WeightIndexer()
    files = {rank: indexer(locate(path)) for rank, path in sorted(checkpoint_files_map.items())}
    strategy = _strategy(src_strategy_file) if src_strategy_file else None
    source = assemble(next(iter(files.values())).path, strategy, files)
    require_usable(source, Reading(), in_part=True)
    target = _strategy(dst_strategy_file)
    target.stage_of(rank_id)
    reading = Reading(fused=fused, fused_fixed=fused_fixed)
    _write_ranks(source, reading, target, {rank_id: locate(save_checkpoint_file_name)}, None)


@command
def rank_list_for_transform(
    rank_id: int, src_strategy_file: StrPath | None = None, dst_strategy_file: StrPath | None = None
) -> list[int]:
    """The source ranks whose files are enough to write one target rank, in ascending order."""
    return source_ranks(_strategy(src_strategy_file), _strategy(dst_strategy_file), rank_id)


def merge_pipeline_strategys(src_strategy_dirs: StrPath, dst_strategy_file: StrPath) -> None:
    """Merge one folder's strategy files."""
    api.merge(src_strategy_dirs, dst_strategy_file, force=True)


@command
def unified_safetensors(
    src_dir: StrPath,
    src_strategy_file: StrPath | None,
    dst_dir: StrPath,
    merge_with_redundancy: bool = True,
    file_suffix: str | None = None,
    max_process_num: int = 64,
    choice_func: Callable[[str], bool | str] | None = None,
    split_dst_file: tuple[int, ...] = (),
    *,
    fused: Sequence[str] = (),
    fused_fixed: Sequence[str] = (),
) -> None:
    """Write the unified folder. Removed redundancy is recognised whatever the flag says."""
    reading = replace(_reading(src_strategy_file), fused=fused, fused_fixed=fused_fixed)
    source = _open_suffix(locate(src_dir), reading, file_suffix)
    viewed = _chosen(as_saved(source, reading, None), choice_func)
    whole = Targeting(viewed.checkpoint, reading).unsharded()
    viewed, assignment = arranged(viewed, whole, reading)
    request = Request(viewed.checkpoint, assignment, "unified", may_resume=False)
    plan = form_named("unified").plan(request)

    def write_parts(parts: Sequence[int] | None) -> None:
        writing = Writing(form="unified", ranks=parts, force=True)
        write_folder(source, request, plan, locate(dst_dir), reading, writing, Execution())

    if not split_dst_file:
        write_parts(None)
        return
    if len(split_dst_file) != 2 or not 1 <= split_dst_file[0] <= split_dst_file[1]:
        raise StratckptError(f"split_dst_file is {split_dst_file}; expected (i, n), 1 <= i <= n")
    machine, machines = split_dst_file
    share, spare = divmod(len(plan.tasks), machines)
    start = share * (machine - 1) + min(machine - 1, spare)
    if own := range(start, start + share + (machine <= spare)):
        write_parts(own)


@command
def restore_group_info_list(group_info_file_name: StrPath) -> list[int]:
    """The ranks that hold the same weights as the one that saved this group file."""
    file = StrategyReader().read(locate(group_info_file_name))
    if not isinstance(file, GroupFile) or not file.restore_ranks:
        raise StratckptError("it has no ckpt_restore_rank_list", where=file.path)
    return list(file.restore_ranks)


def _reading(strategy: StrPath | None) -> Reading:
    return Reading(strategy=strategy or None, whole=not strategy)


def _open_suffix(folder: Location, reading: Reading, file_suffix: str | None) -> Checkpoint:
    if not file_suffix:
        return open_run(folder, reading)
    shards = Ranks().shards(folder, reading)
    found = [
        (r, path) for g in shards.groups for r, files in g.candidates.items() for path, _ in files
    ]
    groups = grouped((rank, path) for rank, path in found if path.stem.endswith(file_suffix))
    groups = [group for group in groups if _is_meant(group, file_suffix)] or groups
    if len(groups) != 1:
        raise StratckptError(
            f"{counted(len(groups), 'save')} have files that end in {file_suffix!r}",
            where=folder,
            hint=f"file_suffix ends a name such as {found[0][1].stem}: -EPOCH_STEP for the "
            "first launch, and _RESTART-EPOCH_STEP for a later one",
        )
    checkpoint = inspected(shards.open(groups[0]), reading)
    require_usable(checkpoint, reading, in_part=False)
    return checkpoint


def _is_meant(group: FileGroup, file_suffix: str) -> bool:
    """Whether `file_suffix` names this save, where several saves end alike.

    Each number counts in full, and no restart means the first launch.
    """
    numbers = [int(number) for number in re.findall("[0-9]{1,18}", file_suffix)[-3:]]
    named = [group.restart, *(group.step or ())]
    return named[-len(numbers) :] == numbers and (len(numbers) == 3 or not group.restart)


def _strategy(path: StrPath | None) -> Strategy:
    return load_strategy(locate(path)).require_whole() if path else Strategy(Location(), {})


def _write_ranks(
    source: Checkpoint,
    reading: Reading,
    target: Strategy,
    paths: Mapping[int, Location],
    jobs: int | None,
) -> None:
    file_format = weight_format_for(next(iter(paths.values())), None, "ckpt")
    viewed = as_saved(source, reading, None)
    placed = Targeting(viewed.checkpoint, reading).assign(target)
    viewed, assignment = arranged(viewed, placed, reading)
    assignment.require_in_view(source, {target.stage_of(rank) for rank in paths})
    note_strings(source.strings, file_format)
    tasks = [
        Task(rank, (file._replace(name=str(paths[rank])),), stage=stage)
        for stage, rank, file in rank_files(viewed.checkpoint, assignment, file_format)
        if rank in paths
    ]
    plan, execution = with_own_state(Plan(tasks), source), Execution(Workers(jobs=jobs))
    write(source, plan, plan.tasks, LooseFiles(plan, force=True), Reading(), execution)


def _chosen(viewed: Viewed, choose: Callable[[str], bool | str] | None) -> Viewed:
    """`viewed` with only the tensors that `choose` keeps, under the names that it gives them.

    As in MindSpore, it is not asked about counters or other tensors that go to hyper_param.
    """
    source, new = viewed.checkpoint, dict[str, str]()
    taken: set[str] = set()
    for name, tensor in source.tensors.items():
        is_asked = not is_hyper_parameter(tensor, source) and not is_accumulator(name)
        choice: object = choose(name) if choose and is_asked else True
        if not isinstance(choice, bool | str) or choice == "":
            raise StratckptError(
                f"choice_func gave {choice!r} for {name}; expected a bool or a name"
            )
        if choice:
            new[name] = choice if isinstance(choice, str) else name
            if new[name] in taken:
                raise StratckptError(f"two tensors would be named {new[name]}")
            taken.add(new[name])
    return viewed.showing(with_names(source, new), rows=viewed.origin.rows.renamed(new))
