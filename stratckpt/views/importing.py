"""A Hugging Face model, seen under MindFormers' names and in its default row order."""

from dataclasses import replace

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.box import Box
from stratckpt.errors import StratckptError, warn
from stratckpt.models import Model
from stratckpt.models.huggingface import EMBEDDING, HEAD, layer_of, mtp_copies
from stratckpt.views.building import renamed
from stratckpt.views.hub import refuse_unmapped, require_shapes
from stratckpt.views.segments import assembled, shapes_of


def imported(
    source: Checkpoint, theirs: Model, ours: Model, *, is_job: bool, may_lack: bool
) -> tuple[Checkpoint, Model]:
    """`source` has `hub.plain_tensors`, of the model `theirs`. The result is for `ours`.

    Returns `ours` too, untied if it had to be. With `may_lack`, whole parameters may be absent.
    """
    if ours.trainer not in ours.family.trainers:
        raise StratckptError(f"MindFormers has no {ours.trainer} form of {ours.family.name}")
    tensors = {n: t for n, t in source.tensors.items() if n not in mtp_copies(theirs)}
    ours = _settle_head(tensors, theirs, ours, is_job, source)
    if theirs.mtp_layers and not ours.mtp_layers:
        warn("leaving out the MTP layer, since num_nextn_predict_layers is 0")
        tensors = {n: t for n, t in tensors.items() if (layer_of(n) or 0) < theirs.sizes.layers}

    wanted = [p for p in ours.require_parameters().values() if not p.weight.is_counter]
    shapes = {parameter.name: shapes_of(parameter, ours) for parameter in wanted}
    if may_lack:
        wanted = [p for p in wanted if not tensors.keys().isdisjoint(shapes[p.name])]
    expected = {name: shape for p in wanted for name, shape in shapes[p.name].items()}
    require_shapes(tensors, expected, "the job" if is_job else "config.json", source.path)
    refuse_unmapped(tensors.keys() - expected.keys(), ours.family.name, source.path)
    result = {parameter.name: assembled(parameter, ours, tensors) for parameter in wanted}
    return replace(source, tensors=result, strategy=None), ours


def _settle_head(
    tensors: dict[str, Tensor], theirs: Model, ours: Model, is_job: bool, source: Checkpoint
) -> Model:
    """Give `tensors` a head if and only if the returned model has one."""
    is_tied = ours.holds("tie_word_embeddings")
    if EMBEDDING not in tensors:
        return ours
    if HEAD not in tensors:
        if not is_tied and theirs.holds("tie_word_embeddings"):
            warn("the model ties its head and the job does not, so the head starts as a copy")
            tensors[HEAD] = renamed(tensors[EMBEDDING], HEAD)
        return ours
    if not is_tied:
        return ours
    if _are_equal(tensors[EMBEDDING], tensors[HEAD], source):
        del tensors[HEAD]
        return ours
    if is_job:
        raise StratckptError(
            f"the job ties its head to the embedding, but {HEAD} differs from {EMBEDDING}",
            where=source.path,
            hint="set tie_word_embeddings: False in the job",
        )
    warn(f"{HEAD} differs from the embedding, so it is kept: set tie_word_embeddings: False")
    return ours.with_keys({"tie_word_embeddings": False})


def _are_equal(a: Tensor, b: Tensor, source: Checkpoint) -> bool:
    def differs(reader: Reader, band: Box) -> bool | None:
        return bool((reader.read(a, band) != reader.read(b, band, reader.other_band)).any()) or None

    workers = Workers().near(source.path)
    return (a.shape, a.dtype) == (b.shape, b.dtype) and not workers.run(differs, workers.bands(a))
