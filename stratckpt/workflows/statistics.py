"""`show --stats`: each tensor's range, norm and non-finite elements, in one streaming pass."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import zip_longest
from math import hypot, inf

import numpy as np

from stratckpt.checkpoint.arrays import as_array
from stratckpt.checkpoint.checks.copies import CopyCheck
from stratckpt.checkpoint.model import Checkpoint, Placement, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.core import names
from stratckpt.core.box import Box
from stratckpt.errors import warn
from stratckpt.findings import Fault
from stratckpt.forms.opening import open_run
from stratckpt.options import Reading
from stratckpt.progress import Progress
from stratckpt.results.saves import Statistics, TensorStatistics
from stratckpt.storage.location import Location
from stratckpt.text import some
from stratckpt.weights import finite, numbers
from stratckpt.weights.numbers import Array


@dataclass
class _Tally:
    """Running figures of the finite elements, and counts of the others."""

    count: int = 0
    least: float = inf
    most: float = -inf
    mean: float = 0
    norm: float = 0
    nan: int = 0
    inf: int = 0

    @classmethod
    def of(cls, values: Array) -> "_Tally":
        values = np.abs(values) if values.dtype.kind == "c" else values
        least, most, nan, infinite = values.min(), values.max(), 0, 0
        if not (np.isfinite(least) and np.isfinite(most)):
            nan, infinite = int(np.isnan(values).sum()), int(np.isinf(values).sum())
            if not (values := values[np.isfinite(values)]).size:
                return cls(nan=nan, inf=infinite)
            least, most = values.min(), values.max()
        wide, scale = values.astype(np.float64), 1.0
        if values.dtype == np.float64:  # Its squares may overflow.
            wide /= (scale := float(max(-least, most)) or 1.0)
        mean, norm = float(wide.mean()) * scale, float(np.sqrt(wide @ wide)) * scale
        return cls(wide.size, least.item(), most.item(), mean, norm, nan, infinite)

    def add(self, other: "_Tally") -> None:
        self.count += other.count
        share = other.count / max(self.count, 1)
        self.mean = self.mean * (1 - share) + other.mean * share
        self.least, self.most = min(self.least, other.least), max(self.most, other.most)
        self.norm = hypot(self.norm, other.norm)
        self.nan += other.nan
        self.inf += other.inf


def statistics(
    path: Location, glob: str | None, reading: Reading, workers: Workers, progress: Progress
) -> Statistics:
    run = open_run(path, reading)
    tensors = selected(run, glob)
    contradicted: tuple[str, ...] = ()
    if reading.replicas != "first":
        check = CopyCheck(run, workers, every_byte=reading.replicas == "full")
        problems = check.problems(tensors, progress)
        contradicted = tuple(p.item for p in problems if p.fault is not Fault.PER_RANK_STATE)
    found = measure(run, tensors, reading, workers, progress)
    return Statistics(path.public, str(run.step) if run.step else None, found, contradicted)


def selected(run: Checkpoint, glob: str | None) -> list[Tensor]:
    """The tensors that `--param` selects, in the order of their names."""
    if glob is not None:
        names.require_match(glob, run.tensors, "--param")
    chosen = [n for n in run.tensors if glob is None or names.selects(glob, n, run.names)]
    tensors = [run.tensors[name] for name in sorted(chosen, key=names.natural_order)]
    if packed := [tensor.name for tensor in tensors if not numbers.is_decodable(tensor.dtype)]:
        warn(f"leaving out tensors whose values are packed into parts of bytes: {some(packed)}")
    return [tensor for tensor in tensors if numbers.is_decodable(tensor.dtype)]


def measure(
    run: Checkpoint, tensors: list[Tensor], reading: Reading, workers: Workers, progress: Progress
) -> tuple[TensorStatistics, ...]:
    """The figures of each tensor's first copy, with the NaNs and infinities of its worst."""
    workers, turn = workers.near(run.path), threading.Lock()
    firsts = {tensor: tensor.from_first_copies() for tensor in tensors}
    later = {t: list(_later_copies(t)) for t in tensors if reading.replicas != "first"}
    tallies = {copy: _Tally() for t in tensors for copy in (firsts[t], *later.get(t, ()))}
    measured = set(firsts.values())

    def scan(reader: Reader, item: tuple[Tensor, Box]) -> None:
        tensor, band = item
        tally, data = _Tally(), reader.read_bytes(tensor, band)
        if tensor in measured or not finite.is_finite(data, tensor.dtype):
            with np.errstate(all="ignore"):
                for _, raw in numbers.chunks(as_array(data, band.shape, tensor.dtype.size)):
                    tally.add(_Tally.of(numbers.decode(raw, tensor.dtype)))
        with turn:
            tallies[tensor].add(tally)
        progress.advance(len(data))

    boxes = [(tensor, box) for tensor in tallies for box in _stored_boxes(tensor)]
    progress.start("reading", sum(box.size * tensor.dtype.size for tensor, box in boxes))
    workers.run(scan, ((t, band) for t, box in boxes for band in workers.bands(t, box)))
    for tensor, copies in later.items():
        first = tallies[firsts[tensor]]
        for copy in copies:
            first.nan = max(first.nan, tallies[copy].nan)
            first.inf = max(first.inf, tallies[copy].inf)
    return tuple(_result(tensor, tallies[firsts[tensor]]) for tensor in tensors)


def _later_copies(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor as each further replica and stage stores it. Some may lack shards."""
    if finite.can_be_non_finite(tensor.dtype):
        first = next((one for one in tensor.placements if one.is_complete), None)
        for placement in tensor.placements:
            for replica in _replicas(placement)[placement is first :]:
                yield replace(tensor, placements=(replica,))


@lru_cache(maxsize=64)
def _replicas(placement: Placement) -> list[Placement]:
    """The placement with only each shard's first copy, then with its second, and so on."""
    found = []
    for copies in zip_longest(*placement.copies):
        files = {copy.rank: copy.file for copy in copies if copy}
        found.append(replace(placement, files=list(map(files.get, placement.ranks))))
    return found


def _stored_boxes(tensor: Tensor) -> list[Box]:
    if not tensor.placements or tensor.placements[0].is_complete:
        return [Box.whole(tensor.shape)]
    [placement] = tensor.placements
    grid = placement.layout.grid(tensor.shape)
    return [grid.box(shard) for shard, copies in enumerate(placement.copies) if copies]


def _result(tensor: Tensor, tally: _Tally) -> TensorStatistics:
    least, most, mean = (tally.least, tally.most, tally.mean) if tally.count else (None,) * 3
    figures = least, most, mean, tally.norm, tally.nan, tally.inf
    return TensorStatistics(tensor.name, tensor.dtype.name, tensor.shape, *figures)
