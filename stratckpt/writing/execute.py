"""Moving the bytes: from a checkpoint's tensors, past their checks, into drafts of the files."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from stratckpt.checkpoint.arrays import as_array, bytes_of
from stratckpt.checkpoint.checks.checksums import Ledger, Sums
from stratckpt.checkpoint.checks.finite import NonFinite, must_be_finite
from stratckpt.checkpoint.checks.replicas import ReplicaCheck
from stratckpt.checkpoint.joining import JoinedReads, Span
from stratckpt.checkpoint.model import Tensor
from stratckpt.checkpoint.reader import Reader, remote_reads
from stratckpt.checkpoint.stored import SharedReads
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.box import Box
from stratckpt.planning.plan import OutputFile, Task
from stratckpt.planning.schedule import Move, Schedule, Step
from stratckpt.planning.sheets import Sheet
from stratckpt.progress import Progress
from stratckpt.risks import Risk
from stratckpt.storage.listing import each
from stratckpt.storage.location import Location
from stratckpt.storage.store import Extent, changed
from stratckpt.weights.index import WeightFile
from stratckpt.writing.sinks import Drafted as Drafted
from stratckpt.writing.sinks import Sink


class BatchResult(NamedTuple):
    files: Mapping[str, Drafted]
    """By the planned name."""
    source_sums: Sequence[Sums]
    """What was read of each of the batch's `watched` files."""
    outvoted: Mapping[str, str]
    """Damaged source files that replicas stood in for, each with a tensor that is damaged."""


class Batch(NamedTuple):
    """Tasks that are written in one pass over the source."""

    tasks: Sequence[Task]
    sources: Sequence[WeightFile]
    """The files that it copies from."""
    watched: Sequence[WeightFile]
    """Those whose checksums are to be verified."""
    paths: Mapping[str, Location]
    """Where each planned file will be."""
    via: Location
    """The folder for drafts."""
    link: bool
    compares_replicas: bool
    """Whether what it reads from files that are not `watched` is compared with a replica."""
    must_be_finite: bool

    def write(self, workers: Workers, progress: Progress) -> BatchResult:
        """Write its drafts. They have fresh names, so this can be done any number of times."""
        equal: dict[object, list[OutputFile]] = {}
        for file in (file for task in self.tasks for file in task.files):
            equal.setdefault(file.identity, []).append(file)
        ledger, sinks = Ledger(self.watched), list[Sink]()
        replicas = ReplicaCheck(frozenset(self.watched)) if self.compares_replicas else None

        def begin(files: list[OutputFile]) -> Sink:
            paths = [self.paths[file.name].path for file in files]
            draft = self.via.store.create(paths, files[0].size, self.via.path, link=self.link)
            sinks.append(sink := Sink(files, draft, progress))
            return sink

        try:
            ordered = each(begin, list(equal.values()), self.via)
            _Copy(self, ordered, replicas).run(workers, SharedReads(ledger, workers.samples))
            finished = workers.run(lambda _, sink: sink.finish(), ordered)
            for source in self.sources:  # A remote read names its version, so it needs no check.
                if not source.path.store.is_remote and source.path.status() != source.status:
                    raise changed(str(source.path))
        except BaseException:
            for sink in sinks:
                sink.draft.discard()
            raise
        files = {name: drafted for by_name in finished for name, drafted in by_name.items()}
        outvoted = {str(f.path): name for f, name in replicas.outvoted.items()} if replicas else {}
        return BatchResult(files, list(ledger.sums.values()), outvoted)


class _Copy:
    """One batch's pass over the source, which its threads share."""

    def __init__(self, batch: Batch, sinks: Sequence[Sink], replicas: ReplicaCheck | None) -> None:
        self._sinks = sinks
        self._replicas = replicas
        self._must_be_finite = batch.must_be_finite
        self._allowed = frozenset(batch.sources)
        self._is_remote = any(source.path.store.is_remote for source in batch.sources)

    def run(self, workers: Workers, shared: SharedReads) -> None:
        files = [sink.files[0] for sink in self._sinks]
        schedule = Schedule(files, workers.bands, workers.band_bytes, workers.wide_bytes)
        for sink in self._sinks:
            for offset, data in schedule.loose_framing(sink.files[0]):
                sink.put(data, offset)
        with JoinedReads(workers.band_bytes, workers.threads, shared.note) as joined:
            steps = schedule.steps()
            workers.run(
                self._take,
                joined.planned(steps, self._reads) if self._is_remote else ((s, ()) for s in steps),
                partial(workers.reader, self._allowed, shared, self._replicas),
            )

    def _reads(self, step: Step) -> Iterator[tuple[WeightFile, Extent]]:
        if isinstance(step, Sheet):
            boxes = [(column.entry.tensor, column.deal.box) for column in step.columns]
        else:
            boxes = [(move.tensor, move.band) for move in step]
        for tensor, box in boxes:
            yield from remote_reads(tensor, box, self._allowed, self._replicas)

    def _take(self, reader: Reader, item: tuple[Step, Sequence[Span]]) -> None:
        step, reader.files.spans = item
        if isinstance(step, Sheet):
            self._write_sheet(reader, step)
        else:
            for move in step:
                self._write_band(reader, move)
        for span in reader.files.spans:
            span.release()

    def _read(self, reader: Reader, tensor: Tensor, box: Box) -> memoryview:
        values = reader.read_bytes(tensor, box)
        is_scanned = self._must_be_finite and must_be_finite(tensor)
        if is_scanned and (found := NonFinite.among(values, tensor, box)):
            Risk.NOT_FINITE.refuse(found.problem(self._allowed), accepted=())
        return values

    def _write_band(self, reader: Reader, move: Move) -> None:
        """Write a band to each file that holds some of it."""
        name, tensor, band, shards = move
        size, values = tensor.dtype.size, self._read(reader, tensor, band)
        for shard, holders in shards:
            if not (part := band.intersect(shard)):
                continue
            if part == band:
                data = values
            else:
                columns = reader.other_band.array(part, size)
                columns[...] = as_array(values, band.shape, size)[part.slices_in(band)]
                data = bytes_of(columns)
            for holder in holders:
                self._sinks[holder].write(name, part.offset_in(shard) * size, data)

    def _write_sheet(self, reader: Reader, sheet: Sheet) -> None:
        start, length = sheet.extent
        rows = reader.other_band.array(Box.whole((len(sheet.files), length)), 1)
        framing = self._sinks[sheet.files[0]].blueprint.framing
        for at, data in framing[
            bisect_left(framing, (start,)) : bisect_left(framing, (start + length,))
        ]:
            rows[:, at - start : at - start + len(data)] = memoryview(data)
        for (tensor, _), (box, shape, shards), (at, count) in sheet.columns:
            # Each dim becomes two, the shard's number along it and the place within the shard.
            split = [
                n for all_, own in zip(box.shape, shape, strict=True) for n in (all_ // own, own)
            ]
            values = as_array(self._read(reader, tensor, box), tuple(split), tensor.dtype.size)
            by_shard = values.transpose(*range(0, len(split), 2), *range(1, len(split), 2))
            flat = by_shard.ravel().view("u1").reshape(-1, count)
            rows[:, at - start : at - start + count] = flat[shards]
        for number, row in zip(sheet.files, rows, strict=True):
            self._sinks[number].put(row.data, start)
