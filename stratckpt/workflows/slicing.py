"""`stratckpt.open`: a run as a mapping of tensors that are read only when they are sliced."""

import operator
from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from typing import Any

import numpy as np

from stratckpt.checkpoint.checks.consistency import require_consistent
from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.box import Box
from stratckpt.core.names import natural_order
from stratckpt.errors import StratckptError, as_stratckpt_error
from stratckpt.options import Edits, Reading
from stratckpt.progress import Progress
from stratckpt.storage.location import Location
from stratckpt.weights import numbers
from stratckpt.weights.numbers import Array
from stratckpt.workflows.viewing import opened, view

_WIDEST_GAP_BYTES = 256


class RunTensor:
    """A whole tensor of a run, however it is sharded. Index it as a numpy array."""

    def __init__(self, run: "Run", tensor: Tensor) -> None:
        self._run = run
        self._tensor = tensor

    def __repr__(self) -> str:
        return f"RunTensor({self.name!r}, shape={self.shape}, dtype={self.dtype})"

    @property
    def name(self) -> str:
        return self._tensor.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """Its numpy type. bfloat16 and FP8 are ml_dtypes'. Packed types appear as their bytes."""
        own = self._tensor.dtype
        return np.dtype(bool if own.code == "BOOL" else numbers.number_type(own))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    @as_stratckpt_error()
    def __getitem__(self, index: Any) -> Array:
        """Read only what `index` picks: integers, slices with any step, None and one `...`."""
        entries = self._expanded(index if isinstance(index, tuple) else (index,))
        picks = [
            range(length)[entry if isinstance(entry, slice) else operator.index(entry)]
            for entry, length in zip((e for e in entries if e is not None), self.shape, strict=True)
        ]
        spans = [range(pick, pick + 1) if isinstance(pick, int) else pick for pick in picks]
        result = np.empty([len(span) for span in spans], f"<u{self._tensor.dtype.size}")
        if result.size:
            with self._run._reader() as reader:
                self._fill(reader, result, spans)
        kept = (None if e is None else slice(None) if isinstance(e, slice) else 0 for e in entries)
        places: tuple[Any, ...] = (*kept, ...)
        values: Array = result.view(self.dtype)[places]
        return values

    def _expanded(self, entries: tuple[Any, ...]) -> list[Any]:
        for entry in entries:
            is_whole_number = isinstance(entry, int | np.integer) and not isinstance(entry, bool)
            if not (is_whole_number or entry is None or entry is ... or isinstance(entry, slice)):
                raise TypeError(f"only integers, slices, None and ... can index {self.name}")
        given = sum(entry is not None and entry is not ... for entry in entries)
        if given > len(self.shape) or entries.count(...) > 1:
            raise IndexError(f"too many indexes for {self.name}, of shape {self.shape}")
        at = entries.index(...) if ... in entries else len(entries)
        return [*entries[:at], *[slice(None)] * (len(self.shape) - given), *entries[at + 1 :]]

    def _fill(self, reader: Reader, out: Array, spans: list[range]) -> None:
        """Read `spans` into `out`.

        A dim whose step skips much is read an index at a time, and any other as one box.
        """
        shape, size = self.shape, self._tensor.dtype.size
        choices = []
        for dim, span in enumerate(spans):
            gap = (abs(span.step) - 1) * prod(shape[dim + 1 :]) * size
            chunk = 1 if gap > _WIDEST_GAP_BYTES else len(span)
            choices.append([slice(at, at + chunk) for at in range(0, len(span), chunk)])
        for places in product(*choices):
            parts = [span[place] for span, place in zip(spans, places, strict=True)]
            ends = [sorted((part[0], part[-1])) for part in parts]
            box = Box(tuple(first for first, _ in ends), tuple(last + 1 for _, last in ends))
            steps = tuple(slice(None, None, part.step) for part in parts)
            is_dense = all(abs(part.step) == 1 or len(part) == 1 for part in parts)
            if is_dense:
                flips = tuple(slice(None, None, -1 if part.step < 0 else 1) for part in parts)
                reader.fill(self._tensor, box, out[places][flips] if places else out)
            else:
                out[places] = reader.read(self._tensor, box)[steps]


class Run(Mapping[str, RunTensor]):
    """A run's tensors by name. It holds no file open between reads, and any thread may use it."""

    def __init__(self, checkpoint: Checkpoint, viewed: Checkpoint, reading: Reading) -> None:
        self._checkpoint = checkpoint
        self._reading = reading
        self._tensors = viewed.tensors
        self._workers = Workers(jobs=1).near(checkpoint.path)
        self._checked: set[str] = set()
        self._is_closed = False

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Run({str(self._checkpoint.path)!r}, step={self.step!r}, tensors={len(self)})"

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._tensors, key=natural_order))

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    @as_stratckpt_error()
    def __getitem__(self, name: str) -> RunTensor:
        """A tensor. The first time, a sample of its replicas is checked against the strategy."""
        tensor = self._tensors[name]
        if name not in self._checked:
            saved = [self._checkpoint.tensors[stored.name] for stored in tensor.stored]
            how = self._reading, self._workers, Progress()
            require_consistent(self._checkpoint, saved, *how, glance=True)
            self._checked.add(name)
        return RunTensor(self, tensor)

    @property
    def step(self) -> str | None:
        """The save's step, as EPOCH_STEP."""
        return str(self._checkpoint.step) if self._checkpoint.step else None

    def close(self) -> None:
        self._is_closed = True

    def _reader(self) -> Reader:
        if self._is_closed:
            raise StratckptError("the run has been closed", where=self._checkpoint.path)
        reader = self._workers.reader()
        reader.local_gap_bytes = _WIDEST_GAP_BYTES
        return reader


def open_for_slicing(path: Location, reading: Reading) -> Run:
    source, viewed = opened(path, reading)
    viewed = view(viewed, reading, Edits())
    return Run(source, viewed.checkpoint, reading)
