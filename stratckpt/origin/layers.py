"""A model's numbered layers, and which stages a strategy puts them on."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from stratckpt.core import names
from stratckpt.jobs.parallelism import Chunks
from stratckpt.models import Model
from stratckpt.strategy.model import Strategy

INPUT_SIDE = re.compile(r"embed|(^|\.)(wte|wpe|stem)\.")
OUTPUT_SIDE = re.compile(r"top_query|head|output_layer|^mtp\.")  # PanGu embeds its top query last.
_HEAD = re.compile(r"(^|\.)(output_layer|lm_head)\.weight")


@dataclass(frozen=True)
class Layers:
    positions: dict[str, int]
    """Each parameter of the main stack of layers, with its layer's position in the stack."""
    count: int

    @classmethod
    def of(cls, parameters: Iterable[str], model: Model | None) -> "Layers":
        split = {name: parts for name in parameters if (parts := names.split_layer(name))}
        stacks = Counter(head for head, _, _ in split.values() if not head.startswith("mtp."))
        main = f"{model.family.layer_prefix}." if model else None
        main = main if main in stacks else max(stacks, key=stacks.__getitem__, default=None)
        numbers = sorted({number for head, number, _ in split.values() if head == main})
        place = {number: position for position, number in enumerate(numbers)}
        positions = {name: place[n] for name, (head, n, _) in split.items() if head == main}
        return cls(positions, len(numbers))

    def chunks_in(self, strategy: Strategy) -> tuple[Chunks, bool]:
        """The layers of each chunk, and whether the second round runs back down the stages.

        The head on stage 0 shows that it does.
        """
        listed, pp = strategy.parameters, strategy.stage_count
        stage_of = {n: min(listed[name]) for name, n in self.positions.items() if name in listed}
        stages = [stage_of[layer] for layer in sorted(stage_of)]
        if not stages or len(stages) < self.count:
            return (), False
        peak = stages.index(max(stages))
        up, down = stages[: peak + 1], stages[peak + 1 :]
        is_v_shaped = up == sorted(up) and down == sorted(down, reverse=True)
        heads = [list(listed[name]) for name in listed if _HEAD.fullmatch(name)]
        if pp > 1 and is_v_shaped and heads == [[0]]:
            turn = peak + (stages.count(stages[peak]) + 1) // 2
            return tuple(_counts(part, pp) for part in (stages[:turn], stages[turn:])), True
        starts = [0, *(n for n in range(1, len(stages)) if stages[n] < stages[n - 1]), len(stages)]
        rounds = (stages[a:b] for a, b in pairwise(starts))
        return tuple(_counts(part, pp) for part in rounds), False


def _counts(stages: list[int], pp: int) -> tuple[int, ...]:
    held = Counter(stages)
    return tuple(held[stage] for stage in range(pp))
