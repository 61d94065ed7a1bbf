"""The degrees that multiply to a number of devices, and how far each set is from a job's own."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import gcd, isqrt, log2

from stratckpt.jobs.parallelism import Parallelism
from stratckpt.options import Degrees
from stratckpt.placing.request import pipeline_of, staged

MAX_CP, MAX_INTERLEAVE = 8, 4
"""The search goes higher only for a job that is higher already."""
_COST_OF_DOUBLING = {"ep": 1.0, "interleave": 0.5, "pp": 1.25, "mp": 1.5, "cp": 2.0}
"""Roughly how much each changes a job's communication and activations. dp changes neither."""


@dataclass(frozen=True)
class Space:
    """The settings to search."""

    own: Parallelism
    fixed: Degrees
    layers: int
    """0 where the layers are unknown, which keeps the stages as they are."""
    experts: int | None
    may_grow: bool
    """Whether cp and the interleaving may go above the job's own."""
    tokens: int | None
    """A sequence's length, which cp must divide. If unknown, it is taken to be a power of two."""
    _dealt: dict[tuple[int, int], Parallelism] = field(default_factory=dict)

    def settings(self, devices: int, *, batch: int = 0, heads: int = 0) -> Iterator[Parallelism]:
        """Every setting whose dp divides `batch` and whose mp divides `heads`.

        Each has the job's own optimizer sharding.
        """
        fixed, is_pynative = self.fixed, self.own.trainer == "pynative"
        for pp, rounds in self._pipelines(devices):
            for cp in self._context_degrees(devices // pp):
                for mp in _among(fixed.mp, divisors(devices // pp // cp)):
                    dp = devices // pp // cp // mp
                    if fixed.dp not in (None, dp) or batch % dp or heads % mp:
                        continue
                    width = dp * mp * (cp if is_pynative else 1)
                    eps = (n for n in divisors(self.experts or self.own.ep) if width % n == 0)
                    for ep in [fixed.ep] if fixed.ep else eps:
                        yield replace(self._staged(pp, rounds), dp=dp, cp=cp, mp=mp, ep=ep)

    def other_shards(self, new: Parallelism) -> list[int]:
        """A few shard sizes to try, nearest first, where the job's leaves too much on a rank."""
        own = new.opt_shard
        if self.fixed.opt_shard or not isinstance(own, int):
            return []
        most = new.stage_devices if new.trainer == "graph" else new.dp
        leaner = (n for n in divisors(most)[1:] if n > own or (most % own and own < most))
        by_distance = sorted(leaner, key=lambda n: abs(log2(n / own)))
        return list(dict.fromkeys(by_distance[:2] + by_distance[-1:]))

    def distance(self, new: Parallelism) -> tuple[float, ...]:
        """A sort key: how far `new` is from the job's own degrees.

        In a tie, the setting that leaves a rank the smaller share of the model comes first.
        """
        own, cost = self.own, 0.0
        for name, weight in _COST_OF_DOUBLING.items():
            cost += weight * abs(log2(getattr(new, name) / getattr(own, name)))
        return round(cost, 6), -new.mp * new.pp, -new.ep, new.cp, new.interleave, new.mp

    def _pipelines(self, devices: int) -> list[tuple[int, int]]:
        """Each pp and interleaving that leaves every chunk a layer, and the job's own."""
        own, fixed = self.own, self.fixed
        if fixed.stage_layers or fixed.offset is not None:
            return [shape for shape in [pipeline_of(own, fixed)] if devices % shape[0] == 0]
        most = max(own.interleave, MAX_INTERLEAVE if self.may_grow else 1)
        return [
            (pp, rounds)
            for pp in _among(fixed.pp, divisors(devices))
            for rounds in ([fixed.interleave] if fixed.interleave else range(1, most + 1))
            if pp > 1 or rounds == 1
            if pp * rounds <= max(self.layers, 1) or (pp, rounds) == (own.pp, own.interleave)
        ]

    def _staged(self, pp: int, rounds: int) -> Parallelism:
        if (pp, rounds) not in self._dealt:
            own, fixed = self.own, self.fixed
            own = replace(own, opt_shard=fixed.opt_shard or own.opt_shard)
            if fixed.opt_threshold_kib is not None:
                own = replace(own, opt_threshold_kib=fixed.opt_threshold_kib)
            self._dealt[pp, rounds] = staged(own, pp, rounds, fixed, self.layers)
        return self._dealt[pp, rounds]

    def _context_degrees(self, devices: int) -> list[int]:
        if self.fixed.cp:
            return _among(self.fixed.cp, divisors(devices))
        most = max(self.own.cp, MAX_CP if self.may_grow else 1)
        tokens = self.tokens or self.own.cp * MAX_CP
        return [n for n in divisors(gcd(devices, tokens)) if n <= most]


@lru_cache(maxsize=256)
def divisors(number: int) -> list[int]:
    """
    >>> divisors(12)
    [1, 2, 3, 4, 6, 12]
    """
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _among(fixed: int | None, allowed: list[int]) -> list[int]:
    return [n for n in allowed if fixed in (None, n)]
