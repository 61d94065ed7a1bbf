"""`merge`: per-stage strategies into one file, or a run's shards into whole tensors."""

from collections.abc import Sequence
from pathlib import Path

from stratckpt.checkpoint.assembly import extra_ranks
from stratckpt.checkpoint.verification import require_checksums, require_consistent
from stratckpt.checkpoint.workers import Workers
from stratckpt.errors import warn
from stratckpt.forms.opening import open_run
from stratckpt.forms.saves import rank_folders, weights_folder
from stratckpt.options import Reading
from stratckpt.planning.plan import OutputFile, contents_for, note_strings
from stratckpt.planning.targeting import Targeting
from stratckpt.progress import Progress
from stratckpt.results import Written
from stratckpt.storage.saving import require_writable, save_document
from stratckpt.strategy.encoding import encode, encoding_for
from stratckpt.strategy.files import PIPELINE_LINKS
from stratckpt.strategy.loading import load_strategy
from stratckpt.strategy.model import Strategy
from stratckpt.text import counted
from stratckpt.weights.files import weight_format_for
from stratckpt.writing.single import write_single_files


def merge_strategies(
    sources: Sequence[Path], output: Path, asked: str | None, *, pretty: bool, force: bool
) -> Written:
    strategy = load_strategy(*sources, replacing=output if force else None).require_whole()
    for source in filter(Path.is_dir, sources):
        _require_every_rank(strategy, source)
    _note_unanswered_send(strategy)
    return save_strategy(strategy, output, asked, pretty=pretty, force=force, sources=sources)


def save_strategy(
    strategy: Strategy,
    output: Path,
    asked: str | None = None,
    *,
    pretty: bool = False,
    force: bool,
    sources: Sequence[Path],
) -> Written:
    encoding = encoding_for(output, asked, "json")
    # A merged file among the per-rank ones is the usual output, and may be written again.
    inputs = [file.path for file in strategy.files if not file.is_merged]
    require_writable(output, force=force, sources=[*inputs, *filter(Path.is_file, sources)])
    merged = strategy.merged()
    data = encode(merged, encoding, pretty=pretty)
    save_document(output, data)
    return Written(
        (output,), len(data), f"{counted(len(strategy.stages), 'stage')}, {merged.summary}"
    )


def merge_weights(
    run: Path,
    output: Path,
    asked: str | None,
    reading: Reading,
    workers: Workers,
    progress: Progress,
    *,
    force: bool,
) -> Written:
    source = open_run(run, reading)
    file_format = weight_format_for(output, asked, source.format)
    require_writable(output, force=force, sources=source.paths)
    targeting = Targeting(source, reading)
    contents = contents_for(source, file_format, targeting.unsharded())
    targeting.fusion.settle_doubts()
    note_strings(source.strings, file_format)
    if reading.verify:
        require_checksums(source.files, workers, progress)
    require_consistent(source, reading, workers, progress)
    total = write_single_files([(source, OutputFile(str(output), contents))], workers, progress)
    return Written((output,), total, counted(len(contents.entries), "tensor"))


def _require_every_rank(strategy: Strategy, folder: Path) -> None:
    """A run's rank folders show a last stage whose strategy file is missing."""
    beside = folder.absolute().parent if folder.name == "strategy" else folder
    ranks = list(rank_folders(weights) if (weights := weights_folder(beside)) else ())
    if ranks and max(ranks) >= strategy.devices:
        raise extra_ranks(beside, strategy, ranks).error()


def _note_unanswered_send(strategy: Strategy) -> None:
    send, receive = PIPELINE_LINKS
    primitives = {operator.primitive for operator in strategy.operators()}
    if send in primitives and receive not in primitives:
        warn(f"{strategy.path}: a stage sends and none receives, so a later stage may be missing")
