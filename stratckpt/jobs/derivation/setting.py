"""Reading a job's degrees off its layouts."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from stratckpt.results import Setting
from stratckpt.strategy.model import Strategy
from stratckpt.strategy.spec import ALL_REPLICAS

Sharding = Literal["full", "off"] | int


@dataclass(frozen=True)
class Split:
    """One stage's ranks, as data-parallel times model-parallel."""

    dp: int
    mp: int

    @classmethod
    def of(cls, strategy: Strategy) -> "Split":
        """Model parallelism is what cuts the weights, and the rest are replicas of those."""
        votes: Counter[int] = Counter()
        for layout, count in Counter(spec.layout for _, _, spec in strategy.entries()).items():
            layout = layout.squeezed()
            if axes := [axis for axes in layout.tensor_map for axis in axes]:
                # Of several axes, such as experts' and the model's, the model's is the fastest.
                votes[layout.mesh.size(min(axes))] += count
        mp = max(votes, key=lambda size: (votes[size], -size), default=1)
        return cls(strategy.stage_devices // mp, mp)

    @property
    def devices(self) -> int:
        return self.dp * self.mp


def sharding_of(strategy: Strategy) -> Sharding:
    """A size is recorded capped at each parameter's replicas, so the setting is the largest."""
    sizes = {s.shard_size for _, _, s in strategy.entries() if s.layout.optimizer_shards > 1}
    return "off" if not sizes else "full" if ALL_REPLICAS in sizes else max(sizes)


def setting_of(strategy: Strategy) -> Setting:
    split = Split.of(strategy)
    return Setting(split.dp, split.mp, strategy.stage_count, sharding_of(strategy))
