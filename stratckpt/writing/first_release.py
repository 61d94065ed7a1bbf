"""Carrying on with an output that version 1 left unfinished.

Its job.json has one fingerprint in place of an identity, and its receipts have no checksums.
"""

from collections import namedtuple
from collections.abc import Mapping, Sequence
from typing import Any

from stratckpt.checkpoint.counters import read_counter
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core.limits import MAX_DOCUMENT_BYTES
from stratckpt.options import Reading
from stratckpt.planning.documents import chunks_of
from stratckpt.planning.plan import OutputFile, Plan
from stratckpt.record.identity import digest
from stratckpt.record.model import FileSums, read_notes
from stratckpt.storage.listing import files_in
from stratckpt.storage.location import Location
from stratckpt.weights.files import WeightIndexer
from stratckpt.writing.documents import holds
from stratckpt.writing.journal import Journal, Receipt

_COUNTERS = ("epoch_num", "step_num", "global_step", "loss_scale", "global_batch_size")
_INDEXES = ("metadata.json", "common.json", "param_name_map.json")


_Step = namedtuple("Step", "epoch step")  # type: ignore[name-match]  # As version 1 spelt it.


class FirstRelease:
    def __init__(self, journal: Journal, source: Checkpoint, plan: Plan, reading: Reading) -> None:
        self._journal = journal
        self._root = journal.folder.parent
        self._source = source
        self._plan = plan
        self._reading = reading

    @property
    def _job(self) -> Mapping[str, Any]:
        found = read_notes(self._journal.job_path)
        return found if isinstance(found, dict) and "fingerprint" in found else {}

    @property
    def is_present(self) -> bool:
        return bool(self._job)

    def is_same_command(self) -> bool:
        """Whether its fingerprint is this command's, with today's indexes or those it wrote."""
        planned = {
            name: b"".join(chunk for _, chunk in chunks_of(data))
            for name, data in self._plan.opening.items()
            if name.endswith((*_INDEXES, ".ckpt"))
        }
        written = {
            name: (self._root / name).read(MAX_DOCUMENT_BYTES)
            for name in planned
            if name.endswith(_INDEXES) and (self._root / name).is_file()
        }
        fingerprints = (self._fingerprint(opening) for opening in (planned, planned | written))
        if self._source.path.store.is_remote or self._job["fingerprint"] not in fingerprints:
            return False
        files = sorted(self._source.files, key=lambda file: file.path)
        times = digest([(f.path.name, f.index.size, int(f.status.written)) for f in files])
        receipts = map(read_notes, files_in(self._journal.receipts_folder))
        signed_here = (
            r for r in receipts if isinstance(r, dict) and r.get("view") == self._journal.view
        )
        return all(receipt.get("source") == times for receipt in signed_here)

    def receipts(self) -> dict[int, Receipt]:
        """Receipts for ranks whose files are in place, unchanged, and as today's plan has them."""
        opening = self._plan.opening.items()
        if self._job.get("replacing") != "nothing" or not all(
            holds(self._root / name, data) for name, data in opening if name.endswith(_INDEXES)
        ):
            return {}
        found = {}
        for task in self._plan.tasks:
            old = read_notes(self._journal.receipts_folder / str(task.rank))
            paths = [self._root / file.name for file in task.files]
            if not isinstance(old, dict) or not all(path.is_file() for path in paths):
                continue
            stamps = [[status.size, int(status.written)] for status in map(Location.status, paths)]
            if old.get("files") == stamps and (sums := _sums(task.files, paths)):
                tickets = [{"stamp": f"{size} {time}"} for size, time in stamps]
                found[task.rank] = Receipt("", False, tickets, sums, "", "")
        return found

    def _fingerprint(self, opening: Mapping[str, bytes | None]) -> str:
        source, reading = self._source, self._reading
        layouts = [
            (stage.number, name, spec.flattened().dev_matrix, spec.flat_map, spec.shard_size)
            for stage, name, spec in (source.strategy.entries() if source.strategy else ())
        ]
        counters = [read_counter(source, name) for name in _COUNTERS]
        first = reading.replicas == "first"
        options = reading.optimizer, reading.whole, sorted(reading.fused), first
        step = source.step and _Step(source.step.epoch, source.step.step)
        identity = step, source.restart, counters, source.has_checksums, sorted(layouts)
        digests = {name: digest(repr(data).encode()) for name, data in opening.items()}
        return digest(repr([identity, options, self._plan.weight_names, digests]).encode())


def _sums(planned: Sequence[OutputFile], paths: Sequence[Location]) -> list[FileSums] | None:
    """The files' sums. None if one holds other tensors than are planned today."""
    files = WeightIndexer().all(paths)
    for wanted, file in zip(planned, files, strict=True):
        if file.index.tensors != wanted.contents.blueprint(wanted.local_rank).index.tensors:
            return None
    return [FileSums.read(file) for file in files]
