"""The settings that a number of devices allows."""

from collections.abc import Iterator
from dataclasses import replace

from stratckpt.core.limits import MAX_DEVICES
from stratckpt.errors import StratckptError
from stratckpt.options import Degrees
from stratckpt.placing.derive import Deriver
from stratckpt.placing.request import requested
from stratckpt.results.degrees import Candidate


def candidates(deriver: Deriver, devices: int, fixed: Degrees) -> Iterator[Candidate]:
    """cp and the interleaving stay as they are where they can, as memory is not what sets them."""
    if not 1 <= devices <= MAX_DEVICES:
        raise StratckptError(f"devices is {devices}; expected 1 to {MAX_DEVICES}")
    old, layers = deriver.evidence.parallelism, deriver.inventory.layers.count
    cp = fixed.cp or max(n for n in _divisors(old.cp) if devices % n == 0)
    if devices % cp:
        raise StratckptError(f"--cp {cp} does not divide {devices} devices")
    experts = deriver.inventory.counts.experts or old.ep
    for pp in (n for n in _divisors(devices // cp) if n <= max(1, layers)):
        interleave = 1 if pp == 1 else min(fixed.interleave or old.interleave, layers // pp)
        for mp in _divisors(devices // cp // pp):
            dp = devices // cp // pp // mp
            width = dp * mp * (cp if old.trainer == "pynative" else 1)
            for ep in [fixed.ep] if fixed.ep else [n for n in _divisors(experts) if width % n == 0]:
                degrees = replace(fixed, dp=dp, cp=cp, mp=mp, ep=ep, pp=pp, interleave=interleave)
                new = requested(deriver.evidence, degrees, layers, None)
                try:
                    deriver.require_fit(new, counts_heads=True)
                    yield Candidate(new.setting, deriver.largest_rank(new), None)
                except StratckptError as error:
                    yield Candidate(new.setting, None, error.message)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, min(number, MAX_DEVICES) + 1) if number % n == 0]
