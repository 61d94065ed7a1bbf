"""A LoRA job's save of its trainable tensors, which shares the strategy of its full saves."""

from collections.abc import Iterable
from dataclasses import replace

from stratckpt.models.adapters import Factor
from stratckpt.strategy.model import Strategy
from stratckpt.weights.index import WeightFile


def without_frozen(strategy: Strategy, files: Iterable[WeightFile]) -> Strategy:
    """The strategy, less the base weights if `files` hold adapters and none that those adapt."""
    tables = {id(file.index.tensors): file.index.tensors for file in files}.values()
    stored = {name for table in tables for name in table}
    bases = {factor.base for factor in map(Factor.named, stored) if factor}
    if not bases or bases & stored:
        return strategy
    stages = {
        number: replace(
            stage,
            parameters={
                n: x for n, x in stage.parameters.items() if n in stored or Factor.named(n)
            },
        )
        for number, stage in strategy.stages.items()
    }
    return replace(strategy, stages=stages)
