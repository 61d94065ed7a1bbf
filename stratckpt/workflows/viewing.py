"""The view step: from a run as it was saved to the tensors that the output is to hold.

In order: choose and rename by the source's names; import from Hugging Face's; resize the
vocabulary; translate for the other trainer; cast. Fused rows move last, in `arranged`, since that
depends on the layouts.
"""

from dataclasses import replace

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.core.patterns import fold
from stratckpt.errors import StratckptError, warn
from stratckpt.forms.opening import open_run
from stratckpt.jobs.job import Job
from stratckpt.launching.sources import saved_job
from stratckpt.models import Model
from stratckpt.options import Edits, Reading
from stratckpt.origin.facts import origin_of
from stratckpt.origin.rows import RowOrders, has_present_defaults, patterns_of
from stratckpt.planning.targeting import Assignment
from stratckpt.storage.location import Location
from stratckpt.text import counted, some
from stratckpt.views import edits as editing
from stratckpt.views import trainers
from stratckpt.views.fusion import regrouped
from stratckpt.views.viewed import Viewed
from stratckpt.views.vocabulary import with_vocabulary
from stratckpt.workflows import huggingface


def as_saved(source: Checkpoint, reading: Reading, job: Job | None) -> Viewed:
    """Where every view starts: a run with its origin. `job` is the one that saved it."""
    return _first_view(source, Outline.of(source), reading, job)


def opened(path: Location, reading: Reading, *, in_part: bool = False) -> tuple[Checkpoint, Viewed]:
    """A run as it was opened, which is what gets checked, and as the views start from it."""
    source = open_run(path, reading, in_part=in_part)
    outline = Outline.of(source)
    return source, _first_view(source, outline, reading, saved_job(path, outline, reading))


def chosen(viewed: Viewed, edits: Edits) -> Viewed:
    """`viewed` after --include, --exclude and --rename."""
    if not (edits.include or edits.exclude or edits.rename):
        return viewed
    new = editing.new_names(viewed.checkpoint, edits)
    rows = viewed.origin.rows.renamed(new)
    return viewed.showing(editing.with_names(viewed.checkpoint, new), rows=rows)


def view(viewed: Viewed, reading: Reading, edits: Edits, job: Job | None = None) -> Viewed:
    """The edited tensors, under the names of `job`, which is to load them, or else the source's."""
    viewed = chosen(viewed, edits)
    wanted = job.model_among(viewed.checkpoint.names) if job else None
    if is_import := huggingface.is_import(viewed, reading, job):
        viewed = huggingface.imported(viewed, reading, edits, job)
        wanted = viewed.origin.model if job else None  # With the keys that the job lacks.
    if edits.vocab is not None:
        model = viewed.origin.model and viewed.origin.model.with_keys({"vocab_size": edits.vocab})
        run = with_vocabulary(viewed.checkpoint, edits.vocab, model, reading.accepted)
        viewed = viewed.showing(run, model=model)
    if wanted and not is_import:
        viewed = trainers.translated(viewed, wanted, edits.dtype)
    if edits.dtype:
        cast = editing.cast(viewed.checkpoint, edits.dtype, wanted or viewed.origin.network)
        viewed = replace(viewed, checkpoint=cast)
    return viewed


def arranged(
    viewed: Viewed, assignment: Assignment, reading: Reading, job: Job | None = None
) -> tuple[Viewed, Assignment]:
    """With fused rows in the order that the assignment's ranks, and `job`, expect."""
    origin, cuts = viewed.origin, assignment.model_cuts
    wanted = origin.rows.cut_as(cuts)
    model = job.model_among(viewed.checkpoint.names) if job else None
    if job and model:
        is_known = has_present_defaults(job, model)
        wanted = wanted.updated(RowOrders.wanted_by(model, cuts, has_present_defaults=is_known))
        if model.family.is_legacy and not (is_known or origin.job):
            _require_fixed_order(origin.rows, job)
    elif reading.model_options and origin.model:  # They stand in for an import's job.
        wanted = wanted.updated(RowOrders.wanted_by(origin.model, cuts, has_present_defaults=True))
    viewed = regrouped(viewed, wanted, model)
    return viewed, assignment.with_tensors(viewed.checkpoint.tensors)


def _first_view(source: Checkpoint, outline: Outline, reading: Reading, job: Job | None) -> Viewed:
    origin = origin_of(outline, reading, job)
    documents = origin.adapters.documents if origin.adapters else {}
    return Viewed(
        source.from_first_copies(all_tensors=reading.replicas == "first"), origin, documents
    )


def _require_fixed_order(rows: RowOrders, job: Job) -> None:
    """Refuse fused rows that are grouped per rank.

    A legacy job cannot state that it groups rows per rank. Only its release decides that.
    """
    if per_rank := [name for name, order in rows.orders.items() if order.ratio]:
        raise StratckptError(
            f"the rows of {patterns_of(per_rank)} are grouped per rank, and the job does not show "
            "which order it expects",
            where=job.path,
            hint="for the same release as before, give --config too; for MindFormers 1.6 and "
            "later, set use_legacy: True in the job",
        )


def note_dtypes(run: Checkpoint, job: Model) -> None:
    """Name the weights that the job will cast as it loads them."""
    wanted = job.parameters() or {}
    found = {name: run.tensors[name].dtype.name.lower() for name in wanted if name in run.tensors}
    odd: dict[tuple[str, str], list[str]] = {}
    for name, dtype in found.items():
        if dtype != wanted[name].dtype:
            odd.setdefault((wanted[name].dtype, dtype), []).append(name)
    for (theirs, ours), names in odd.items():
        can_cast = not all(job.keeps_float32(wanted[name].weight) for name in names)
        warn(
            f"the job keeps {counted(len(names), 'weight')} as {theirs}, and the output as {ours}: "
            f"{some(fold(names, found), 1)}{f'; --dtype {theirs} casts them' * can_cast}"
        )
