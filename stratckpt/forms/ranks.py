"""A run as training leaves it: strategy/ and checkpoint/rank_N/."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from stratckpt.checkpoint.checks.resuming import lacking_ranks
from stratckpt.checkpoint.model import Checkpoint, Step
from stratckpt.findings import Fault, Problem
from stratckpt.forms import meta
from stratckpt.forms.form import Form, Request
from stratckpt.forms.launches import RECORD
from stratckpt.forms.meta import META_FILE
from stratckpt.forms.restarts import by_launch
from stratckpt.forms.resuming import require_counters, side_documents
from stratckpt.forms.saves import WEIGHTS_FOLDER, FileName
from stratckpt.forms.shards import STRATEGY_FILE, Shards
from stratckpt.forms.stored import NoSavesError, Series
from stratckpt.jobs.loading import CKPT_RANKS, SAFETENSORS_RANKS
from stratckpt.options import Reading
from stratckpt.planning.plan import OutputFile, Plan, Task, contents_for
from stratckpt.planning.targeting import Assignment
from stratckpt.record.occupants import Occupants
from stratckpt.results import FormName
from stratckpt.storage.listing import each, files_in
from stratckpt.storage.location import Location, locate
from stratckpt.strategy.loading import STRATEGY_FOLDER
from stratckpt.strategy.protobuf import encode_strategy
from stratckpt.text import numbered
from stratckpt.weights.files import SUFFIXES
from stratckpt.weights.index import WeightFormat
from stratckpt.weights.safetensors import REDUNDANCY_KEY

NETWORK_FOLDER = "checkpoint_network"
_RANK_FOLDER = re.compile(r"rank_([0-9]{1,7})")


class Ranks(Form):
    """A folder for each rank. It reads both file formats, and writes `file_format`."""

    names = ("ckpt", "safetensors")
    title = "rank files"
    trainers = ("graph",)
    is_sharded = True
    needs_every_tensor = False

    def __init__(self, file_format: WeightFormat = "safetensors") -> None:
        self._format = file_format
        self.loading = CKPT_RANKS if file_format == "ckpt" else SAFETENSORS_RANKS

    @property
    def name(self) -> FormName:
        return self._format

    def recognises(self, path: Location) -> bool:
        return bool(rank_folders(_weights_folder(path)))

    def series(self, path: Location, reading: Reading) -> Sequence[Series]:
        return self.shards(path, reading).series()

    def shards(self, path: Location, reading: Reading) -> Shards:
        weights = _weights_folder(path)
        folders = rank_folders(weights)
        listings = each(_weight_names, list(folders.values()), weights)
        if not any(listings):
            message = "no .ckpt or .safetensors files in its rank folders"
            hint = "check that the job saved a checkpoint here"
            raise NoSavesError(Problem(message, weights, hint=hint, fault=Fault.MISSING_SHARDS))
        last_file = partial(meta.last_file, next(iter(folders.values())))
        launches = by_launch(folders, dict(zip(folders, listings, strict=True)), last_file)
        strategy = self.strategy_path(path, reading)
        is_one_job = (weights.absolute().parent / RECORD).is_file()
        return Shards(path, weights, launches, strategy, reading, is_one_job)

    def strategy_path(self, path: Location, reading: Reading) -> Location | None:
        given = reading.strategy
        return locate(given) if given else strategy_folder_for(_weights_folder(path))

    def saved_ranks(self, path: Location) -> Sequence[int]:
        return list(rank_folders(_weights_folder(path)))

    def is_run(self, folder: Location, reading: Reading) -> bool:
        """Whether this is a run, and not its logs, which have rank folders too."""
        folders = rank_folders(_weights_folder(folder)).values()
        has_files = any(files_in(rank, SUFFIXES) for rank in folders)
        return bool(folders) and (has_files or (folder / STRATEGY_FOLDER).is_dir())

    def resume_problems(self, path: Location, checkpoint: Checkpoint) -> Iterator[Problem]:
        shards = self.shards(path, Reading())
        yield from _without_a_common_step(shards)
        yield from lacking_ranks(checkpoint)
        metas = [folder / META_FILE for folder in rank_folders(shards.folder).values()]
        yield from filter(None, each(meta.problem_in, metas, path))

    def why_not_loaded(
        self, load_path: Location, checkpoint: Checkpoint, file_name: str | None = None
    ) -> str | None:
        paths = [file.path for file in checkpoint.files]
        weights, folders = paths[0].parent.parent, rank_folders(load_path)
        if load_path.resolve() != weights.resolve():
            return f"it loads {load_path}, and the save is in {weights}"
        if odd := folders.keys() ^ set(checkpoint.files.values()):
            return f"it counts the rank folders, and {numbered('rank', odd)} did not write the save"
        own = {name._replace(rank=0) for name in map(FileName.of, paths) if name.rank is not None}
        if len(own) > 1:
            return "its ranks number the launch differently, and it looks for one name on all"
        if file_name:
            named = FileName.of(Location() / file_name)
            return None if named._replace(rank=0) in own else f"it resumes from {file_name}"
        lasts = [last for last in each(meta.last_file, list(folders.values()), weights) if last]
        if not lasts:
            is_alone = len(self.shards(weights, Reading()).groups) == 1
            return None if is_alone else f"with no {META_FILE}, it goes by the files' times"
        lowest = min(lasts, key=lambda last: last.step or (-1, -1))
        if not own or lowest._replace(rank=0) in own:
            return None
        return f"{META_FILE} leads it to step {lowest.step} of restart {lowest.restart}"

    def plan(self, request: Request) -> Plan:
        require_counters(request, self)
        plan = _plan(request.source, request.assignment, SUFFIXES[f".{request.form}"])
        return replace(plan, opening={**side_documents(request), **plan.opening})

    def load_path(self, root: Location) -> Location:
        return root / WEIGHTS_FOLDER

    def occupants(self, root: Location, request: Request, plan: Plan) -> Occupants:
        """Every save that is there. They share strategy/ and meta.json, so none can stay."""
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
            same += [path for path in strategies if STRATEGY_FILE.fullmatch(path.name)]
        return Occupants(*([path.relative_to(root) for path in found] for found in (same, others)))

    def with_suffix(self, file: Location, suffix: str) -> bytes | None:
        return meta.with_suffix(file, suffix) if file.name == META_FILE else None


def rank_of_folder(folder: Location) -> int | None:
    found = _RANK_FOLDER.fullmatch(folder.name)
    return int(found[1]) if found else None


def rank_folders(folder: Location) -> dict[int, Location]:
    numbered = ((rank_of_folder(path), path) for path in folder.folders())
    return dict(sorted((rank, path) for rank, path in numbered if rank is not None))


def strategy_folder_for(weights: Location) -> Location | None:
    """Where MindFormers looks by default: `strategy` beside the folder of rank folders."""
    parent = weights.parent if weights.name not in ("", "..") else weights / ".."
    options = (weights / STRATEGY_FOLDER, parent / STRATEGY_FOLDER)
    return next(
        (folder for folder in options if folder.is_dir() and (folder.files() or folder.folders())),
        None,
    )


def _weights_folder(path: Location) -> Location:
    """The folder at or in `path` that has the rank_N folders, if any has."""
    options = (path / WEIGHTS_FOLDER, path, path / NETWORK_FOLDER)
    return next((folder for folder in options if rank_folders(folder)), path)


def _weight_names(folder: Location) -> list[str]:
    """The names of a rank's weight files. There may be thousands, so no `Location` is made."""
    entries, suffixes = folder.store.entries(folder.path), tuple(SUFFIXES)
    files = (name for name, is_folder in entries.items() if not is_folder and name[0] != ".")
    return sorted(name for name in files if name.lower().endswith(suffixes))


def _without_a_common_step(shards: Shards) -> Iterator[Problem]:
    ranks = {rank for group in shards.groups for rank in group.names}
    usual = max(shards.groups, key=lambda group: len(group.names))
    if odd := ranks - usual.names.keys():
        yield Problem(
            f"no step is on every rank: {usual} is not on {numbered('rank', odd)}",
            shards.folder,
            actual=len(usual.names),
            expected=len(ranks),
            hint="gather the files of one save",
            fault=Fault.MIXED_STEPS,
        )


def _plan(source: Checkpoint, assignment: Assignment, file_format: WeightFormat) -> Plan:
    target = assignment.strategy
    strategies = {n: encode_strategy(stage.as_file()) for n, stage in target.stages.items()}
    step = source.step or Step(0, 0)  # MindFormers' lookup needs one in the name.
    tasks = []
    for stage, rank, file in rank_files(source, assignment, file_format):
        name = f"{source.prefix}_rank_{rank}-{step}.{file_format}"
        folder = f"{WEIGHTS_FOLDER}/rank_{rank}"
        documents = {_strategy_name(rank): strategies[stage]} if strategies else {}
        documents[f"{folder}/{META_FILE}"] = meta.encoded(name, step)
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
