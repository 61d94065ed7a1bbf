"""Shards must differ. Equal ones show that a tensor was cut less often than its layout says."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial

from stratckpt.checkpoint.assembly import WRONG_STRATEGY
from stratckpt.checkpoint.checks.samples import is_constant, read_window, windows
from stratckpt.checkpoint.model import Copy, Placement, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.core import names
from stratckpt.findings import Fault, Problem
from stratckpt.text import counted
from stratckpt.weights import crc

_GLANCED_TENSORS = 32


def repeated_shards(
    tensors: Iterable[Tensor], workers: Workers, *, glance: bool = False
) -> Problem | None:
    """Find a tensor whose shards are equal, though its layout says that they differ.

    Tensors whose shape a file states need no such check. A `glance` reads only samples.
    """

    def has_twin(reader: Reader, tensor: Tensor) -> tuple[Tensor, bool] | None:
        """Whether a sample of the first shard recurs in another. None for a constant shard."""
        first, *others = _likely_twins(tensor.placements[0])
        if is_constant(reader, tensor, first, every_byte=not glance):
            return None
        places = windows(tensor, first, reader.band_bytes)
        sample = cache(partial(read_window, reader, tensor, first))  # Most differ at once.
        return tensor, any(
            all(read_window(reader, tensor, copy, at) == sample(at) for at in places)
            for copy in others
        )

    def digest(reader: Reader, tensor: Tensor, copy: Copy) -> int:
        total = 0
        for place in windows(tensor, copy, reader.band_bytes, every_byte=not glance):
            total = crc.crc32(read_window(reader, tensor, copy, place), total)
        return total

    unproven = filter(_is_unproven, tensors)
    verdicts = workers.run(has_twin, _a_few_of_each_placement(unproven) if glance else unproven)
    cleared = {tensor.placements[0].layout for tensor, twinned in verdicts if not twinned}
    suspects = [tensor for tensor, twinned in verdicts if twinned]
    with workers.reader() as reader:
        for tensor in suspects:
            stored = [copies[0] for copies in tensor.placements[0].copies if copies]
            counts = Counter(digest(reader, tensor, copy) for copy in stored)
            layout = tensor.placements[0].layout
            # Some equal shards can be chance, unless every tensor with this layout has them.
            if len(counts) == 1 or (min(counts.values()) > 1 and layout not in cleared):
                return _repeated(tensor, stored, len(counts), len(suspects))
    return None


def sampled_shards(tensor: Tensor) -> tuple[Copy, ...]:
    """The copies that `repeated_shards` looks at first, which nearly always settle it."""
    return _likely_twins(tensor.placements[0]) if _is_unproven(tensor) else ()


def _a_few_of_each_placement(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """The first few tensors of each placement. The rest are stored alike, so were cut alike."""
    seen: Counter[Placement] = Counter()
    for tensor in tensors:
        seen[tensor.placements[0]] += 1
        if seen[tensor.placements[0]] <= _GLANCED_TENSORS:
            yield tensor


def _is_unproven(tensor: Tensor) -> bool:
    return bool(
        not tensor.shape_is_stated
        and tensor.nbytes
        and _likely_twins(tensor.placements[0])
        and not tensor.placements[0].layout.row_blocks
        and not names.is_per_rank(tensor.name)
    )


@lru_cache(maxsize=256)
def _likely_twins(placement: Placement) -> tuple[Copy, ...]:
    """The first stored shard, and those that a coarser cut would make its replicas."""
    layout = placement.layout
    devices = layout.mesh.devices
    strides = (rank for rank in range(devices) if rank == 0 or devices % rank == 0)
    stored = [shard for shard, copies in enumerate(placement.copies) if copies]
    shards = dict.fromkeys([*(layout.shard_of_rank[rank] for rank in strides), *stored[:2]])
    found = tuple(placement.copies[shard][0] for shard in shards if placement.copies[shard])
    return found if len(found) > 1 else ()


def _repeated(tensor: Tensor, stored: list[Copy], distinct: int, suspects: int) -> Problem:
    others = f", as in {counted(suspects - 1, 'more tensor')}" if suspects > 1 else ""
    proof = "if they are truly equal, a JSON strategy's shapes will prove it"
    if distinct == 1:
        message = f"its {len(stored)} shards should differ but are all equal{others}: saved whole"
        hint = f"--whole reads tensors that integrated_save left unsliced; {proof}"
    else:
        message = f"its {len(stored)} shards should differ but only {distinct} do{others}"
        hint = f"{WRONG_STRATEGY}; {proof}"
    return Problem(
        message, stored[0].file.path, tensor.name, distinct, len(stored), hint, Fault.SAVED_WHOLE
    )
