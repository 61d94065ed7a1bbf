"""The static memory of a setting: the weights, gradients and optimizer state of its fullest rank.

A search asks this of thousands of settings. So each kind of parameter is cut once for each mesh,
and dealt out once for each pipeline.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

from stratckpt.core import names
from stratckpt.core.layout import Layout
from stratckpt.errors import StratckptError
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.placing.derive import Deriver
from stratckpt.placing.inventory import Kind
from stratckpt.placing.notes import Notes
from stratckpt.results.degrees import Memory

_FLOAT32 = 4
_GRAPH_SLOTS = {
    "AdamW": (2, 0),
    "PmaAdamW": (3, 0),
    "FP32StateAdamWeightDecay": (2, 0),
    "AdamWeightDecay": (0, 2),
    "Adam": (0, 2),
    "Lamb": (0, 2),
    "Came": (0, 1),
    "Momentum": (0, 1),
    "SGD": (0, 1),
}
"""How many tensors each keeps for a weight: in float32, and in the weight's own type."""


@dataclass(frozen=True, kw_only=True)
class Training:
    """What decides how much a trainer keeps beside each weight."""

    optimizer: str = "AdamW"
    amsgrad: bool = False
    offloads_state: bool = False
    offloads_all: bool = False
    shards_accumulators: bool = False
    """Whether the graph trainer's accumulated gradients follow the optimizer's shards."""

    @property
    def counts_state(self) -> bool:
        """False where the optimizer's state is on the host, or its size is unknown."""
        is_known = self.optimizer in (*_GRAPH_SLOTS, "Muon")
        return is_known and not (self.offloads_state or self.offloads_all)

    def state_bytes(self, kind: Kind, weight_bytes: int, *, is_graph: bool) -> int:
        """The optimizer's bytes for each element of a weight."""
        if not self.counts_state:
            return 0
        if self.optimizer == "Muon":  # It leaves vectors, the embedding and the head to Adam.
            is_matrix = len(kind.shape or ()) in (2, 3)
            wide, own = 0, 1 if is_matrix and not (kind.role and kind.role.is_vocabulary) else 2
        else:
            wide, own = _GRAPH_SLOTS[self.optimizer]
        if is_graph:
            return (wide + self.amsgrad) * _FLOAT32 + own * weight_bytes
        has_master_copy = weight_bytes < _FLOAT32
        return (wide + own + self.amsgrad + has_master_copy) * _FLOAT32


@dataclass(frozen=True)
class _Pipeline:
    stages: list[dict[int, int]]
    """For each distinct stage, how many it holds of each kind, by the kind's number."""
    guesses: dict[str, str]


@dataclass(frozen=True)
class _Cuts:
    sizes: list[tuple[int, int, int, int]] | None
    """For each kind, one rank's bytes of weight, gradient, accumulated gradient and state."""
    guesses: dict[str, str]


@dataclass
class Sizer:
    deriver: Deriver
    training: Training
    _cuts: dict[object, _Cuts | StratckptError] = field(default_factory=dict)
    _pipelines: dict[object, _Pipeline] = field(default_factory=dict)

    def memory(self, new: Parallelism, *, accumulates: bool) -> Memory | None:
        """None where a shape is unknown. Raises as `Deriver.derive` does.

        `accumulates` is whether a step has several micro-batches.
        """
        self.deriver.require_fit(new)
        sizes, stages = self._cut(new).sizes, self._deal(new).stages
        if sizes is None:
            return None
        gradient = 2 if accumulates or new.pp > 1 else 1
        held = (
            [sum(sizes[kind][part] * n for kind, n in stage.items()) for part in (0, gradient, 3)]
            for stage in stages
        )
        return Memory(*max(held, key=sum))

    def guesses(self, new: Parallelism) -> dict[str, str]:
        """What a derivation of this setting would have to guess."""
        return self._deal(new).guesses | self._cut(new).guesses

    def _cut(self, new: Parallelism) -> _Cuts:
        # cp only adds replicas, but for a legacy embedding and the pynative trainer's groups.
        is_cp_apart = self.deriver.inventory.is_legacy or new.trainer == "pynative"
        mesh = new.replicas, is_cp_apart and new.cp, new.mp, new.ep, new.pp > 1
        key = mesh, new.opt_shard, new.dense_shards
        if key not in self._cuts:
            try:
                self._cuts[key] = self._cut_all(new)
            except StratckptError as error:
                self._cuts[key] = error
        if isinstance(cuts := self._cuts[key], StratckptError):
            raise cuts.with_traceback(None)
        return cuts

    def _cut_all(self, new: Parallelism) -> _Cuts:
        cutting, kinds = self.deriver.cutting(new), self.deriver.inventory.kinds
        specs = [cutting.cut(kind).spec for kind in kinds]
        sizes = None
        if all(kind.nbytes is not None for kind in kinds):
            layouts = (spec.layout if spec else Layout.replicated(0) for spec in specs)
            sizes = [self._sizes(k, layout, new) for k, layout in zip(kinds, layouts, strict=True)]
        return _Cuts(sizes, cutting.notes().guesses)

    def _sizes(self, kind: Kind, layout: Layout, new: Parallelism) -> tuple[int, int, int, int]:
        elements = prod(kind.shape or ())
        if not elements or not kind.nbytes or self.training.offloads_all:
            return 0, 0, 0, 0
        width = kind.nbytes // elements
        if rows := layout.row_blocks:
            elements = elements * max(rows) * len(rows) // sum(rows)
        shard, is_graph = elements // layout.shards, new.trainer == "graph"
        if kind not in self._trained:
            return shard * width, 0, 0, 0
        gradient = accumulated = shard * (width if is_graph else _FLOAT32)
        if is_graph and not self.training.shards_accumulators:
            accumulated *= layout.optimizer_shards
        state = shard * self.training.state_bytes(kind, width, is_graph=is_graph)
        return shard * width, gradient, accumulated, state

    @cached_property
    def _trained(self) -> set[Kind]:
        """The kinds that are not frozen. A source with optimizer state has it for just those."""
        inventory = self.deriver.inventory
        trainable = {kind for kind in inventory.kinds if not kind.role or kind.role.is_trained}
        with_state = {
            kind
            for kind in trainable
            if not all(map(names.is_accumulator, inventory.states[kind.names[0]]))
        }
        return with_state or trainable

    def _deal(self, new: Parallelism) -> _Pipeline:
        key = new.pp, new.chunks, new.folds_back
        if key not in self._pipelines:
            notes = Notes()
            stages_of = self.deriver.staging.deal(replace(new, dp=1, cp=1, mp=1, ep=1), notes)
            held: list[Counter[int]] = [Counter() for _ in range(new.pp)]
            for number, kind in enumerate(self.deriver.inventory.kinds):
                for stage in (stage for name in kind.names for stage in stages_of[name]):
                    held[stage][number] += 1
            distinct = {tuple(stage.items()) for stage in held}
            self._pipelines[key] = _Pipeline(list(map(dict, sorted(distinct))), notes.guesses)
        return self._pipelines[key]
