"""Copies must be equal: a shard's replicas, and a parameter that pipeline stages share."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from zlib import crc32

from stratckpt.checkpoint.assembly import WRONG_STRATEGY
from stratckpt.checkpoint.checks.samples import SAMPLE_BYTES, read_window, windows
from stratckpt.checkpoint.checks.unlisted import NO_LAYOUT_HINT, UnlistedSlices
from stratckpt.checkpoint.counters import COUNTERS
from stratckpt.checkpoint.model import Checkpoint, Copy, Placement, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.core import names
from stratckpt.core.box import Box
from stratckpt.findings import Fault, Problem
from stratckpt.progress import Progress
from stratckpt.text import numbered
from stratckpt.weights.index import WeightFile

_WITNESSES = 2


@dataclass(frozen=True)
class CopyCheck:
    checkpoint: Checkpoint
    workers: Workers
    every_byte: bool = False
    """Compare copies in full, and not by a sample."""
    glance: bool = False
    """Sample only the first and last copy of each tensor's first shard."""
    files: Collection[WeightFile] | None = None
    """Check only the copies in these, each against a few others."""
    _shards: dict[Placement, list[Sequence[Copy]]] = field(default_factory=dict)

    def problems(self, tensors: Iterable[Tensor], progress: Progress) -> list[Problem]:
        tensors = [tensor for tensor in tensors if tensor.placements]
        unlisted = UnlistedSlices(self.checkpoint)
        if self.every_byte:
            progress.start("comparing replicas", sum(tensor.nbytes for tensor in tensors))

        def check(reader: Reader, tensor: Tensor) -> Problem | None:
            problem = self._replicas(reader, tensor) or unlisted.problem(reader, tensor)
            problem = problem or self._tied(reader, tensor)
            if self.every_byte:
                progress.advance(tensor.nbytes)
            return problem

        workers = self.workers.near(self.checkpoint.path)
        return [*workers.run(check, tensors), *self._strings()]

    def sampled(self, tensor: Tensor) -> Iterator[Copy]:
        """The replicas that `problems` looks at."""
        for placement in tensor.placements:
            for copies in self._replicated_shards(placement):
                yield from self._compared(tensor, copies)

    def _replicas(self, reader: Reader, tensor: Tensor) -> Problem | None:
        for placement in tensor.placements:
            for copies in self._replicated_shards(placement):
                first, *others = self._compared(tensor, copies)
                places = windows(tensor, first, reader.band_bytes, every_byte=self.every_byte)
                odd = set()
                # A sample is held whole, so that each file is visited once.
                for held in [[place] for place in places] if self.every_byte else [places]:
                    expected = [read_window(reader, tensor, first, place) for place in held]
                    for copy in others:
                        if [read_window(reader, tensor, copy, at) for at in held] != expected:
                            odd.add(copy)
                if odd:
                    return differing(tensor, first, sorted(odd, key=lambda copy: copy.rank))
        return None

    def _replicated_shards(self, placement: Placement) -> list[Sequence[Copy]]:
        if placement not in self._shards:
            shards: list[Sequence[Copy]] = [
                copies
                for copies in placement.copies
                if len(copies) > 1
                and (self.files is None or any(copy.file in self.files for copy in copies))
            ]
            self._shards[placement] = [(c[0], c[-1]) for c in shards[:1]] if self.glance else shards
        return self._shards[placement]

    def _compared(self, tensor: Tensor, copies: Sequence[Copy]) -> Sequence[Copy]:
        """The copies of a shard to compare: all, unless that would cost more than the copying.

        Then the witnesses change from tensor to tensor, so that most files are looked at.
        """
        is_costly = copies[0].file.path.store.is_remote and tensor.has_layout
        if self.every_byte or len(copies) <= _WITNESSES + 1 or not (is_costly or self.files):
            return copies
        turn = crc32(tensor.name.encode())
        witnesses = {0, *(1 + (turn + n) % (len(copies) - 1) for n in range(_WITNESSES))}
        read = self.files or ()
        return [copy for n, copy in enumerate(copies) if n in witnesses or copy.file in read]

    def _tied(self, reader: Reader, tensor: Tensor) -> Problem | None:
        first = replace(tensor, placements=tensor.placements[:1])
        for placement in tensor.placements[1:]:
            other = replace(tensor, placements=(placement,))
            for band in self._tied_bands(tensor, placement):
                try:
                    sides = [next(side.stored_pieces(band))[1] for side in (first, other)]
                except LookupError:
                    continue  # Another machine has it.
                theirs = reader.read(other, band, into=reader.other_band)
                if (reader.read(first, band) != theirs).any():
                    return differing_between_stages(tensor, *sides)
        return None

    def _tied_bands(self, tensor: Tensor, placement: Placement) -> Iterator[Box]:
        """Every band of every shard, or a sample from both ends of each."""
        layout = placement.layout
        sample = min(self.workers.band_bytes, SAMPLE_BYTES) // tensor.dtype.size
        for shard in map(layout.grid(tensor.shape).box, range(1 if self.glance else layout.shards)):
            if self.every_byte:
                yield from self.workers.bands(tensor, shard)
            elif band := next(shard.bands(sample), None):
                yield band
                last = tuple(end - n for end, n in zip(shard.stop, band.shape, strict=True))
                yield Box(last, shard.stop)

    def _strings(self) -> Iterator[Problem]:
        files = self.checkpoint.files
        for name, text in self.checkpoint.strings.items():
            if odd := [file for file in files if file.index.strings.get(name, text) != text]:
                message = f"this string differs on {numbered('rank', map(files.__getitem__, odd))}"
                yield Problem(message, odd[0].path, name, fault=Fault.PER_RANK_STATE)


def differing_between_stages(tensor: Tensor, first: Copy, other: Copy) -> Problem:
    per_rank = names.is_per_rank(tensor.name)
    return Problem(
        f"pipeline stages share it, yet it differs between rank {first.rank} and rank {other.rank}",
        other.file.path,
        tensor.name,
        hint="" if per_rank else "--replicas first takes the first stage's copy",
        fault=Fault.PER_RANK_STATE if per_rank else Fault.TIED_COPIES_DIFFER,
    )


def differing(tensor: Tensor, first: Copy, odd: list[Copy]) -> Problem:
    ranks = numbered("rank", (copy.rank for copy in odd))
    between = f"differs between rank {first.rank} and {ranks}"
    if names.is_per_rank(tensor.name):
        fault, message, hint = Fault.PER_RANK_STATE, f"per-rank state that {between}", ""
    elif tensor.name in COUNTERS:
        fault, message = Fault.MIXED_STEPS, f"{between}, so their files are not of one step"
        hint = "gather the files of one save; --replicas first takes the lowest rank's value"
    elif not tensor.has_layout and not tensor.is_scalar:
        fault, message = Fault.UNLISTED_SLICE, f"has no layout, yet {between}: it is sliced"
        hint = NO_LAYOUT_HINT
    else:
        fault, message = Fault.REPLICAS_DIFFER, f"{between}, which should hold the same shard"
        hint = (
            f"{WRONG_STRATEGY}. If a file is damaged, move it away, and its replicas stand in; "
            "--replicas first takes the lowest rank's copy"
        )
    return Problem(message, odd[0].file.path, tensor.name, hint=hint, fault=fault)
