"""Recognising a RUN argument, and reading its headers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stratckpt.checkpoint.assembly import assemble
from stratckpt.checkpoint.counters import whole_number
from stratckpt.checkpoint.coverage import coverage_problem
from stratckpt.checkpoint.model import Checkpoint, Step
from stratckpt.core import names
from stratckpt.errors import StratckptError, warn
from stratckpt.findings import Fault, Problem
from stratckpt.forms import parts
from stratckpt.forms.checkpoint2 import reading as checkpoint2
from stratckpt.forms.saves import Save, is_step, rank_folders, saves_in, weights_folder
from stratckpt.options import Reading
from stratckpt.storage.documents import STANDARD_STREAM
from stratckpt.strategy.loading import STRATEGY_FOLDER, files_in, load_strategy, strategy_paths
from stratckpt.text import counted, numbered, some
from stratckpt.weights.files import SUFFIXES, WeightIndexer
from stratckpt.weights.kinds import kind_of_file
from stratckpt.writing.unfinished import unfinished_problem, unwritten_files

_GAPS = (Fault.LOST_RANKS, Fault.MISSING_SHARDS)
_SURVIVABLE = (Fault.LOST_RANKS, Fault.INCOMPLETE_STEP)


def has_weights(path: Path) -> bool:
    """Whether `path` is a run, as opposed to a strategy alone."""
    if not path.is_dir():
        return path.is_file() and kind_of_file(path).holds_weights
    if weights_folder(path) or parts.part_index(path) or checkpoint2.is_checkpoint2(path):
        return True
    if (path / STRATEGY_FOLDER).is_dir():
        return False
    loose = files_in(path, SUFFIXES)
    if any(file.suffix.lower() == ".safetensors" for file in loose):
        return True
    return (
        bool(loose) and not any("strategy" in file.name for file in loose) and has_weights(loose[0])
    )


def is_strategy_alone(path: Path) -> bool:
    if path.is_dir():
        return not has_weights(path) and bool(strategy_paths(path)) and not unwritten_files(path)
    return path == STANDARD_STREAM or not kind_of_file(path).holds_weights


def open_run(path: Path, reading: Reading, *, in_part: bool = False) -> Checkpoint:
    """`in_part` lets a machine see only some ranks' files. The caller checks that they do."""
    checkpoint = inspect_run(path, reading, in_part=in_part)
    if in_part:
        _require_step(checkpoint, reading)
    require_usable(checkpoint, reading, in_part=in_part)
    return checkpoint


def require_usable(checkpoint: Checkpoint, reading: Reading, *, in_part: bool) -> None:
    """Raises for all that is wrong with the headers, and warns of what can be lived with."""
    if in_part:
        checkpoint.problems = [p for p in checkpoint.problems if p.item or p.fault not in _GAPS]
    absent = [p for p in checkpoint.problems if p.fault is Fault.MISSING_PARAMETER]
    for problem in checkpoint.problems:
        if problem.fault in _SURVIVABLE:
            warn(f"{problem.file}: {problem.text}")
        elif problem.fault is not Fault.MISSING_PARAMETER:
            raise problem.error()
    if absent and not reading.allow_missing:
        raise StratckptError(
            f"the strategy lists {counted(len(absent), 'parameter')} that no weight file has: "
            f"{some([problem.item for problem in absent])}",
            where=checkpoint.path,
            hint=absent[0].hint,
        )


def inspect_run(path: Path, reading: Reading, *, in_part: bool = False) -> Checkpoint:
    """Raises only where there is nothing to look at. The result's `problems` has the rest."""
    if not path.is_dir():
        checkpoint = _open_one_file(path, reading)
    elif not in_part and (unfinished := unfinished_problem(path)):
        raise unfinished.error()
    elif folder := weights_folder(path):
        checkpoint = _open_rank_folders(path, folder, reading)
    elif not parts.part_index(path) and checkpoint2.is_checkpoint2(path):
        checkpoint = _settle(checkpoint2.open_checkpoint2(path, reading.step), reading)
    elif has_weights(path):
        checkpoint = _settle(_as_unsharded(parts.open_parts(path), reading), reading)
    else:
        raise StratckptError(
            "no weights in this folder",
            where=path,
            hint="a run has checkpoint/rank_N/, rank_N/, iteration_N/ or .safetensors files",
        )
    if checkpoint.step is None:
        epoch, step = (whole_number(checkpoint, name) for name in ("epoch_num", "step_num"))
        checkpoint.step = None if step is None else Step(epoch or 0, step)
    return checkpoint


def strategy_folder_for(weights: Path) -> Path | None:
    """Where MindFormers looks by default: `strategy` beside the folder of rank folders."""
    parent = weights.parent if weights.name not in ("", "..") else weights / ".."
    options = (weights / STRATEGY_FOLDER, parent / STRATEGY_FOLDER)
    return next((folder for folder in options if folder.is_dir() and any(folder.iterdir())), None)


def _open_one_file(path: Path, reading: Reading) -> Checkpoint:
    checkpoint = _as_unsharded(parts.open_file(WeightIndexer()(path)), reading)
    siblings = rank_folders(path.absolute().parent.parent)
    if len(siblings) > 1 and path.absolute().parent in siblings.values() and not reading.whole:
        raise StratckptError(
            f"this is one rank's file of a run of {len(siblings)}, and may hold only slices",
            where=path,
            hint=f"give the folder {path.absolute().parent.parent}; or --whole, if its tensors are",
        )
    if reading.step is not None and checkpoint.step and not is_step(checkpoint.step, reading.step):
        raise StratckptError(f"this is step {checkpoint.step}, not {reading.step}", where=path)
    return _settle(checkpoint, reading)


def _as_unsharded(checkpoint: Checkpoint, reading: Reading) -> Checkpoint:
    if reading.strategy is None or reading.whole:
        return checkpoint
    strategy = load_strategy(Path(reading.strategy)).require_sound()
    if any(spec.layout.shards > 1 for _, _, spec in strategy.entries()):
        raise StratckptError(
            f"{strategy.path} cuts tensors over {counted(strategy.devices, 'rank')}, but there "
            "are no rank_N folders here",
            where=checkpoint.path,
            hint="give the folder that has them; or drop --strategy, if these tensors are whole",
        )
    return checkpoint


def _open_rank_folders(path: Path, folder: Path, reading: Reading) -> Checkpoint:
    given = reading.strategy or strategy_folder_for(folder)
    strategy = load_strategy(Path(given)).require_whole() if given else None
    saves = saves_in(folder, reading.step)
    ranks = rank_folders(folder)
    if strategy is None and max(ranks) > 0 and not reading.whole:
        raise Problem(
            f"there are {counted(len(ranks), 'rank folder')}, but no strategy for them",
            path,
            hint="give --strategy; or --whole, if every rank holds whole tensors",
            fault=Fault.NO_STRATEGY,
        ).error()

    indexer = WeightIndexer()

    def open_save(save: Save) -> Checkpoint:
        files = {rank: indexer(file) for rank, file in save.files().items()}
        checkpoint = assemble(path, strategy, files, whole=reading.whole)
        named = replace(checkpoint, step=save.step, restart=save.restart, prefix=save.prefix)
        return _settle(named, reading)

    latest = open_save(saves[0])
    if not _lacks_shards(latest):
        _note_later_restart(saves, latest)
        return latest
    for save in saves[1:]:
        if save.step and not _lacks_shards(earlier := open_save(save)):
            lost = f" lacks {numbered('rank', latest.lost_ranks)}" if latest.lost_ranks else ""
            message = f"{saves[0]}{lost or ' lacks shards'}; using {save}"
            hint = "restore the missing files, or delete the incomplete step"
            earlier.problems.append(
                Problem(message, folder, hint=hint, fault=Fault.INCOMPLETE_STEP)
            )
            return earlier
    return latest


def _settle(checkpoint: Checkpoint, reading: Reading) -> Checkpoint:
    """Leave out what is not wanted, and only then see whether the rest is all there."""
    if not reading.optimizer:
        known = checkpoint.names | {problem.item for problem in checkpoint.problems}
        state = {name for name in known if names.is_optimizer_state(name, known)}
        checkpoint.tensors = {n: t for n, t in checkpoint.tensors.items() if n not in state}
        checkpoint.unseen = {n: ranks for n, ranks in checkpoint.unseen.items() if n not in state}
        checkpoint.problems = [p for p in checkpoint.problems if p.item not in state]
    if problem := coverage_problem(checkpoint):
        checkpoint.problems.append(problem)
    return checkpoint


def _lacks_shards(checkpoint: Checkpoint) -> bool:
    return any(problem.fault is Fault.MISSING_SHARDS for problem in checkpoint.problems)


def _require_step(checkpoint: Checkpoint, reading: Reading) -> None:
    fell_back = any(problem.fault is Fault.INCOMPLETE_STEP for problem in checkpoint.problems)
    if reading.step is None and checkpoint.step and (checkpoint.lost_ranks or fell_back):
        raise StratckptError(
            "this machine sees only some ranks' files, so others might pick another step",
            where=checkpoint.path,
            hint=f"give every machine the same one, such as --step {checkpoint.step.step}",
        )


def _note_later_restart(saves: Sequence[Save], chosen: Checkpoint) -> None:
    last = max(saves, key=lambda save: save.restart)
    if last.restart > chosen.restart:
        warn(f"{chosen.path}: using {saves[0]}, the highest; the last launch reached only {last}")
