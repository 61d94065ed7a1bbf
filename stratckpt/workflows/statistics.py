"""`show --stats`: each tensor's range, norm and non-finite elements, in one streaming pass."""

import threading
from dataclasses import dataclass
from math import hypot, inf

import numpy as np

from stratckpt.checkpoint.checks.copies import CopyCheck
from stratckpt.checkpoint.model import Tensor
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
from stratckpt.weights import numbers
from stratckpt.weights.numbers import Array


@dataclass
class _Tally:
    """Of the finite elements, but for the last two."""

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
    if glob is not None:
        names.require_match(glob, run.tensors, "--param")
    chosen = [n for n in run.tensors if glob is None or names.selects(glob, n, run.names)]
    tensors = [
        run.tensors[name].from_first_copies() for name in sorted(chosen, key=names.natural_order)
    ]
    if packed := [tensor.name for tensor in tensors if not numbers.is_decodable(tensor.dtype)]:
        warn(f"leaving out tensors whose values are packed into parts of bytes: {some(packed)}")
    tallies = {t: _Tally() for t in tensors if numbers.is_decodable(t.dtype)}
    workers, turn = workers.near(path), threading.Lock()

    def scan(reader: Reader, item: tuple[Tensor, Box]) -> None:
        tensor, band = item
        tally = _Tally()
        with np.errstate(all="ignore"):
            for _, raw in numbers.chunks(reader.read(tensor, band)):
                tally.add(_Tally.of(numbers.decode(raw, tensor.dtype)))
        with turn:
            tallies[tensor].add(tally)
        progress.advance(band.size * tensor.dtype.size)

    if reading.replicas != "first":
        check = CopyCheck(run, workers, every_byte=reading.replicas == "full")
        problems = check.problems([run.tensors[name] for name in chosen], progress)
        if odd := [one.item for one in problems if one.fault is not Fault.PER_RANK_STATE]:
            warn(
                f"the ranks' copies of {some(odd)} contradict the strategy, and these figures are "
                "of the lowest rank's; `stratckpt validate --deep` says more"
            )
    progress.start("reading", sum(tensor.nbytes for tensor in tallies))
    workers.run(scan, ((tensor, band) for tensor in tallies for band in workers.bands(tensor)))
    found = tuple(_result(tensor, tally) for tensor, tally in tallies.items())
    return Statistics(path.public, str(run.step) if run.step else None, found)


def _result(tensor: Tensor, tally: _Tally) -> TensorStatistics:
    least, most, mean = (tally.least, tally.most, tally.mean) if tally.count else (None,) * 3
    figures = least, most, mean, tally.norm, tally.nan, tally.inf
    return TensorStatistics(tensor.name, tensor.dtype.name, tensor.shape, *figures)
