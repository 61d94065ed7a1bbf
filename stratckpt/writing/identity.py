"""What tells one source from another, and one plan from another, on any machine.

An identity is a set of facts, each a digest under a key. A machine states only the facts that it
can see, so two commands conflict when they state one fact differently.
"""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core.layout import Layout
from stratckpt.planning.plan import Contents, Plan
from stratckpt.storage.listing import each
from stratckpt.storage.store import Extent
from stratckpt.weights import crc
from stratckpt.weights.index import Index, WeightFile

_WINDOWS = 16
_WINDOW_BYTES = 256
_SAMPLED_WHOLE_BYTES = 64 << 10
_ALL_FILES = "all files"
_samples: WeakKeyDictionary[WeightFile, int] = WeakKeyDictionary()


class Identity(NamedTuple):
    source: Mapping[str, str]
    plan: Mapping[str, str]

    @classmethod
    def of(cls, source: Checkpoint, plan: Plan) -> "Identity":
        return cls(_source_facts(source), _plan_facts(source, plan))

    def conflict(self, other: "Identity") -> str | None:
        """In words that can follow "with"."""
        if _differing(self.plan, other.plan):
            return "another source, step, target or options"
        if differing := _differing(self.source, other.source):
            example = next((f" ({name})" for name in differing if name != _ALL_FILES), "")
            return f"another source, or source files that have changed since{example}"
        return None


def digest(value: object) -> str:
    data = value if isinstance(value, bytes) else repr(value).encode(errors="backslashreplace")
    return hashlib.sha256(data).hexdigest()


def sample_windows(index: Index) -> list[Extent]:
    """Ranges spread evenly over a file's bytes, and over its tensors. They do not overlap."""
    if index.size <= _SAMPLED_WHOLE_BYTES:
        return [Extent(0, index.size)]
    last = index.size // _WINDOW_BYTES - 2
    blocks = {last * number // (_WINDOWS - 1) for number in range(_WINDOWS - 1)}
    firsts = [extents[0] for _, _, extents in index.tensors.values() if extents[0].length]
    for offset, length in firsts[:: len(firsts) // _WINDOWS + 1]:
        blocks.add(min((index.data_start + offset + length // 2) // _WINDOW_BYTES, last))
    spread = [Extent(block * _WINDOW_BYTES, _WINDOW_BYTES) for block in sorted(blocks)]
    return [*spread, Extent(index.size - _WINDOW_BYTES, _WINDOW_BYTES)]


def sample_crc(windows: Iterable[bytes | bytearray]) -> int:
    return crc.crc32(b"".join(windows))


def read_sample(file: WeightFile) -> int:
    """Both the source's record and the output's identity ask for it, and it is read once."""
    if file not in _samples:
        with file.path.open(file.status) as source:
            _samples[file] = sample_crc(source.read_ranges(sample_windows(file.index)))
    return _samples[file]


def _source_facts(source: Checkpoint) -> dict[str, str]:
    """Each file by its header, its checksum and a sample of its bytes."""
    files = list(source.files)
    tables = {id(file.index.tensors): file.index.tensors for file in files}
    digests = {key: digest(list(table.items())) for key, table in tables.items()}
    facts = {}
    for file, sample in zip(files, each(read_sample, files, source.path), strict=True):
        index = file.index
        header = digests[id(index.tensors)], sorted(index.strings.items())
        name = f"{file.path.name} of rank {source.files[file]}"
        facts[name] = digest([header, index.size, index.checksum, sample])[:16]
    if not source.lost_ranks:  # Two whole sources are compared even if no name is in both.
        facts[_ALL_FILES] = digest(sorted(facts.values()))[:16]
    return facts


def _plan_facts(source: Checkpoint, plan: Plan) -> dict[str, str]:
    @cache
    def of_layout(layout: Layout) -> str:
        return digest([layout.cuts, layout.row_blocks, layout.shard_of_rank])

    @cache
    def of_contents(contents: Contents) -> str:
        entries = [(tensor.recipe, of_layout(layout)) for tensor, layout in contents.entries]
        notes = sorted(contents.strings), sorted(contents.metadata.items())
        return digest([contents.format, entries, notes, contents.checksummed])

    by_stage: dict[int, list[object]] = {}
    for task in plan.tasks:
        if task.stage not in plan.unseen_stages:
            files = [(of_contents(file.contents), file.local_rank) for file in task.files]
            by_stage.setdefault(task.stage, []).append(files)
    listed = source.strategy.entries() if source.strategy else ()
    layouts = sorted((stage.number, name, of_layout(spec.layout)) for stage, name, spec in listed)
    of_document = cache(digest)  # A stage's ranks have equal strategy files.
    documents = {name: data for name, data in plan.documents.items() if name not in plan.advisory}
    facts = {
        "source": [source.step, source.restart, source.prefix, layouts],
        "files": plan.weight_names,
        "documents": sorted((name, of_document(data)) for name, data in documents.items()),
        **{f"stage {stage}": files for stage, files in by_stage.items()},
    }
    return {key: digest(value)[:16] for key, value in facts.items()}


def _differing(a: Mapping[str, str], b: Mapping[str, str]) -> list[str]:
    return [key for key, value in a.items() if b.get(key, value) != value]
