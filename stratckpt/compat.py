"""MindSpore's checkpoint functions, under their own names and arguments.

A script that uses them changes one import. Where MindSpore would return wrong weights these raise
`StratckptError`, and for a weight that looks fused they warn.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from stratckpt import api
from stratckpt.checkpoint.assembly import assemble
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.verification import require_checksums, require_consistent
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import StratckptError, as_stratckpt_error
from stratckpt.forms.opening import open_run, require_usable
from stratckpt.forms.ranks import rank_files
from stratckpt.options import Reading, StrPath
from stratckpt.planning.plan import note_strings
from stratckpt.planning.sourcing import source_ranks
from stratckpt.planning.targeting import Targeting
from stratckpt.progress import Progress
from stratckpt.storage.saving import require_writable
from stratckpt.strategy.files import GroupFile
from stratckpt.strategy.loading import DescriptionReader, load_strategy
from stratckpt.strategy.model import Strategy
from stratckpt.weights.files import WeightIndexer, weight_format_for
from stratckpt.workflows import reshard as job
from stratckpt.writing.single import write_single_files

__all__ = [
    "merge_pipeline_strategys",
    "rank_list_for_transform",
    "restore_group_info_list",
    "transform_checkpoint_by_rank",
    "transform_checkpoints",
    "unified_safetensors",
]


@as_stratckpt_error()
def transform_checkpoints(
    src_checkpoints_dir: StrPath,
    dst_checkpoints_dir: StrPath,
    ckpt_prefix: str,
    src_strategy_file: StrPath | None = None,
    dst_strategy_file: StrPath | None = None,
    process_num: int = 1,
    output_format: str = "ckpt",
) -> None:
    """Write `rank_N/{ckpt_prefix}N.{output_format}` for every target rank. None means unsplit."""
    source = open_run(Path(src_checkpoints_dir), _reading(src_strategy_file))
    target = _strategy(dst_strategy_file)
    paths = {
        rank: Path(dst_checkpoints_dir, f"rank_{rank}", f"{ckpt_prefix}{rank}.{output_format}")
        for rank in range(target.devices)
    }
    _write_ranks(source, target, paths, process_num if process_num > 1 else None)


@as_stratckpt_error()
def transform_checkpoint_by_rank(
    rank_id: int,
    checkpoint_files_map: Mapping[int, StrPath],
    save_checkpoint_file_name: StrPath,
    src_strategy_file: StrPath | None = None,
    dst_strategy_file: StrPath | None = None,
) -> None:
    """Write one target rank's file, from those of the ranks in `rank_list_for_transform`."""
    if not checkpoint_files_map:
        raise StratckptError("checkpoint_files_map is empty")
    indexer = WeightIndexer()
    files = {rank: indexer(Path(path)) for rank, path in sorted(checkpoint_files_map.items())}
    strategy = _strategy(src_strategy_file) if src_strategy_file else None
    source = assemble(next(iter(files.values())).path, strategy, files)
    require_usable(source, Reading(), in_part=True)
    target = _strategy(dst_strategy_file)
    target.stage_of(rank_id)
    _write_ranks(source, target, {rank_id: Path(save_checkpoint_file_name)}, None)


@as_stratckpt_error()
def rank_list_for_transform(
    rank_id: int, src_strategy_file: StrPath | None = None, dst_strategy_file: StrPath | None = None
) -> list[int]:
    """The source ranks whose files are enough to write one target rank, in ascending order."""
    return source_ranks(_strategy(src_strategy_file), _strategy(dst_strategy_file), rank_id)


def merge_pipeline_strategys(src_strategy_dirs: StrPath, dst_strategy_file: StrPath) -> None:
    """Merge one folder's strategy files."""
    api.merge(src_strategy_dirs, dst_strategy_file, force=True)


@as_stratckpt_error()
def unified_safetensors(
    src_dir: StrPath,
    src_strategy_file: StrPath | None,
    dst_dir: StrPath,
    merge_with_redundancy: bool = True,
    file_suffix: str | None = None,
    max_process_num: int = 64,
    choice_func: Callable[[str], bool | str] | None = None,
    split_dst_file: tuple[int, ...] = (),
) -> None:
    """Write the unified folder. Removed redundancy is recognised whatever the flag says."""
    step = re.search(r"([0-9]+_)?[0-9]+$", file_suffix or "")
    reading = replace(_reading(src_strategy_file), step=step[0] if step else None)
    source = open_run(Path(src_dir), reading)
    if odd := [file for file in source.files if not file.path.stem.endswith(file_suffix or "")]:
        raise StratckptError(f"this step's file does not end in {file_suffix!r}", where=odd[0].path)
    writing = job.Writing("unified", force=True, choose=choice_func, doubts_only_warn=True)

    def write(how: job.Writing) -> list[int]:
        workers = Workers.within()
        result = job.reshard(source, None, Path(dst_dir), reading, how, workers, Progress())
        return [part.rank for part in result.ranks]

    if not split_dst_file:
        write(writing)
        return
    if len(split_dst_file) != 2 or not 1 <= split_dst_file[0] <= split_dst_file[1]:
        raise StratckptError(f"split_dst_file is {split_dst_file}; expected (i, n), 1 <= i <= n")
    machine, machines = split_dst_file
    if own := write(replace(writing, dry_run=True))[machine - 1 :: machines]:
        write(replace(writing, ranks=own))


@as_stratckpt_error()
def restore_group_info_list(group_info_file_name: StrPath) -> list[int]:
    """The ranks that hold the same weights as the one that saved this group file."""
    file = DescriptionReader().read(Path(group_info_file_name))
    if not isinstance(file, GroupFile) or not file.restore_ranks:
        raise StratckptError("it has no ckpt_restore_rank_list", where=file.path)
    return list(file.restore_ranks)


def _reading(strategy: StrPath | None) -> Reading:
    return Reading(strategy=strategy or None, whole=not strategy)


def _strategy(path: StrPath | None) -> Strategy:
    return load_strategy(Path(path)).require_whole() if path else Strategy(Path(), {})


def _write_ranks(
    source: Checkpoint, target: Strategy, paths: Mapping[int, Path], jobs: int | None
) -> None:
    file_format = weight_format_for(next(iter(paths.values())), None, "ckpt")
    targeting = Targeting(source, Reading())
    assignment = targeting.assign(target)
    targeting.fusion.settle_doubts(only_warn=True)
    assignment.require_in_view(source, {target.stage_of(rank) for rank in paths})
    note_strings(source.strings, file_format)
    for path in paths.values():
        require_writable(path, force=True, sources=source.paths)
    workers, progress = Workers.within(jobs=jobs), Progress()
    require_checksums(source.files, workers, progress)
    require_consistent(source, Reading(), workers, progress)
    files = [
        (source, file._replace(name=str(paths[rank])))
        for _, rank, file in rank_files(source, assignment, file_format)
        if rank in paths
    ]
    write_single_files(files, workers, progress)
