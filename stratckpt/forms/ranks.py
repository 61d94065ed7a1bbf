"""A run as training leaves it: strategy/ and checkpoint/rank_N/."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stratckpt.checkpoint.assembly import assemble
from stratckpt.checkpoint.checks.coverage import with_coverage
from stratckpt.checkpoint.model import Checkpoint, Step
from stratckpt.errors import warn
from stratckpt.findings import Fault, Problem
from stratckpt.forms.form import Form, Request, note_only_tensors
from stratckpt.forms.saves import (
    META_FILE,
    WEIGHTS_FOLDER,
    FileName,
    Save,
    rank_folders,
    saves_in,
    weights_folder,
)
from stratckpt.options import Reading
from stratckpt.planning.plan import OutputFile, Plan, Task, contents_for
from stratckpt.planning.targeting import Assignment
from stratckpt.storage.listing import files_in
from stratckpt.storage.location import Location, locate
from stratckpt.strategy.loading import STRATEGY_FOLDER, load_strategy
from stratckpt.strategy.protobuf import encode_strategy
from stratckpt.text import counted, numbered
from stratckpt.weights.files import SUFFIXES, WeightIndexer
from stratckpt.weights.index import WeightFormat
from stratckpt.weights.safetensors import REDUNDANCY_KEY
from stratckpt.writing.occupancy import Occupants

_STRATEGY_FILE = re.compile(r"ckpt_strategy_rank_[0-9]+\.ckpt")


class Ranks(Form):
    names = ("ckpt", "safetensors")
    is_sharded = True

    def recognises(self, path: Location) -> bool:
        return weights_folder(path) is not None

    def open(self, path: Location, reading: Reading) -> Checkpoint:
        return _open_rank_folders(path, weights_folder(path) or path, reading)

    def plan(self, request: Request) -> Plan:
        note_only_tensors(request.source)
        return _plan(request.source, request.assignment, SUFFIXES[f".{request.form}"])

    def load_path(self, root: Location) -> Location:
        return root / WEIGHTS_FOLDER

    def occupants(self, root: Location, request: Request, plan: Plan) -> Occupants:
        """All saves share strategy/ and meta.json, so none can stay."""
        own = request.source.prefix, request.source.step or Step(0, 0), 0
        same: list[Location] = []
        others: list[Location] = []
        for folder in rank_folders(root / WEIGHTS_FOLDER).values():
            for path in files_in(folder, SUFFIXES):
                name = FileName.of(path)
                (same if (name.prefix, name.step, name.restart) == own else others).append(path)
            same += [path for path in folder.files() if path.name == META_FILE]
        if same or request.form in self.names:
            strategies = (root / STRATEGY_FOLDER).files()
            same += [path for path in strategies if _STRATEGY_FILE.fullmatch(path.name)]
        return Occupants(*([path.relative_to(root) for path in found] for found in (same, others)))


def _open_rank_folders(path: Location, folder: Location, reading: Reading) -> Checkpoint:
    given = reading.strategy or strategy_folder_for(folder)
    strategy = load_strategy(locate(given)).require_whole() if given else None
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
        files = dict(zip(paths := save.files(), indexer.all(list(paths.values())), strict=True))
        checkpoint = assemble(path, strategy, files, whole=reading.whole)
        return replace(checkpoint, step=save.step, restart=save.restart, prefix=save.prefix)

    latest = open_save(saves[0])
    if not _lacks_shards(latest, reading):
        _note_later_restart(saves, latest)
        return latest
    for save in saves[1:]:
        if save.step and not _lacks_shards(earlier := open_save(save), reading):
            lost = f" lacks {numbered('rank', latest.lost_ranks)}" if latest.lost_ranks else ""
            message = f"{saves[0]}{lost or ' lacks shards'}; using {save}"
            hint = "restore the missing files, or delete the incomplete step"
            problem = Problem(message, folder, hint=hint, fault=Fault.INCOMPLETE_STEP)
            return replace(earlier, problems=[*earlier.problems, problem])
    return latest


def _lacks_shards(checkpoint: Checkpoint, reading: Reading) -> bool:
    problems = with_coverage(checkpoint, optimizer=reading.optimizer).problems
    return any(problem.fault is Fault.MISSING_SHARDS for problem in problems)


def _note_later_restart(saves: Sequence[Save], chosen: Checkpoint) -> None:
    last = max(saves, key=lambda save: save.restart)
    if last.restart > chosen.restart:
        warn(f"{chosen.path}: using {saves[0]}, the highest; the last launch reached only {last}")


def strategy_folder_for(weights: Location) -> Location | None:
    """Where MindFormers looks by default: `strategy` beside the folder of rank folders."""
    parent = weights.parent if weights.name not in ("", "..") else weights / ".."
    options = (weights / STRATEGY_FOLDER, parent / STRATEGY_FOLDER)
    return next(
        (folder for folder in options if folder.is_dir() and (folder.files() or folder.folders())),
        None,
    )


def _plan(source: Checkpoint, assignment: Assignment, file_format: WeightFormat) -> Plan:
    target = assignment.strategy
    strategies = {n: encode_strategy(stage.as_file()) for n, stage in target.stages.items()}
    step = source.step or Step(0, 0)  # MindFormers' lookup needs one in the name.
    tasks = []
    for stage, rank, file in rank_files(source, assignment, file_format):
        name = f"{source.prefix}_rank_{rank}-{step}.{file_format}"
        folder = f"{WEIGHTS_FOLDER}/rank_{rank}"
        meta = {"last_epoch": step.epoch, "last_step": step.step, "last_ckpt_file": name}
        documents = {_strategy_name(rank): strategies[stage]} if strategies else {}
        documents[f"{folder}/{META_FILE}"] = json.dumps(meta, separators=(",", ":")).encode()
        tasks.append(Task(rank, (file._replace(name=f"{folder}/{name}"),), documents, stage))
    return Plan(tasks, {_strategy_name(target.ranks(n)[0]): data for n, data in strategies.items()})


def rank_files(
    source: Checkpoint, assignment: Assignment, file_format: WeightFormat
) -> Iterator[tuple[int, int, OutputFile]]:
    """Each target rank's stage, number and file, which is yet to be named."""
    for stage, entries in assignment.entries.items():
        contents = contents_for(source, file_format, entries, metadata={REDUNDANCY_KEY: "False"})
        for local_rank, rank in enumerate(assignment.strategy.ranks(stage)):
            yield stage, rank, OutputFile("", contents, local_rank)


def _strategy_name(rank: int) -> str:
    return f"{STRATEGY_FOLDER}/ckpt_strategy_rank_{rank}.ckpt"
