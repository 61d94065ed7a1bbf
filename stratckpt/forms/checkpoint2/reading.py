"""Reading MindFormers' Checkpoint 2.0, whose metadata.json stands in for a strategy."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from stratckpt.checkpoint.counters import COUNTERS, counter_tensor, read_counter
from stratckpt.checkpoint.model import Checkpoint, Placement, Step, Tensor
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import LayoutError
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault, FormatError, Problem, ProblemError
from stratckpt.forms import parts
from stratckpt.forms.saves import WEIGHTS_FOLDER
from stratckpt.storage.documents import file_within, read_document, read_json
from stratckpt.storage.location import Location
from stratckpt.strategy.model import Stage, Strategy
from stratckpt.strategy.spec import LayoutSpec
from stratckpt.text import some
from stratckpt.weights.files import WeightIndexer
from stratckpt.weights.index import WeightFile

KIND = "Checkpoint 2.0"
METADATA = "metadata.json"
COMMON = "common.json"
LATEST = "latest_checkpointed_iteration.txt"
EXTRAS = ("consumed_samples", "ckpt_status")
MODEL_ALIAS, OPTIMIZER_ALIAS = "axis_", "optimizer_"
"""How stratckpt names mesh axes, so that it can tell the optimizer's apart on the way back."""
_OWN_ALIAS = re.compile(f"({MODEL_ALIAS}|{OPTIMIZER_ALIAS})[0-9]+")
_ITERATION = re.compile(r"iteration_([0-9]{1,18})")
FILE_NAME = re.compile(r"(?:(.*)-)?(?:model|opt)-[0-9]{7}-[0-9]{7}\.safetensors", re.DOTALL)


def iteration_name(number: int) -> str:
    return f"iteration_{number:08d}"


def storage_key(name: str, shard: int) -> str:
    return str((name, (shard,)))


def is_checkpoint2(folder: Location) -> bool:
    return _is_iteration(folder) or bool(_iterations(folder))


def open_checkpoint2(path: Location, wanted: int | str | None) -> Checkpoint:
    folder = path if _is_iteration(path) else _choose_iteration(path, wanted)
    number = _ITERATION.fullmatch(folder.name)
    if wanted is not None and number and str(int(number[1])) != str(wanted):
        raise StratckptError(f"this is iteration {int(number[1])}, not {wanted}", where=folder)
    if (folder / METADATA).exists():
        checkpoint = _Metadata(folder).checkpoint()
    else:
        checkpoint = parts.open_parts(folder)  # A run on one device.
    named = (FILE_NAME.fullmatch(file.path.name) for file in checkpoint.files)
    prefix = next((match[1] for match in named if match and match[1]), "checkpoint")
    checkpoint = replace(checkpoint, kind=KIND, prefix=prefix)
    if (folder / COMMON).exists():
        return _with_common(checkpoint, read_json(folder / COMMON, "checkpoint2-common"))
    return checkpoint


def _is_iteration(folder: Location) -> bool:
    return (folder / COMMON).is_file() or (
        (folder / METADATA).is_file() and any(map(FILE_NAME.fullmatch, _names_in(folder)))
    )


def _names_in(folder: Location) -> list[str]:
    return [path.name for path in (*folder.files(), *folder.folders())]


def _iterations(path: Location) -> dict[int, Location]:
    for folder in (path, path / WEIGHTS_FOLDER):
        matches = filter(None, map(_ITERATION.fullmatch, _names_in(folder)))
        if found := {int(match[1]): folder / match[0] for match in matches}:
            return dict(sorted(found.items()))
    return {}


def _choose_iteration(path: Location, wanted: int | str | None) -> Location:
    iterations = _iterations(path)
    tracker = next(iter(iterations.values())).parent / LATEST
    listing = some([str(number) for number in reversed(iterations)], 8)
    if wanted is None and not tracker.exists():
        raise Problem(
            f"{LATEST} is missing, so no save is known to have finished; found {listing}",
            tracker.parent,
            hint="pick one with --step",
            fault=Fault.UNFINISHED,
        ).error()
    text = read_document(tracker).decode("utf-8-sig", "replace") if wanted is None else str(wanted)
    for number, folder in iterations.items():
        if text.strip().lstrip("0") == str(number).lstrip("0"):
            return folder
    message = f"there is no iteration {text.strip()[:20]}; found {listing}"
    if wanted is None:
        raise FormatError(message, where=tracker, hint="pick one with --step")
    raise StratckptError(message, where=tracker.parent)


def _with_common(checkpoint: Checkpoint, common: Mapping[str, Any]) -> Checkpoint:
    """common.json is what a resume reads, so it overrides a tensor of the same name."""
    tensors, step = dict(checkpoint.tensors), None
    for name in COUNTERS:
        value = common.get(name)
        if value is not None and value != read_counter(checkpoint, name):
            tensors[name] = counter_tensor(name, value)
    extras = {name: common[name] for name in EXTRAS if common.get(name) is not None}
    if None not in (common.get("epoch_num"), common.get("step_num")):
        step = Step(common["epoch_num"], common["step_num"])
    return replace(checkpoint, tensors=tensors, extras=extras, step=step)


class _Metadata:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.path = folder / METADATA
        document = read_json(self.path, "checkpoint2-metadata")
        self.entries: dict[str, Any] = document["state_dict_metadata"]
        self.storage: dict[str, list[dict[str, Any]]] = document["storage_data"]
        ranks = {
            c["file_name"]: c["storage_rank"] for copies in self.storage.values() for c in copies
        }
        paths = {name: file_within(folder, name, self.path) for name in sorted(ranks)}
        indexer = WeightIndexer()
        self.files = {name: indexer(path) for name, path in paths.items() if path.exists()}
        self.rank_of = {file: ranks[name] for name, file in self.files.items()}
        self.lost_ranks = sorted({rank for name, rank in ranks.items() if name not in self.files})
        self.tensors: dict[str, Tensor] = {}
        self.problems: list[Problem] = []
        self.is_ambiguous = False
        self._placements: dict[object, Placement] = {}

    def checkpoint(self) -> Checkpoint:
        unseen = {}
        for name, entry in self.entries.items():
            try:
                placement = self._placement(name, entry)
                if tensor := self._tensor(name, tuple(entry["global_shape"]), placement):
                    self.tensors[name] = tensor
                else:
                    unseen[name] = placement.ranks
            except LayoutError as error:
                self.problems.append(self._mismatch(name, error.message).problem)
            except ProblemError as error:
                self.problems.append(error.problem)
        devices = 1 + max((max(p.ranks) for p in self._placements.values()), default=0)
        strategy = self._strategy()
        self._add_unlisted()
        return Checkpoint(
            self.folder,
            KIND,
            self.rank_of,
            self.tensors,
            devices,
            strategy,
            lost_ranks=self.lost_ranks,
            unseen=unseen,
            row_cuts_are_ambiguous=self.is_ambiguous,
            problems=self.problems,
        )

    def _placement(self, name: str, entry: Mapping[str, Any]) -> Placement:
        shape, described = tuple(entry["global_shape"]), entry.get("layout")
        if described:
            layout = Layout.of(described["device_matrix"], described["tensor_map"])
            ranks = tuple(described["rank_list"])
        else:
            copies = self.storage.get(storage_key(name, 0), [])
            ranks = tuple(sorted({copy["storage_rank"] for copy in copies})) or (0,)
            layout = Layout.replicated(len(shape), len(ranks))
        layout.grid(shape)
        if len(set(ranks)) != layout.mesh.devices or len(ranks) != len(set(ranks)):
            raise self._mismatch(name, f"rank_list is not {layout.mesh.devices} distinct ranks")
        if list(layout.cuts) != entry["axis_fragmentations"] and layout.ndim:
            message = f"its layout makes {list(layout.cuts)} parts; axis_fragmentations is"
            raise self._mismatch(name, f"{message} {entry['axis_fragmentations']}")

        files: list[WeightFile | None] = [None] * len(ranks)
        for shard, holders in enumerate(layout.holders):
            local = {ranks[holder]: holder for holder in holders}
            for copy in self.storage.get(storage_key(name, shard), []):
                holder = local.get(rank := copy["storage_rank"])
                if holder is None:
                    message = f"slice {shard} is stored by rank {rank}, which holds another"
                    raise self._mismatch(name, message)
                file = self.files.get(copy["file_name"])
                if file and name not in file.index.tensors:
                    raise parts.listed_but_absent(name, file.path, self.path).error()
                files[holder] = files[holder] or file
        key = layout, ranks, tuple(files)
        return self._placements.setdefault(key, Placement(*key))

    def _tensor(self, name: str, shape: tuple[int, ...], placement: Placement) -> Tensor | None:
        stored = {file.index.tensors[name][:2]: file for file in placement.files if file}
        if not stored:
            return None
        dtype, _ = next(iter(stored))
        expected = placement.layout.box(shape, 0).shape
        for (found_type, found), file in stored.items():
            if (found_type, found) != (dtype, expected):
                pair = f"{found_type.name} {list(found)}", f"{dtype.name} {list(expected)}"
                message = f"{file.path.name} holds {pair[0]}; expected {pair[1]}"
                raise replace(
                    self._mismatch(name, message).problem, actual=pair[0], expected=pair[1]
                ).error()
        return Tensor(name, dtype, shape, (placement,), bool(self.entries[name].get("layout")))

    def _add_unlisted(self) -> None:
        """Optimizer files also hold scalars, the same on every rank, that the metadata omits."""
        holders: dict[str, dict[int, WeightFile]] = {}
        for file, rank in self.rank_of.items():
            for name in file.index.tensors.keys() - self.entries.keys():
                holders.setdefault(name, {}).setdefault(rank, file)
        for name, files in sorted(holders.items()):
            ranks = sorted(files)
            dtype, shape, _ = files[ranks[0]].index.tensors[name]
            if any(file.index.tensors[name][:2] != (dtype, shape) for file in files.values()):
                problem = self._mismatch(name, "it is not listed, and its shape varies").problem
                self.problems.append(problem)
                continue
            layout = Layout.replicated(len(shape), len(ranks))
            placement = Placement(layout, ranks, [files[rank] for rank in ranks])
            self.tensors[name] = Tensor(name, dtype, shape, (placement,), has_layout=False)

    def _strategy(self) -> Strategy | None:
        """The layouts as a strategy, if each is on one pipeline stage's consecutive ranks."""
        laid_out = {t.name: t.placements[0] for t in self.tensors.values() if t.has_layout}
        placements = set(laid_out.values())
        width = min((len(placement.ranks) for placement in placements), default=0)
        if not width or any(
            p.ranks[0] % width or p.ranks != tuple(range(p.ranks[0], p.ranks[0] + width))
            for p in placements
        ):
            return None
        model_axes = _model_axes({placement.layout for placement in placements})
        stages: dict[int, Stage] = {}
        for name, placement in laid_out.items():
            layout = placement.layout
            first = layout.tensor_map[0] if layout.ndim else ()
            aliases = self.entries[name]["layout"].get("alias_name") or []
            if len(aliases) == len(layout.mesh.sizes) and all(map(_OWN_ALIAS.fullmatch, aliases)):
                kept = sum(not aliases[-1 - axis].startswith(OPTIMIZER_ALIAS) for axis in first)
            elif model_axes:
                kept = sum(_axis_key(layout, axis) in model_axes for axis in first[:1])
            else:
                kept = len(first)
                self.is_ambiguous |= layout.shards > 1
            number = placement.ranks[0] // width
            stages.setdefault(number, Stage(number, path=self.path)).parameters[name] = replace(
                _spec(layout, kept), tensor_shape=self.tensors[name].shape
            )
        return Strategy(self.path, dict(sorted(stages.items())))

    def _mismatch(self, name: str, message: str) -> ProblemError:
        hint = f"{METADATA} does not describe these files; copy the folder again"
        return Problem(message, self.path, name, hint=hint, fault=Fault.SHARD_MISMATCH).error()


def _model_axes(layouts: set[Layout]) -> set[tuple[int, int]]:
    """The axes that cannot be the optimizer's, which only ever comes last on dim 0."""
    return {
        _axis_key(layout, axis)
        for layout in layouts
        for dim, axes in enumerate(layout.tensor_map)
        for axis in (axes if dim else axes[:-1][:1])
    }


def _axis_key(layout: Layout, axis: int) -> tuple[int, int]:
    return layout.mesh.stride(axis), layout.mesh.size(axis)


@lru_cache(maxsize=256)
def _spec(layout: Layout, kept: int) -> LayoutSpec:
    return LayoutSpec.of(layout.with_optimizer_shards_split_off(kept))
