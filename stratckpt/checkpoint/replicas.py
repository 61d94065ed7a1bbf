"""What the stored bytes say about a strategy: copies should be equal, and shards should not."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

from stratckpt.checkpoint.assembly import WRONG_STRATEGY
from stratckpt.checkpoint.counters import COUNTERS
from stratckpt.checkpoint.model import Checkpoint, Copy, Placement, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.core import names
from stratckpt.core.box import Box, Shape
from stratckpt.core.layout import Layout
from stratckpt.findings import Fault, Problem
from stratckpt.progress import Progress
from stratckpt.text import counted, numbered
from stratckpt.weights import crc
from stratckpt.weights.index import WeightFile

SAMPLE_WINDOWS = 4
SAMPLE_WINDOW_BYTES = 4096
_NO_LAYOUT_HINT = (
    "frozen parameters get a layout only with only_trainable_params=False; save the strategy again "
    "with that"
)


@dataclass(frozen=True)
class Inspection:
    checkpoint: Checkpoint
    workers: Workers
    every_byte: bool = False
    """Compare copies in full, and not by a sample."""
    glance: bool = False
    """Sample only the first and last copy of each tensor's first shard."""
    files: Collection[WeightFile] | None = None
    """Look only at shards that are read from these."""

    def copies(self, tensors: Iterable[Tensor], progress: Progress) -> list[Problem]:
        """Replicas, and tied copies in other stages, that differ."""
        tensors = [tensor for tensor in tensors if tensor.placements]
        if self.every_byte:
            progress.start("comparing replicas", sum(tensor.nbytes for tensor in tensors))

        def check(reader: Reader, tensor: Tensor) -> Problem | None:
            problem = self._replicas(reader, tensor) or self._tied(reader, tensor)
            if self.every_byte:
                progress.advance(tensor.nbytes)
            return problem

        return [*self.workers.run(check, tensors), *self._strings()]

    def repeated_shards(self) -> Problem | None:
        """The sign of tensors that were cut less often than their layout says."""
        unproven = [
            tensor
            for tensor in self.checkpoint.tensors.values()
            if not tensor.shape_is_stated
            and tensor.nbytes
            and not names.is_per_rank(tensor.name)
            and not tensor.placements[0].layout.row_blocks
            and _likely_twins(tensor.placements[0])
        ]
        verdicts = self.workers.run(self._has_twin, unproven)
        cleared = {tensor.placements[0].layout for tensor, twinned in verdicts if not twinned}
        suspects = [tensor for tensor, twinned in verdicts if twinned]
        with self.workers.reader() as reader:
            for tensor in suspects:
                stored = [copies[0] for copies in tensor.placements[0].copies if copies]
                counts = Counter(self._digest(reader, tensor, copy) for copy in stored)
                layout = tensor.placements[0].layout
                # Some equal shards can be chance, unless every tensor that is cut so has them.
                if len(counts) == 1 or (min(counts.values()) > 1 and layout not in cleared):
                    return _repeated(tensor, stored, len(counts), len(suspects))
        return None

    def _replicas(self, reader: Reader, tensor: Tensor) -> Problem | None:
        for placement in tensor.placements:
            for copies in self._replicated_shards(placement):
                first, odd = copies[0], set()
                for start, length in _windows(tensor, first, self.every_byte, reader):
                    expected = _read(reader, tensor, first, start, length)
                    for copy in copies[1:]:
                        if _read(reader, tensor, copy, start, length) != expected:
                            odd.add(copy)
                if odd:
                    return self._differing(tensor, first, sorted(odd, key=lambda copy: copy.rank))
        return self._lone_slice(reader, tensor)

    def _replicated_shards(self, placement: Placement) -> list[tuple[Copy, ...]]:
        if placement not in self._shards:
            shards = [
                copies
                for copies in placement.copies
                if len(copies) > 1
                and (self.files is None or any(c.file in self.files for c in copies))
            ]
            self._shards[placement] = [(c[0], c[-1]) for c in shards[:1]] if self.glance else shards
        return self._shards[placement]

    @cached_property
    def _shards(self) -> dict[Placement, list[tuple[Copy, ...]]]:
        return {}

    def _differing(self, tensor: Tensor, first: Copy, odd: list[Copy]) -> Problem:
        ranks = numbered("rank", (copy.rank for copy in odd))
        between = f"differs between rank {first.rank} and {ranks}"
        if names.is_per_rank(tensor.name):
            fault, message, hint = Fault.PER_RANK_STATE, f"per-rank state that {between}", ""
        elif tensor.name in COUNTERS:
            fault, message = Fault.MIXED_STEPS, f"{between}, so their files are not of one step"
            hint = "gather the files of one save; --replicas first takes the lowest rank's value"
        elif not tensor.has_layout and not tensor.is_scalar:
            fault, message = Fault.UNLISTED_SLICE, f"has no layout, yet {between}: it is sliced"
            hint = _NO_LAYOUT_HINT
        else:
            fault, message = Fault.REPLICAS_DIFFER, f"{between}, which should hold the same shard"
            hint = f"{WRONG_STRATEGY}; --replicas first takes the lowest rank's copy"
        return Problem(message, odd[0].file.path, tensor.name, hint=hint, fault=fault)

    def _lone_slice(self, reader: Reader, tensor: Tensor) -> Problem | None:
        """A tensor without a layout whose copies prove nothing, in a layer whose like are cut."""
        if not (sibling := self.cut_sibling(tensor)):
            return None
        copies = tensor.placements[0].copies[0]
        if len(copies) > 1 and not _is_constant(reader, tensor, copies[0], every_byte=True):
            return None
        message = f"has no layout, yet has the shape of a slice of {sibling}"
        return Problem(
            message,
            copies[0].file.path,
            tensor.name,
            hint=_NO_LAYOUT_HINT,
            fault=Fault.UNLISTED_SLICE,
        )

    def cut_sibling(self, tensor: Tensor) -> str | None:
        """The same tensor of another layer, if that is cut into shards of this one's shape."""
        if tensor.has_layout:
            return None
        return self._slices.get((names.pattern_of(tensor.name), tensor.shape))

    @cached_property
    def _slices(self) -> dict[tuple[str, Shape], str]:
        return {
            (names.pattern_of(name), tensor.placements[0].layout.box(tensor.shape, 0).shape): name
            for name, tensor in self.checkpoint.tensors.items()
            if tensor.has_layout and tensor.placements[0].layout.shards > 1
        }

    def _tied(self, reader: Reader, tensor: Tensor) -> Problem | None:
        first = replace(tensor, placements=tensor.placements[:1])
        for placement in tensor.placements[1:]:
            other = replace(tensor, placements=(placement,))
            for band in self._tied_bands(reader, tensor, placement.layout):
                try:
                    sides = [next(side.stored_pieces(band))[1] for side in (first, other)]
                except LookupError:
                    continue  # Another machine has it.
                theirs = reader.read(other, band, into=reader.other_band)
                if (reader.read(first, band) != theirs).any():
                    per_rank = names.is_per_rank(tensor.name)
                    return Problem(
                        f"pipeline stages share it, yet it differs between rank {sides[0].rank} "
                        f"and rank {sides[1].rank}",
                        sides[1].file.path,
                        tensor.name,
                        hint="" if per_rank else "--replicas first takes the first stage's copy",
                        fault=Fault.PER_RANK_STATE if per_rank else Fault.TIED_COPIES_DIFFER,
                    )
        return None

    def _tied_bands(self, reader: Reader, tensor: Tensor, layout: Layout) -> Iterator[Box]:
        limit = reader.band_limit(tensor)
        for shard in map(layout.grid(tensor.shape).box, range(1 if self.glance else layout.shards)):
            if self.every_byte:
                yield from shard.bands(limit)
                continue
            sample = min(limit, SAMPLE_WINDOWS * SAMPLE_WINDOW_BYTES // tensor.dtype.size)
            if band := next(shard.bands(sample), None):
                yield band
                yield Box(
                    tuple(end - n for end, n in zip(shard.stop, band.shape, strict=True)),
                    shard.stop,
                )

    def _strings(self) -> Iterator[Problem]:
        for name, text in self.checkpoint.strings.items():
            files = self.checkpoint.files
            if odd := [file for file in files if file.index.strings.get(name, text) != text]:
                message = f"this string differs on {numbered('rank', map(files.__getitem__, odd))}"
                yield Problem(message, odd[0].path, name, fault=Fault.PER_RANK_STATE)

    def _has_twin(self, reader: Reader, tensor: Tensor) -> tuple[Tensor, bool] | None:
        """Whether the first shard has a twin, by a sample. None if it is constant anyway."""
        first, *others = _likely_twins(tensor.placements[0])
        if _is_constant(reader, tensor, first, every_byte=not self.glance):
            return None
        windows = _windows(tensor, first, False, reader)
        sample = [_read(reader, tensor, first, *window) for window in windows]
        return tensor, any(
            all(
                _read(reader, tensor, c, *w) == data
                for w, data in zip(windows, sample, strict=True)
            )
            for c in others
        )

    def _digest(self, reader: Reader, tensor: Tensor, copy: Copy) -> int:
        total = 0
        for start, length in _windows(tensor, copy, not self.glance, reader):
            total = crc.crc32(_read(reader, tensor, copy, start, length), total)
        return total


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


def _windows(tensor: Tensor, copy: Copy, every_byte: bool, reader: Reader) -> list[tuple[int, int]]:
    """Where to look in a stored shard, as starts and lengths. A sample includes both ends."""
    size = tensor.dtype.size
    nbytes = prod(copy.file.index.tensors[tensor.name].shape) * size
    if every_byte or nbytes <= SAMPLE_WINDOWS * SAMPLE_WINDOW_BYTES:
        step = reader.band_bytes
        return [(start, min(step, nbytes - start)) for start in range(0, nbytes, step)]
    length = min(SAMPLE_WINDOW_BYTES, reader.band_bytes)
    last = (nbytes - length) // size
    return [(last * i // (SAMPLE_WINDOWS - 1) * size, length) for i in range(SAMPLE_WINDOWS)]


def _read(reader: Reader, tensor: Tensor, copy: Copy, start: int, length: int) -> bytes:
    return bytes(reader.read_stored(copy.file, tensor.name, start, reader.band.view(length)))


def _is_constant(reader: Reader, tensor: Tensor, copy: Copy, *, every_byte: bool) -> bool:
    size = tensor.dtype.size
    element = _read(reader, tensor, copy, 0, size * bool(tensor.nbytes))
    # The sample goes first, since it nearly always settles the matter.
    return all(
        _read(reader, tensor, copy, start, length) == element * (length // size)
        for thorough in sorted({False, every_byte})
        for start, length in _windows(tensor, copy, thorough, reader)
    )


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
