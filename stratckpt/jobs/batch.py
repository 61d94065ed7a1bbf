"""A job's global batch, and dealing it out again when the degrees change."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd

from stratckpt.jobs import keys
from stratckpt.jobs.config import Config
from stratckpt.jobs.degrees import KeySetting, is_parallel
from stratckpt.jobs.parallelism import Parallelism


@dataclass(frozen=True)
class GlobalBatch:
    """The samples of one step, as factors."""

    dp: int
    micro_size: int = 1
    """The samples that one replica takes at a time."""
    micro_count: int = 1
    """Micro-batches in a pipeline, or else steps of gradient accumulation."""
    copies: int = 1
    """The graph trainer's `micro_batch_interleave_num`."""

    @property
    def size(self) -> int:
        return self.dp * self.micro_size * self.micro_count * self.copies

    def dealt(self, size: int, new: Parallelism, also_divides: int = 0) -> "GlobalBatch | None":
        """A batch of exactly `size` under other degrees, or None if they allow none.

        Micro-batches do not grow, as they might not fit in memory. dp × their size divides
        `also_divides` too, as far as dp itself does.

        >>> GlobalBatch(8, 2, 3).dealt(48, Parallelism(dp=16))
        GlobalBatch(dp=16, micro_size=1, micro_count=3, copies=1)
        >>> GlobalBatch(8, 2, 2).dealt(32, Parallelism(dp=6)) is None
        True
        """
        if new.trainer == "graph" and new.devices == 1:  # Only a parallel job accumulates.
            return GlobalBatch(1, size)
        fewest, copies = fewest_micro_batches(new), self.copies
        if size % (new.dp * copies) or size < new.dp * copies * fewest:
            copies = 1
        share, left_over = divmod(size, new.dp * copies)
        if left_over or share < fewest:
            return None
        room = gcd(share, also_divides // new.dp) if also_divides % new.dp == 0 else share
        largest = min(self.micro_size, share // fewest)
        micro_size = next(n for n in range(largest, 0, -1) if room % n == 0)
        return GlobalBatch(new.dp, micro_size, share // micro_size, copies)


def fewest_micro_batches(degrees: Parallelism) -> int:
    return degrees.pp * (2 if degrees.folds_back else 1) if degrees.trainer == "graph" else 1


def nearest_sizes(size: int, degrees: Parallelism) -> list[int]:
    """The batches next to `size` that the degrees allow, the nearer first.

    >>> nearest_sizes(32, Parallelism(dp=6)), nearest_sizes(8, Parallelism(dp=8, pp=2))
    ([30, 36], [16])
    """
    shares = size // degrees.dp, -(-size // degrees.dp)
    sizes = {degrees.dp * max(share, fewest_micro_batches(degrees)) for share in shares}
    return sorted(sizes, key=lambda near: (abs(near - size), near))


def read_batch(config: Config, degrees: Parallelism) -> GlobalBatch:
    """The batch as the trainer forms it from the job's keys."""
    micro_size = config.count(keys.KEYS[degrees.trainer]["micro_size"])
    if degrees.trainer == "pynative":
        count = config.count(keys.GLOBAL_BATCH) // degrees.dp // micro_size
        return GlobalBatch(degrees.dp, micro_size, count)
    count = config.count(keys.MICRO_BATCHES if degrees.pp > 1 else keys.ACCUMULATION)
    copies = config.count(keys.BATCH_COPIES)
    if not is_parallel(config, degrees):
        count = copies = 1
    return GlobalBatch(degrees.dp, micro_size, count, copies)


def read_ramp(config: Config) -> range | None:
    """The batches that a pynative job goes through, up to `global_batch_size`, if it has a ramp."""
    ramp = config.get(keys.BATCH_RAMP)
    if ramp is None:
        return None
    is_triple = isinstance(ramp, list) and [type(item) for item in ramp] == [int] * 3
    if not is_triple or min(ramp[:2]) < 1 or ramp[2] < 0:
        raise config.bad_value(keys.BATCH_RAMP, "[first batch, increment, samples]")
    return range(ramp[0], config.count(keys.GLOBAL_BATCH) + 1, ramp[1])


def batch_settings(batch: GlobalBatch, new: Parallelism) -> Iterator[KeySetting]:
    """The keys that state a batch."""
    yield keys.KEYS[new.trainer]["micro_size"], batch.micro_size, batch.micro_size == 1
    if new.trainer == "pynative":
        yield keys.GLOBAL_BATCH, batch.size, False
        return
    used, unused = keys.MICRO_BATCHES, keys.ACCUMULATION
    if new.pp == 1:
        used, unused = unused, used
    yield used, batch.micro_count, batch.micro_count == 1
    yield unused, 1, True
    yield keys.BATCH_COPIES, batch.copies, batch.copies == 1
