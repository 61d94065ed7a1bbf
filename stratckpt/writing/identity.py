"""Working out the identity of a source and a plan.

Each fact has a fixed spelling, which outputs that earlier releases wrote depend on. To change what
a fact holds, give it a new key.
"""

from functools import cache

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.recipes import dtype_recipe, recipe_of
from stratckpt.core.layout import Layout
from stratckpt.planning.plan import Contents, Plan
from stratckpt.record.identity import ALL_FILES, Identity, Verbatim, digest
from stratckpt.record.samples import read_sample
from stratckpt.storage.listing import each
from stratckpt.weights.index import StoredTensor
from stratckpt.writing.documents import digest_of, last_documents

DOCUMENTS = "documents 3"
"""Version 2 wrote other documents for the same command, and stated them under "documents"."""


def identity_of(source: Checkpoint, plan: Plan) -> Identity:
    facts = _source_facts(source)
    for number, other in enumerate(source.also_read, 2):
        facts |= {f"save {number}: {key}": fact for key, fact in _source_facts(other).items()}
    return Identity(facts, _plan_facts(source, plan))


def _source_facts(source: Checkpoint) -> dict[str, str]:
    """A digest of each file: of its header, its checksum and a sample of its bytes."""
    files = list(source.files)
    tables = {id(file.index.tensors): file.index.tensors for file in files}
    digests = {
        key: digest([(name, _spelt(stored)) for name, stored in table.items()])
        for key, table in tables.items()
    }
    facts = {}
    for file, sample in zip(files, each(read_sample, files, source.path), strict=True):
        index = file.index
        header = digests[id(index.tensors)], sorted(index.strings.items())
        name = f"{file.path.name} of rank {source.files[file]}"
        facts[name] = digest([header, index.size, index.checksum, sample])[:16]
    if not source.lost_ranks:  # Two whole sources are compared even if no name is in both.
        facts[ALL_FILES] = digest(sorted(facts.values()))[:16]
    return facts


def _spelt(stored: StoredTensor) -> Verbatim:
    extents = ", ".join(f"Extent(offset={at}, length={length})" for at, length in stored.extents)
    extents += "," * (len(stored.extents) == 1)
    fields = f"dtype={dtype_recipe(stored.dtype)}, shape={stored.shape}, extents=({extents})"
    return Verbatim(f"StoredTensor({fields})")


def _plan_facts(source: Checkpoint, plan: Plan) -> dict[str, str]:
    @cache
    def of_layout(layout: Layout) -> str:
        return digest([layout.cuts, layout.row_blocks, layout.shard_of_rank])

    @cache
    def of_contents(contents: Contents) -> str:
        entries = [(Verbatim(recipe_of(t)), of_layout(layout)) for t, layout in contents.entries]
        notes = sorted(contents.strings), sorted(contents.metadata.items())
        return digest([contents.format, entries, notes, contents.checksummed])

    def of_source(one: Checkpoint) -> list[object]:
        listed = one.strategy.entries() if one.strategy else ()
        layouts = sorted((stage.number, name, of_layout(x.layout)) for stage, name, x in listed)
        step = one.step and Verbatim(f"Step(epoch={one.step.epoch}, step={one.step.step})")
        return [step, one.restart, one.prefix, layouts]

    by_stage: dict[int, list[object]] = {}
    for task in plan.tasks:
        if task.stage not in plan.unseen_stages:
            files = [(of_contents(file.contents), file.local_rank) for file in task.files]
            by_stage.setdefault(task.stage, []).append(files)
    of_document = cache(digest_of)  # A stage's ranks have equal strategy files.
    documents = sorted(plan.documents.keys() - last_documents(plan))
    facts = {
        "source": of_source(source),
        "files": plan.weight_names,
        DOCUMENTS: [(name, of_document(plan.documents[name])) for name in documents],
        **{f"source {n}": of_source(other) for n, other in enumerate(source.also_read, 2)},
        **{f"stage {stage}": files for stage, files in by_stage.items()},
    }
    return {key: digest(value)[:16] for key, value in facts.items()}
