"""Whether two runs hold the same tensors, compared a band at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from math import inf, isnan, sqrt
from typing import NamedTuple

import numpy as np

from stratckpt.checkpoint.checks.copies import CopyCheck
from stratckpt.checkpoint.counters import BATCH_SIZE, COUNTERS, read_counter
from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.core import names
from stratckpt.core.box import Box
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault
from stratckpt.forms.huggingface import config_path, read_config
from stratckpt.forms.opening import open_run
from stratckpt.models import Model
from stratckpt.options import Reading
from stratckpt.progress import Progress
from stratckpt.results.values import TensorDiff, ValueDiff
from stratckpt.text import dims
from stratckpt.views.edits import parameter_names
from stratckpt.views.huggingface.plain import QUANTIZATION, dequantized_tensors, is_readable
from stratckpt.weights import numbers
from stratckpt.workflows.diff import Side
from stratckpt.workflows.diff.aligning import aligned, is_translated


@dataclass(frozen=True)
class Tolerance:
    absolute: float = 0
    relative: float = 0

    def __post_init__(self) -> None:
        if not (self.absolute >= 0 and self.relative >= 0):
            raise StratckptError("a tolerance is a number of at least 0")

    def __bool__(self) -> bool:
        return bool(self.absolute or self.relative)


class _Band(NamedTuple):
    a: Tensor
    b: Tensor
    box: Box


class _Mismatch(NamedTuple):
    tensor: Tensor
    elements: int
    first: tuple[int, ...]
    largest: float
    squared_change: float
    squared_before: float
    """The sums of (B - A)² and of A², if they were asked for."""


def compare_values(
    side_a: Side,
    side_b: Side,
    glob: str | None,
    tolerance: Tolerance,
    workers: Workers,
    progress: Progress,
    *,
    by_change: bool = False,
) -> ValueDiff:
    """Compare two runs' tensors.

    `by_change` measures how far each tensor moved, and lists the furthest first.
    """
    saved = [open_run(path, replace(how, allow_missing=True)) for path, how in (side_a, side_b)]
    sides = (saved[0], side_a[1]), (saved[1], side_b[1])
    a, b, unaligned = aligned(*sides)
    if tolerance:
        a, b = _dequantized(a), _dequantized(b)
    known = {name for run in (a, b) for name in (*run.tensors, *run.strings)}
    if glob is not None:
        names.require_match(glob, known, "--param")
    chosen = {name for name in known if glob is None or names.selects(glob, name, known)}

    if any(is_translated(*side) for side in sides):  # It has no counters or optimizer state.
        chosen = chosen & (_weight_names(a) | _weight_names(b))
    differences = [found for name in chosen if (found := _by_headers(name, a, b, tolerance))]
    differences += _between_extras(a, b, glob)
    differences += (one for one in unaligned if one.name in chosen)
    settled = {difference.name for difference in differences}
    pairs = [
        (a.tensors[name].from_first_copies(), b.tensors[name].from_first_copies())
        for name in sorted((chosen & a.tensors.keys() & b.tensors.keys()) - settled)
        if not _are_equal_counters(name, a, b)
    ]
    for (stored, reading), seen in zip(sides, (a, b), strict=True):
        run = seen if is_translated(stored, reading) else stored
        differences += _between_replicas(run, chosen, reading, workers, progress)

    workers = workers.near(a.path, b.path)
    bands = (_Band(x, y, box) for x, y in pairs for box in workers.bands(max(x, y, key=_width)))

    def compare(reader: Reader, band: _Band) -> _Mismatch | None:
        progress.advance(band.box.size * band.a.dtype.size)
        return _mismatch(reader, band, tolerance, measures=by_change)

    total = sum(x.nbytes for x, _ in pairs)
    progress.start("comparing", total)
    for _, bands_found in groupby(workers.run(compare, bands), key=lambda one: one.tensor):
        mismatches = list(bands_found)
        if any(one.elements for one in mismatches):
            differences.append(_summed(mismatches, measures=by_change))
    differences.sort(key=lambda difference: names.natural_order(difference.name))
    if by_change:
        differences.sort(key=_by_change)
    return ValueDiff(tuple(differences), len(chosen & a.tensors.keys() & b.tensors.keys()), total)


def _dequantized(run: Checkpoint) -> Checkpoint:
    """`run` with FP8 weights times their scales, since a tolerance applies to the products."""
    has_fp8 = any(tensor.dtype.code.startswith("F8") for tensor in run.tensors.values())
    if not has_fp8 or not (path := config_path(run.path)).is_file():
        return run
    config = read_config(path)
    if not (config.get(QUANTIZATION) and is_readable(config)):
        return run
    return replace(run, tensors=dequantized_tensors(run.tensors, config, run.path))


def _width(tensor: Tensor) -> int:
    return tensor.widest_element


def _by_headers(name: str, a: Checkpoint, b: Checkpoint, tolerance: Tolerance) -> TensorDiff | None:
    in_a, in_b = (name in run.tensors or name in run.strings for run in (a, b))
    if in_a != in_b:
        # Accumulators are scratch space, and a change of format asks for the batch size.
        if names.is_accumulator(name) or name == BATCH_SIZE:
            return None
        return TensorDiff(
            name, "only_a" if in_a else "only_b", f"only in {(a if in_a else b).path}"
        )
    if name in a.strings or name in b.strings:
        texts = a.strings.get(name), b.strings.get(name)
        detail = " → ".join("a tensor" if text is None else repr(text[:80]) for text in texts)
        return None if texts[0] == texts[1] else TensorDiff(name, "string", detail)
    x, y = a.tensors[name], b.tensors[name]
    if _are_equal_counters(name, a, b):
        return None
    if x.shape != y.shape:
        return TensorDiff(name, "shape", f"shape {dims(x.shape)} → {dims(y.shape)}")
    are_numbers = numbers.is_decodable(x.dtype) and numbers.is_decodable(y.dtype)
    if x.dtype != y.dtype and not (tolerance and are_numbers):
        return TensorDiff(name, "dtype", f"{x.dtype.name} → {y.dtype.name}")
    return None


def _between_extras(a: Checkpoint, b: Checkpoint, glob: str | None) -> Iterator[TensorDiff]:
    """Checkpoint 2.0's figures that are not tensors. Other forms have no place for them."""
    shared = a.extras.keys() & b.extras.keys()
    for name in shared - (a.tensors.keys() & b.tensors.keys()):
        if a.extras[name] != b.extras[name] and (glob is None or names.selects(glob, name, shared)):
            yield TensorDiff(name, "values", f"{a.extras[name]} → {b.extras[name]}", 1)


def _weight_names(run: Checkpoint) -> frozenset[str]:
    model = Model.from_names(run.names)
    roles = {name: model.weight(name) if model else None for name in parameter_names(run)}
    return frozenset(name for name, role in roles.items() if not (role and role.is_counter))


def _are_equal_counters(name: str, a: Checkpoint, b: Checkpoint) -> bool:
    """Whether a counter has the same value in both runs.

    Checkpoint 2.0 keeps them as JSON numbers, which have no type or shape.
    """
    if name not in COUNTERS or all(run.tensors[name].content is None for run in (a, b)):
        return False
    return read_counter(a, name) == read_counter(b, name)


def _between_replicas(
    run: Checkpoint, chosen: set[str], reading: Reading, workers: Workers, progress: Progress
) -> Iterator[TensorDiff]:
    """The tensors whose replicas differ within one run.

    One copy of each shard is compared across runs, so the others must equal that one.
    """
    if reading.replicas == "first":
        return
    tensors = [tensor for name, tensor in run.tensors.items() if name in chosen]
    for problem in CopyCheck(run, workers, every_byte=True).problems(tensors, progress):
        if problem.fault is not Fault.PER_RANK_STATE:
            yield TensorDiff(problem.item, "replicas", f"in {run.path}, {problem.message}")


def _mismatch(
    reader: Reader, band: _Band, tolerance: Tolerance, *, measures: bool
) -> _Mismatch | None:
    a = reader.read(band.a, band.box)
    b = reader.read(band.b, band.box, into=reader.other_band)
    a_type, b_type = band.a.dtype, band.b.dtype
    count, first, largest, change, before = 0, 0, 0.0, 0.0, 0.0
    for (at, x), (_, y) in zip(numbers.chunks(a), numbers.chunks(b), strict=True):
        if measures:
            before += _sum_of_squares(np.nan_to_num(abs(numbers.widened(x, a_type)), posinf=0))
        if a_type != b_type:
            places, gaps = np.arange(x.size), numbers.distance_across(x, a_type, y, b_type)
        elif (places := np.flatnonzero(x != y)).size:
            gaps = numbers.distance(x[places], y[places], a_type)
        else:
            continue
        change += _sum_of_squares(gaps) if measures else 0
        if tolerance:
            scale = np.nan_to_num(abs(numbers.widened(y[places], b_type)), posinf=0)
            beyond = ~(gaps <= tolerance.absolute + tolerance.relative * scale)
            places, gaps = places[beyond], gaps[beyond]
        if places.size:
            first = first if count else at + int(places[0])
            count, largest = count + places.size, float(np.maximum(largest, gaps.max()))
    found = _Mismatch(band.a, count, band.box.index_at(first), largest, change, before)
    return found if count or measures else None


def _sum_of_squares(values: numbers.Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.square(values).sum())


def _summed(bands: list[_Mismatch], *, measures: bool) -> TensorDiff:
    tensor, first = next((one.tensor, one.first) for one in bands if one.elements)
    count = sum(one.elements for one in bands)
    largest = float(np.max([one.largest for one in bands]))
    size = tensor.nbytes // tensor.dtype.size
    detail = f"{count:,} of {size:,} differ, first at {list(first)}, by at most {largest:.6g}"
    if not measures:
        return TensorDiff(tensor.name, "values", detail, count, first, largest)
    change = sum(one.squared_change for one in bands)
    before = sum(one.squared_before for one in bands)
    relative = sqrt(change / before) if before else change and change * inf
    detail = f"relative change {relative:.3g}; {detail}"
    return TensorDiff(tensor.name, "values", detail, count, first, largest, relative)


def _by_change(difference: TensorDiff) -> tuple[bool, float]:
    """A sort key: NaNs, then the largest changes, and last what cannot be measured."""
    change = difference.relative_change
    if change is None:
        return True, 1
    return (False, 0) if isnan(change) else (True, -change)
