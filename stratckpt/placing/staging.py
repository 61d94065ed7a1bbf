"""Dealing a model's parameters out to pipeline stages."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from stratckpt.core import names
from stratckpt.core.patterns import fold
from stratckpt.errors import StratckptError
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.models import Weight
from stratckpt.origin.layers import INPUT_SIDE, OUTPUT_SIDE, Layers
from stratckpt.placing.notes import Notes
from stratckpt.strategy.files import PIPELINE_LINKS, TABLE_LOOKUPS
from stratckpt.strategy.model import Strategy
from stratckpt.text import some

StagesByName = dict[str, tuple[int, ...]]
"""Each parameter's stages. A tied one has two."""
_FIRST, _LAST, _LAST_LAYER = "first", "last", "last layer"
_FINAL_NORM = re.compile(r"final|norm_out|(^|\.)(ln_f|(layer_?|rms_?)?norm(_f)?)\.")


@dataclass(frozen=True)
class Staging:
    roles: Mapping[str, Weight | None]
    """The model's own parameters, not their optimizer state."""
    layers: Layers
    old: Parallelism
    strategies: Sequence[Strategy]
    """The source's strategy comes first."""

    def deal(self, new: Parallelism, notes: Notes) -> StagesByName:
        """Place each parameter: by its layer, its role, a strategy with stages, or its name."""
        if new.pp == 1:
            return dict.fromkeys(self.roles, (0,))
        of_layer = new.layer_stages
        is_kept = new.is_staged_like(self.old) and new.folds_back == self.old.folds_back
        is_graph = new.trainer == "graph"
        ends = {
            _FIRST: 0,
            _LAST: new.output_stage,
            _LAST_LAYER: of_layer[-1] if is_graph and of_layer else new.output_stage,
        }
        # The pynative trainer's last stage embeds again, for its MTP layers.
        embeds_twice = not is_graph and any(name.startswith("mtp.") for name in self.roles)
        listed = self.strategies[0].parameters
        stages: StagesByName = {}
        by_name: dict[tuple[tuple[str, ...], bool], list[str]] = defaultdict(list)
        for name, role in self.roles.items():
            places: tuple[str, ...] | None
            if is_kept and name in listed:
                stages[name] = tuple(listed[name])
                continue
            if (layer := self.layers.positions.get(name)) is not None:
                stages[name] = (of_layer[layer],)
                continue
            if role and role.stage != "layer":
                is_shared = embeds_twice or (len(listed.get(name, ())) > 1 and self._is_graph)
                places = (_FIRST, _LAST) if role.stage == _FIRST and is_shared else (role.stage,)
            elif (places := self._shown_places(name)) is None:
                places = self._places_by_name(name)
                is_sure = self._is_sure(name, places, ends[_LAST] == ends[_LAST_LAYER])
                by_name[places, is_sure].append(name)
            stages[name] = tuple(sorted({ends[place] for place in places}))
        for (places, is_sure), placed in by_name.items():
            patterns, where = some(fold(placed, list(self.roles))), " and the ".join(places)
            if is_sure:
                notes.remark(f"{patterns}: in the {where} stage, going by name and use")
            else:
                notes.guess(
                    f"nothing shows that {patterns} belongs in the {where} stage alone",
                    "give --like STRATEGY, one of this model with stages",
                )
        empty = set(range(new.pp)).difference(*stages.values())
        # A tied MCore head has no weight of its own, so the last stage may compute with none.
        if empty := empty - ({new.pp - 1} if is_graph and all(self.roles.values()) else set()):
            raise StratckptError(f"stage {min(empty)} would hold no parameters")
        return stages

    @property
    def _is_graph(self) -> bool:
        return self.old.trainer == "graph"

    def _shown_places(self, name: str) -> tuple[str, ...] | None:
        """The ends of the pipeline that some strategy puts a parameter at."""
        for strategy in self.strategies:
            if len(strategy.stages) > 1 and (stages := strategy.parameters.get(name)):
                last = max(strategy.stages)
                if strategy is self.strategies[0] and self.old.interleave > 1:
                    is_at_an_end = INPUT_SIDE.search(name) or OUTPUT_SIDE.search(name)
                    if not is_at_an_end and list(stages) == list(self.old.layer_stages[-1:]):
                        return (_LAST_LAYER,)
                    if self.old.folds_back:  # Both ends are on stage 0.
                        return None
                if not stages.keys() <= {0, last}:
                    raise _unplaceable(name)
                return tuple(_LAST if stage else _FIRST for stage in stages)
        return None

    def _places_by_name(self, name: str) -> tuple[str, ...]:
        """The ends of the pipeline that a parameter's name and operators point to."""
        users = self._users[name]
        looked_up = not users.isdisjoint(TABLE_LOOKUPS)
        if OUTPUT_SIDE.search(name) and not (looked_up and "MatMul" in users):
            return (_LAST,)
        if looked_up or INPUT_SIDE.search(name):
            return (_FIRST, _LAST) if looked_up and "MatMul" in users else (_FIRST,)
        if names.split_layer(name):
            raise _unplaceable(name)
        return (_LAST,)

    def _is_sure(self, name: str, places: tuple[str, ...], ends_with_a_layer: bool) -> bool:
        """Whether a parameter's name and operators leave it only these places."""
        if names.is_per_rank(name) or OUTPUT_SIDE.search(name) or len(places) > 1:
            return True
        if places == (_FIRST,):  # Without a head or operators to show it, the table may be tied.
            return bool(self._users[name]) or any(map(OUTPUT_SIDE.search, self.roles))
        return ends_with_a_layer and bool(_FINAL_NORM.search(name))

    @cached_property
    def _users(self) -> dict[str, set[str]]:
        users: dict[str, set[str]] = defaultdict(set)
        for strategy in self.strategies:
            for operator in strategy.operators():
                if operator.primitive not in PIPELINE_LINKS:
                    users[operator.parameter].add(operator.primitive)
        return users


def _unplaceable(name: str) -> StratckptError:
    return StratckptError(
        f"{name} is neither in the main stack of layers nor at an end, so its stage is unknown",
        hint="keep the source's stages, or give the compiler's strategy with --to",
    )
