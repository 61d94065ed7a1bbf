"""Values must be finite. One NaN or infinity soon spreads through the job that loads it."""

from collections.abc import Container, Iterator
from itertools import groupby, takewhile
from typing import NamedTuple

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.core import names
from stratckpt.core.box import Box
from stratckpt.findings import Fault, Problem
from stratckpt.progress import Progress
from stratckpt.weights import finite
from stratckpt.weights.index import WeightFile


class NonFinite(NamedTuple):
    """The NaNs and infinities in a band of a tensor."""

    tensor: Tensor
    elements: int
    first: tuple[int, ...]

    @classmethod
    def among(cls, values: memoryview, tensor: Tensor, band: Box) -> "NonFinite | None":
        if finite.is_finite(values, tensor.dtype):
            return None
        mask = finite.non_finite_mask(values, tensor.dtype)
        return cls(tensor, int(mask.sum()), band.index_at(int(mask.argmax())))

    def problem(
        self, allowed: Container[WeightFile] | None = None, *, is_counted: bool = False
    ) -> Problem:
        """The problem to report, which names the file that was read.

        `is_counted` says that `elements` counts those of the whole tensor.
        """
        origins = self.tensor.origins(Box(self.first, tuple(at + 1 for at in self.first)))
        files = (
            copy.file.path
            for stored, box in origins
            if stored.placements
            for _, copy in stored.stored_pieces(box, allowed)
        )
        where = next(files, "")
        count = f" in {self.elements:,} of its elements, first" if is_counted else ""
        message = f"NaN or infinity{count} at {list(self.first)}"
        hint = "resume from an earlier --step"
        return Problem(message, where, self.tensor.name, self.elements, 0, hint, Fault.NOT_FINITE)


def must_be_finite(tensor: Tensor) -> bool:
    """Whether it is scanned. Per-rank state is not: an overflow stays in the accumulators."""
    is_per_rank = any(names.is_per_rank(one.name) for one in (tensor, *tensor.stored[:1]))
    return finite.can_be_non_finite(tensor.dtype) and not is_per_rank


def first_non_finite(
    checkpoint: Checkpoint, workers: Workers, progress: Progress
) -> Problem | None:
    """Scan a save, and stop at the first NaN or infinity."""
    found = _scan(checkpoint, workers, progress, stops_early=True)
    return found[0].problem() if found else None


def non_finite_problems(
    checkpoint: Checkpoint, workers: Workers, progress: Progress
) -> Iterator[Problem]:
    """Scan all of a save. There is a problem for each tensor with a NaN or an infinity."""
    found = _scan(checkpoint, workers, progress, stops_early=False)
    for _, group in groupby(found, key=lambda one: one.tensor):
        bands = list(group)
        total = bands[0]._replace(elements=sum(band.elements for band in bands))
        yield total.problem(is_counted=True)


def _scan(
    checkpoint: Checkpoint, workers: Workers, progress: Progress, *, stops_early: bool
) -> list[NonFinite]:
    """Find NaNs and infinities in the first copy of each shard."""
    tensors = [
        tensor.from_first_copies()
        for tensor in checkpoint.tensors.values()
        if must_be_finite(tensor) and any(p.is_complete for p in tensor.placements)
    ]
    workers, is_settled = workers.near(checkpoint.path), False
    progress.start("looking for NaN", sum(tensor.nbytes for tensor in tensors))

    def scan(reader: Reader, item: tuple[Tensor, Box]) -> NonFinite | None:
        nonlocal is_settled
        values = reader.read_bytes(*item)
        progress.advance(len(values))
        if found := NonFinite.among(values, *item):
            is_settled = stops_early
        return found

    bands = (
        (tensor, band)
        for tensor in tensors
        for shard in _shards(tensor)
        for band in workers.bands(tensor, shard)
    )
    found = workers.run(scan, takewhile(lambda _: not is_settled, bands))
    order = {tensor: number for number, tensor in enumerate(tensors)}
    return sorted(found, key=lambda one: (order[one.tensor], one.first))


def _shards(tensor: Tensor) -> Iterator[Box]:
    """The boxes of a tensor's shards. A band within one shard is read without a copy in memory."""
    layout = tensor.placements[0].layout
    return map(layout.grid(tensor.shape).box, range(layout.shards))
