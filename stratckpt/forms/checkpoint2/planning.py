"""Planning a Checkpoint 2.0 folder: which tensors are listed, and which files hold them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import compress
from math import prod

import orjson

from stratckpt.checkpoint.counters import COUNTERS, GLOBAL_STEP
from stratckpt.checkpoint.model import Tensor
from stratckpt.core import names
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import LayoutError
from stratckpt.errors import StratckptError
from stratckpt.forms.checkpoint2 import files
from stratckpt.forms.checkpoint2.common import common_for
from stratckpt.forms.checkpoint2.encoding import Listed, Listing, encode_metadata
from stratckpt.forms.checkpoint2.layouts import MODEL_ALIAS, OPTIMIZER_ALIAS
from stratckpt.forms.form import Request
from stratckpt.forms.resuming import side_documents
from stratckpt.forms.saves import WEIGHTS_FOLDER
from stratckpt.planning.documents import Document
from stratckpt.planning.plan import Contents, Entry, OutputFile, Plan, Task, contents_for
from stratckpt.strategy.model import LayoutLookup

_MODEL, _OPTIMIZER = "model", "opt"
# A loader would put a listed learning rate over the one in the new job's YAML.
_LEARNING_RATE = re.compile(r"(optimizer\.)?learning_rate(_group_[0-9]+)?")


class Planner:
    def __init__(self, request: Request) -> None:
        self._source = request.source
        self._side_documents = side_documents(request)
        self._entries = request.assignment.entries
        self._target = target = request.assignment.strategy
        self._deduplicate = request.remove_redundancy
        self._lookup = LayoutLookup(target, self._source.names | target.parameters.keys())

    def plan(self) -> Plan:
        common = common_for(self._source)
        iteration = common[GLOBAL_STEP] or common["step_num"] or 0
        folder = f"{WEIGHTS_FOLDER}/{files.iteration_name(iteration)}"
        listed = list(self._listed())
        contents = {
            rank: by_kind for stage in self._entries for rank, by_kind in self._files(stage, listed)
        }
        file_names = {}
        for kind in (_MODEL, _OPTIMIZER):
            writers = [rank for rank, by_kind in contents.items() if kind in by_kind]
            if not self._deduplicate:  # Every rank counts, even one that holds nothing.
                writers = list(range(self._target.devices))
            for index, rank in enumerate(writers):
                name = f"{self._source.prefix}-{kind}-{index:07d}-{len(writers):07d}.safetensors"
                file_names[kind, rank] = name
        tasks = []
        for rank, by_kind in contents.items():
            stage, local_rank = divmod(rank, self._target.stage_devices)
            own = (
                OutputFile(f"{folder}/{file_names[kind, rank]}", held, local_rank)
                for kind, held in by_kind.items()
            )
            tasks.append(Task(rank, tuple(own), stage=stage))
        metadata = encode_metadata(
            listed, file_names, deduplicate=self._deduplicate, is_pynative=self._target.names_axes
        )
        opening: dict[str, Document] = {
            f"{folder}/{files.METADATA}": metadata,
            f"{folder}/{files.COMMON}": orjson.dumps(common, option=orjson.OPT_INDENT_2),
            **self._side_files(folder),
        }
        return Plan(tasks, opening, {f"{WEIGHTS_FOLDER}/{files.LATEST}": str(iteration).encode()})

    def _listed(self) -> Iterator[Listed]:
        """Each tensor that a loader is to get. It never gets one that is not listed."""
        by_name: dict[str, dict[int, Entry]] = defaultdict(dict)
        for stage, entries in self._entries.items():
            for entry in entries:
                if not self._is_unlisted(entry.tensor):
                    by_name[entry.tensor.name][stage] = entry
        shared: dict[Listing, Listing] = {}
        for by_stage in by_name.values():
            tensor, layout = next(iter(by_stage.values()))
            stages = [stage for stage, entry in by_stage.items() if entry.layout == layout]
            listing = self._listing(tensor, layout, stages)
            yield Listed(tensor, shared.setdefault(listing, listing))

    def _is_unlisted(self, tensor: Tensor) -> bool:
        """Whether a resume takes it from common.json or the YAML, and not from a file."""
        if tensor.name == GLOBAL_STEP:
            return not self._target.names_axes and GLOBAL_STEP not in self._source.extras
        is_setting = tensor.name in COUNTERS or _LEARNING_RATE.fullmatch(tensor.name) is not None
        return is_setting and tensor.is_scalar

    def _listing(self, tensor: Tensor, layout: Layout, stages: Sequence[int]) -> Listing:
        spec = self._lookup.specs(tensor.name).get(stages[0])
        aliases: tuple[str, ...] | None
        if spec and spec.axis_names and layout.optimizer_shards == 1:
            aliases = spec.axis_names
        elif not spec and (tensor.is_scalar or self._target.names_axes):
            aliases = None
            stages = self._stages_of_modules.get(tensor.name.rpartition(".")[0], stages)
        else:
            try:
                layout, aliases = _with_own_aliases(layout)
            except LayoutError as error:
                raise StratckptError(
                    f"{tensor.name}: Checkpoint 2.0 cannot describe its layout, as {error.message}",
                    hint="pick another target; MindFormers reshards this format as it loads it",
                ) from None
            stages = stages[:1]  # The graph trainer saves a shared tensor from its first stage.
        return Listing(layout, aliases, tuple(map(self._target.ranks, stages)), self._kind(tensor))

    def _kind(self, tensor: Tensor) -> str:
        if tensor.name == GLOBAL_STEP:
            return _OPTIMIZER if self._source.has_optimizer_state else _MODEL
        return _OPTIMIZER if names.is_optimizer_state(tensor.name, self._source.names) else _MODEL

    @cached_property
    def _stages_of_modules(self) -> dict[str, list[int]]:
        """For each dotted start of a parameter's name, the stages that have such a parameter."""
        stages: dict[str, dict[int, None]] = defaultdict(dict)
        for stage, name, _ in self._target.entries():
            while name := name.rpartition(".")[0]:
                stages[name][stage.number] = None
        return {module: list(numbers) for module, numbers in stages.items()}

    def _files(
        self, stage: int, listed: Sequence[Listed]
    ) -> Iterator[tuple[int, dict[str, Contents]]]:
        """The contents of each rank's files by kind, for the ranks of a stage that write any."""
        ranks = self._target.ranks(stage)
        entries = {entry.tensor.name: entry for entry in self._entries[stage]}
        by_listing: dict[Listing, list[Entry]] = defaultdict(list)
        for tensor, listing in listed:
            if ranks in (listing.stages[:1] if self._deduplicate else listing.stages):
                by_listing[listing].append(entries[tensor.name])
        # The pynative trainer's files hold only what is listed.
        is_bare = self._target.names_axes
        unlisted = [
            entry
            for entry in entries.values()
            if self._is_unlisted(entry.tensor) and not (is_bare and entry.tensor.name in COUNTERS)
        ]
        shared: dict[tuple[bool, ...], dict[str, Contents]] = {}
        layouts = [listing.layout for listing in by_listing]
        for local, rank in enumerate(ranks):
            saves = tuple(
                not self._deduplicate or layout.holders[layout.shard_of_rank[local]][0] == local
                for layout in layouts
            )
            if saves not in shared:
                by_kind: dict[str, list[Entry]] = defaultdict(list)
                for listing in compress(by_listing, saves):
                    by_kind[listing.kind] += by_listing[listing]
                if by_kind:
                    by_kind[_OPTIMIZER if _OPTIMIZER in by_kind else _MODEL] += unlisted
                shared[saves] = {
                    kind: contents_for(self._source, "safetensors", held)
                    for kind, held in sorted(by_kind.items())
                }
            if shared[saves]:
                yield rank, shared[saves]

    def _side_files(self, folder: str) -> dict[str, bytes]:
        documents = {f"{folder}/{name}": data for name, data in self._side_documents.items()}
        if (manifest := documents.get(f"{folder}/{files.ADAPTER_MANIFEST}")) is not None:
            documents[f"{WEIGHTS_FOLDER}/{files.ADAPTER_MANIFEST}"] = manifest
        return documents


@lru_cache(maxsize=256)
def _with_own_aliases(layout: Layout) -> tuple[Layout, tuple[str, ...]]:
    """A layout with its optimizer shards as mesh axes, and names that tell those apart."""
    if len(set(layout.row_blocks)) > 1:
        raise LayoutError("its slices are not all of one size")
    nested = layout.with_optimizer_shards_nested()
    first = nested.tensor_map[0] if nested.ndim else ()
    optimizer_axes = {
        axis
        for place, axis in enumerate(first)
        if prod(map(nested.mesh.size, first[:place])) >= layout.mesh_cuts[0]
    }
    return nested, tuple(
        f"{OPTIMIZER_ALIAS if axis in optimizer_axes else MODEL_ALIAS}{axis}"
        for axis in nested.mesh.axes
    )
