"""The static memory of a setting: the weights, gradients and optimizer state of its fullest rank.

A search asks this of thousands of settings. So each kind of parameter is cut once for each mesh,
and dealt out once for each pipeline.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from operator import mul
from typing import NamedTuple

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
        """Whether the optimizer's state counts: not if it is on the host, or of unknown size."""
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


class _Share(NamedTuple):
    """One rank's bytes for one parameter."""

    weight: int
    gradient: int
    accumulated: int
    """The gradient, where a step has several micro-batches."""
    state: int


class _Pipeline(NamedTuple):
    stages: list[list[int]]
    """For each distinct stage, how many parameters it has of each kind."""
    guesses: dict[str, str]


class _Cuts(NamedTuple):
    shares: list[_Share] | None
    """A share for each kind. None where a shape is unknown."""
    guesses: dict[str, str]


@dataclass
class Sizer:
    """Works out the static memory of any number of settings of one model."""

    deriver: Deriver
    training: Training
    _cuts: dict[object, _Cuts | StratckptError] = field(default_factory=dict)
    _dense_shares: dict[object, dict[Kind, _Share]] = field(default_factory=dict)
    _pipelines: dict[object, _Pipeline] = field(default_factory=dict)

    def memory(self, new: Parallelism, *, accumulates: bool) -> Memory | None:
        """The fullest rank's memory. None if a shape is unknown. Raises as `Deriver.derive` does.

        `accumulates` is whether a step has several micro-batches.
        """
        self.deriver.require_fit(new)
        shares, stages = self._cut(new).shares, self._deal(new).stages
        if shares is None:
            return None
        weights, gradients, accumulated, states = zip(*shares, strict=True)
        parts = weights, accumulated if accumulates or new.pp > 1 else gradients, states
        totals = list(map(sum, zip(*parts, strict=True)))
        fullest = max(stages, key=lambda counts: sum(map(mul, totals, counts)))
        return Memory(*(sum(map(mul, part, fullest)) for part in parts))

    def guesses(self, new: Parallelism) -> dict[str, str]:
        """What a derivation of this setting would have to guess."""
        return self._deal(new).guesses | self._cut(new).guesses

    def _cut(self, new: Parallelism) -> _Cuts:
        # cp only adds replicas, but for a legacy embedding and the pynative trainer's groups.
        is_cp_apart = self.deriver.inventory.is_legacy or new.trainer == "pynative"
        dense_mesh = new.replicas, is_cp_apart and new.cp, new.mp, new.pp > 1
        dense_key = *dense_mesh, new.opt_shard, new.dense_shards
        if (key := (dense_key, new.ep)) not in self._cuts:
            try:
                self._cuts[key] = self._cut_all(new, self._dense_shares.setdefault(dense_key, {}))
            except StratckptError as error:
                self._cuts[key] = error
        if isinstance(cuts := self._cuts[key], StratckptError):
            raise cuts.with_traceback(None)
        return cuts

    def _cut_all(self, new: Parallelism, dense: dict[Kind, _Share]) -> _Cuts:
        """Each kind's share of a rank. `dense` remembers those that are the same for every ep."""
        cutting, kinds = self.deriver.cutting(new), self.deriver.inventory.kinds
        shares = []
        for kind in kinds:
            if not (share := dense.get(kind)):
                spec = cutting.cut(kind).spec
                share = self._share(kind, spec.layout if spec else Layout.replicated(0), new)
                if kind.role and not (kind.role.is_routed or kind.role.on_expert_mesh):
                    dense[kind] = share
            shares.append(share)
        is_sized = all(kind.nbytes is not None for kind in kinds)
        return _Cuts(shares if is_sized else None, cutting.guesses())

    def _share(self, kind: Kind, layout: Layout, new: Parallelism) -> _Share:
        elements = prod(kind.shape or ())
        if not elements or not kind.nbytes or self.training.offloads_all:
            return _Share(0, 0, 0, 0)
        width = kind.nbytes // elements
        if rows := layout.row_blocks:
            elements = elements * max(rows) * len(rows) // sum(rows)
        shard, is_graph = elements // layout.shards, new.trainer == "graph"
        if kind not in self._trained:
            return _Share(shard * width, 0, 0, 0)
        gradient = accumulated = shard * (width if is_graph else _FLOAT32)
        if is_graph and not self.training.shards_accumulators:
            accumulated *= layout.optimizer_shards
        state = shard * self.training.state_bytes(kind, width, is_graph=is_graph)
        return _Share(shard * width, gradient, accumulated, state)

    @cached_property
    def _trained(self) -> set[Kind]:
        """The kinds that are not frozen. A source with optimizer state has it for just those."""
        inventory = self.deriver.inventory
        trainable = {
            kind
            for kind in inventory.kinds
            if not kind.role or (kind.role.is_trained and not kind.role.is_frozen)
        }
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
            kinds = self.deriver.inventory.kinds
            held = [[0] * len(kinds) for _ in range(new.pp)]
            for number, kind in enumerate(kinds):
                for stage in (stage for name in kind.names for stage in stages_of[name]):
                    held[stage][number] += 1
            distinct = sorted(set(map(tuple, held)))
            self._pipelines[key] = _Pipeline(list(map(list, distinct)), notes.guesses)
        return self._pipelines[key]
