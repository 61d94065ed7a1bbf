"""Working out the identity of a source and a plan."""

from functools import cache

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core.layout import Layout
from stratckpt.planning.plan import Contents, Plan
from stratckpt.record.identity import ALL_FILES, Identity, digest
from stratckpt.record.samples import read_sample
from stratckpt.record.samples import sample_crc as sample_crc
from stratckpt.record.samples import sample_windows as sample_windows
from stratckpt.storage.listing import each


def identity_of(source: Checkpoint, plan: Plan) -> Identity:
    return Identity(_source_facts(source), _plan_facts(source, plan))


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
        facts[ALL_FILES] = digest(sorted(facts.values()))[:16]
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
