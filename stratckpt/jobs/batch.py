"""Keeping the global batch when the degrees change."""

from dataclasses import dataclass, replace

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

    def nearest(self, size: int, parallelism: Parallelism) -> "GlobalBatch":
        """The batch nearest to `size` under other degrees, and the smaller of two as near.

        Micro-batches do not grow, as they might not fit in memory.

        >>> GlobalBatch(8, 2, 2).nearest(32, Parallelism(dp=6))
        GlobalBatch(dp=6, micro_size=1, micro_count=5, copies=1)
        """
        is_graph = parallelism.trainer == "graph"
        fewest = parallelism.pp if is_graph else 1
        unit = parallelism.dp * self.copies
        share = max((2 * size + unit - 1) // (2 * unit), fewest)
        if is_graph and parallelism.devices == 1:  # Only a parallel job accumulates gradients.
            return replace(self, dp=1, micro_size=share, micro_count=1)
        largest = min(self.micro_size, share // fewest)
        micro_size = next(n for n in range(largest, 0, -1) if share % n == 0)
        return GlobalBatch(parallelism.dp, micro_size, share // micro_size, self.copies)
