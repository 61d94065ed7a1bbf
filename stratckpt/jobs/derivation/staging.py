"""Dealing a model's parameters out to pipeline stages."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from stratckpt.core import names
from stratckpt.core.patterns import fold
from stratckpt.errors import StratckptError
from stratckpt.strategy.files import PIPELINE_LINKS, TABLE_LOOKUPS
from stratckpt.strategy.model import Strategy
from stratckpt.text import counted, some

_INPUT_SIDE = re.compile(r"embed|(^|\.)(wte|wpe|stem)\.")
_OUTPUT_SIDE = re.compile(r"top_query|head|output_layer")  # PanGu embeds its top query last.
_FIRST, _LAST = 0, -1


@dataclass(frozen=True)
class Staging:
    """The model's own parameters, not their optimizer state, and the strategies that place them."""

    parameters: Sequence[str]
    strategies: Sequence[Strategy]
    """The source first."""

    @cached_property
    def layers(self) -> dict[str, int]:
        """Each parameter of the largest stack of numbered layers, with its layer's position."""
        split = {name: parts for name in self.parameters if (parts := names.split_layer(name))}
        stacks = Counter(head for head, _, _ in split.values())
        main = max(stacks, key=stacks.__getitem__, default=None)
        numbers = sorted({number for head, number, _ in split.values() if head == main})
        position = {number: place for place, number in enumerate(numbers)}
        return {name: position[number] for name, (head, number, _) in split.items() if head == main}

    @property
    def layer_count(self) -> int:
        return max(self.layers.values(), default=-1) + 1

    def unchanged(self) -> dict[str, tuple[int, ...]]:
        listed = self.strategies[0].parameters
        return {name: tuple(listed.get(name) or [0]) for name in self.parameters}

    def layers_per_stage(self, stages: dict[str, tuple[int, ...]], count: int) -> tuple[int, ...]:
        held = Counter(
            stage for _, stage in {(n, stages[name][0]) for name, n in self.layers.items()}
        )
        return tuple(held[stage] for stage in range(count)) if held else ()

    def deal(
        self, count: int, layout: Sequence[int], notes: list[str]
    ) -> dict[str, tuple[int, ...]]:
        """Each parameter's stages. `layout` is the layers per stage, or empty for an even split."""
        if count == 1 and not layout:
            return dict.fromkeys(self.parameters, (0,))
        ends = list(accumulate(layout or self._even(count)))
        if ends[-1] != self.layer_count or min(layout, default=0) < 0:
            layers = counted(self.layer_count, "layer")
            raise StratckptError(f"--stage-layers adds up to {ends[-1]}; the model has {layers}")
        stages: dict[str, tuple[int, ...]] = {
            name: (next(stage for stage, end in enumerate(ends) if layer < end),)
            for name, layer in self.layers.items()
        }
        by_name: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name in self.parameters:
            if name not in stages:
                sides = self._shown_sides(name)
                if sides is None:
                    by_name[sides := self._sides_by_name(name)].append(name)
                stages[name] = tuple(sorted({side % count for side in sides}))
        for sides, placed in by_name.items():
            side = " and the ".join("last" if side == _LAST else "first" for side in sides)
            patterns = some(fold(placed, self.parameters))
            notes.append(f"{patterns}: in the {side} stage, going by name and use")
        if empty := set(range(count)).difference(*stages.values()):
            raise StratckptError(f"stage {min(empty)} would hold no parameters")
        return stages

    def _even(self, count: int) -> list[int]:
        if count > self.layer_count:
            raise StratckptError(
                f"{counted(self.layer_count, 'numbered layer')} cannot fill {count} stages",
                hint="pick a smaller --pp, or leave the ends without layers by --stage-layers",
            )
        held = Counter(layer * count // self.layer_count for layer in range(self.layer_count))
        return [held[stage] for stage in range(count)]

    def _shown_sides(self, name: str) -> tuple[int, ...] | None:
        """The ends of the pipeline that some strategy puts a parameter at."""
        for strategy in self.strategies:
            if len(strategy.stages) > 1 and (stages := strategy.parameters.get(name)):
                last = max(strategy.stages)
                if not stages.keys() <= {0, last}:
                    raise _unplaceable(name)
                return tuple(_LAST if stage else _FIRST for stage in stages)
        return None

    def _sides_by_name(self, name: str) -> tuple[int, ...]:
        users = self._users[name]
        looked_up = not users.isdisjoint(TABLE_LOOKUPS)
        if _OUTPUT_SIDE.search(name) and not (looked_up and "MatMul" in users):
            return (_LAST,)
        if looked_up or _INPUT_SIDE.search(name):
            return (_FIRST, _LAST) if looked_up and "MatMul" in users else (_FIRST,)
        if names.split_layer(name):
            raise _unplaceable(name)
        return (_LAST,)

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
