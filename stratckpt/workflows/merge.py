"""`merge`: per-stage strategies into one file, or a run's shards into whole tensors."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from stratckpt.checkpoint.assembly import extra_ranks
from stratckpt.errors import StratckptError
from stratckpt.forms.form import Request
from stratckpt.forms.registry import SINGLE, has_weights, saved_ranks
from stratckpt.options import Edits, Reading
from stratckpt.planning.plan import note_strings
from stratckpt.planning.targeting import Targeting
from stratckpt.record.provenance import header_notes
from stratckpt.results.written import Written
from stratckpt.risks import Risk
from stratckpt.storage.location import Location, noted_inputs
from stratckpt.strategy.encoding import encode, encoding_for
from stratckpt.strategy.files import PIPELINE_LINKS
from stratckpt.strategy.loading import STRATEGY_FOLDER, load_strategy, strategy_paths
from stratckpt.strategy.model import Strategy
from stratckpt.text import counted
from stratckpt.weights.files import SUFFIXES, weight_format_for
from stratckpt.workflows.arithmetic import steps as arithmetic
from stratckpt.workflows.viewing import arranged, opened, view
from stratckpt.writing.output import LooseFiles
from stratckpt.writing.safety import save_document
from stratckpt.writing.sequence import Execution, write


def merge_strategies(
    sources: Sequence[Location],
    output: Location,
    asked: str | None,
    *,
    pretty: bool,
    force: bool,
    accepted: Collection[Risk],
) -> Written:
    _refuse_weights(sources, output, asked)
    strategy = load_strategy(*sources, replacing=output if force else None).require_whole()
    for source in filter(Location.is_dir, sources):
        _require_every_rank(strategy, source)
    _require_last_stage(strategy)
    # A merged file among the per-rank ones is the usual output, and may be written again.
    is_used = output.resolve() in {
        path.resolve() for path in (*sources, *(f.path for f in strategy.files))
    }
    sparing = [p for p in noted_inputs() if not is_used and p.resolve() == output.resolve()]
    return save_strategy(
        strategy, output, asked, pretty=pretty, force=force, sparing=sparing, accepted=accepted
    )


def save_strategy(
    strategy: Strategy,
    output: Location,
    asked: str | None = None,
    *,
    pretty: bool = False,
    force: bool,
    sparing: Sequence[Location] = (),
    accepted: Collection[Risk] = (),
) -> Written:
    merged = strategy.merged()
    data = encode(merged, encoding_for(output, asked, "json"), accepted, pretty=pretty)
    save_document(output, data, force=force, sparing=sparing)
    summary = f"{counted(len(strategy.stages), 'stage')}, {merged.summary}"
    return Written((output.public,), len(data), summary)


def merge_weights(
    run: Location,
    output: Location,
    asked: str | None,
    reading: Reading,
    edits: Edits,
    execution: Execution,
    *,
    force: bool,
) -> Written:
    reading = replace(reading, optimizer=False) if edits.starts_fresh else reading
    source, viewed = arithmetic.opened(run, reading, edits, opened)
    file_format = weight_format_for(output, asked, source.format)
    viewed = view(viewed, reading, edits)
    viewed, assignment = arranged(
        viewed, Targeting(viewed.checkpoint, reading).unsharded(), reading
    )
    note_strings(source.strings, file_format)
    request = Request(viewed.checkpoint, assignment, file_format, accepted=reading.accepted)
    # A lone file has no record, so it keeps what is known in its header.
    plan = SINGLE.plan(
        request, str(output), header_notes(known) if (known := viewed.known()) else None
    )
    write(source, plan, plan.tasks, LooseFiles(plan, force=force), reading, execution)
    tensors = counted(len(assignment.entries[0]), "tensor")
    return Written((output.public,), plan.tasks[0].size, tensors)


def _refuse_weights(sources: Sequence[Location], output: Location, asked: str | None) -> None:
    hint = "add --weights to merge a run's shards into whole tensors"
    if output.suffix == ".safetensors" or asked in SUFFIXES.values():
        raise StratckptError(
            "strategies cannot be merged into a weight file", where=output, hint=hint
        )
    for source in sources:
        if source.is_dir() and not strategy_paths(source) and has_weights(source):
            raise StratckptError(
                "no strategy files in this folder, only weights", where=source, hint=hint
            )


def _require_every_rank(strategy: Strategy, folder: Location) -> None:
    """Raise if a run's rank folders show a last stage whose strategy file is missing."""
    beside = folder.absolute().parent if folder.name == STRATEGY_FOLDER else folder
    ranks = saved_ranks(beside)
    if ranks and max(ranks) >= strategy.devices:
        raise extra_ranks(beside, strategy, ranks).error()


def _require_last_stage(strategy: Strategy) -> None:
    """Refuse stages whose pipeline goes on to one that no file describes."""
    send, receive = PIPELINE_LINKS
    primitives = {operator.primitive for operator in strategy.operators()}
    if send in primitives and receive not in primitives:
        raise StratckptError(
            "a stage sends and none receives, so a later stage is missing",
            where=strategy.path,
            hint="give every stage's files; `stratckpt convert` rewrites one stage's alone",
        )
