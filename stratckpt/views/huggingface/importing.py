"""A Hugging Face model, seen under MindFormers' names and in its default row order.

In order: read config.json and the tensors; settle the model to write for, giving a job the keys
that it lacks; settle the head and the MTP layers; check every shape; join the tensors.
"""

from collections.abc import Mapping
from dataclasses import replace

from stratckpt.checkpoint.comparing import differing
from stratckpt.checkpoint.model import Tensor
from stratckpt.errors import StratckptError, warn
from stratckpt.jobs.job import Job
from stratckpt.models import NAMING_OPTIONS, Model, Trainer, config_json
from stratckpt.models.comparing import Difference, differences, keys_to_import
from stratckpt.models.forward import Keys
from stratckpt.models.huggingface import (
    CONFIG,
    OPTIONS,
    layer_of,
    segments_of,
    shared_parameters,
    with_options_shown,
)
from stratckpt.options import Edits, Reading
from stratckpt.origin.evidence import whole_for
from stratckpt.origin.rows import RowOrders
from stratckpt.storage.location import Location
from stratckpt.views.building import renamed
from stratckpt.views.huggingface.checking import require_tensors
from stratckpt.views.huggingface.plain import plain_tensors, without_copies
from stratckpt.views.segments import assembled
from stratckpt.views.viewed import Viewed

_TIED = "tie_word_embeddings"


def imported(
    viewed: Viewed,
    config: Keys,
    reading: Reading,
    edits: Edits,
    job: Job | None,
    like: Model | None,
) -> Viewed:
    """The model of `config`, for `job`; or without one, under the names and trainer of `like`.

    The result's origin computes as `config` says, whatever the job does.
    """
    run = viewed.checkpoint
    theirs = config_json.model_of(config, run.path)
    tensors = plain_tensors(run.tensors, config, theirs, run.path)
    theirs = with_options_shown(theirs, tensors)
    tensors = without_copies(tensors, theirs)
    theirs = _with_one_head(tensors, theirs, run.path)

    resized = theirs if edits.vocab is None else theirs.with_keys({"vocab_size": edits.vocab})
    if job:
        ours, keys = _model_of_job(job, resized, run.path)
    else:
        theirs, resized = (_under(viewed.origin.trainer, model) for model in (theirs, resized))
        ours, keys = _model_like(theirs, like), _keys_of_any_job(resized, config)
    ours = _with_options(ours, reading.model_options, is_job=job is not None)
    if edits.vocab is not None:  # The rows are as the source has them, until the next step.
        ours = ours.with_keys({"vocab_size": theirs.sizes.vocabulary})
    if ours.trainer not in ours.family.trainers:
        raise ours.family.lacks(ours.trainer)
    tensors = _fitted(tensors, theirs, ours, run.path)

    wanted = shared_parameters(ours)
    if edits.include or edits.exclude or reading.allow_missing:
        wanted = [p for p in wanted if not tensors.keys().isdisjoint(segments_of(p, ours))]
    require_tensors(tensors, wanted, ours, "the job" if job else CONFIG, run.path)
    joined = {parameter.name: assembled(parameter, ours, tensors) for parameter in wanted}
    run = replace(run, tensors=joined, strategy=None)
    model = replace(ours, settled=theirs.forward, unknown_keys=())
    rows = RowOrders.default(run.names, model)
    if not job:
        viewed = as_saved_by(model.trainer, viewed)
    viewed = viewed.showing(
        run, trainer=model.trainer, model=model, rows=rows, model_evidence=CONFIG
    )
    return replace(viewed, model_keys={**viewed.model_keys, **keys})


def as_saved_by(trainer: Trainer, viewed: Viewed) -> Viewed:
    """A model's whole tensors, as if that trainer had saved them."""
    origin = viewed.origin
    degrees = replace(origin.degrees, parallelism=whole_for(trainer, origin.parallelism))
    return viewed.showing(viewed.checkpoint, trainer=trainer, degrees=degrees)


def beyond_any_job(theirs: Model, config: Keys, trainer: Trainer) -> list[Difference]:
    """What the model of a config.json computes that no keys make a job compute."""
    theirs = _under(trainer, theirs)
    job = _bare_job(theirs, config)
    return differences(job.with_keys(keys_to_import(job, theirs)), theirs) if job else []


def _under(trainer: Trainer, model: Model) -> Model:
    """`model` as that trainer has it, if it has the family at all."""
    return replace(model, trainer=trainer) if trainer in model.family.trainers else model


def _model_of_job(job: Job, theirs: Model, where: object) -> tuple[Model, Keys]:
    """The job's model once it has the keys that it lacks, and those keys."""
    own, model = job.config.section(job.key("model")), job.model
    keys: dict[str, object] = {}
    if not model and job.lacks_model_folder and not own.keys() & {"model_type", "type"}:
        keys = {"model_type": theirs.family.name}
        model = Model.of_job({**own, **keys}, job.trainer, lacks_folder=True)
    if not model or not model.family.has_weights_of(theirs.family):
        raise StratckptError(
            f"its model is not a {theirs.family.name}, which {where} is",
            where=job.path,
            hint="give --to a job of that family",
        )
    keys |= keys_to_import(model, theirs)
    model = replace(model.with_keys(keys), has_default_sizes=True)
    model.require_same_heads(theirs, "the job", CONFIG)
    return model, keys


def _keys_of_any_job(theirs: Model, config: Keys) -> Keys:
    job = _bare_job(theirs, config)
    return keys_to_import(job, theirs) if job else {}


def _bare_job(theirs: Model, config: Keys) -> Model | None:
    """The model of a job that takes all that it can from `config`. A legacy one takes none."""
    keys = {"type": "LlamaConfig"} if theirs.family.is_legacy else config
    return Model.of_job({}, theirs.trainer, inherited=keys)


def _model_like(theirs: Model, like: Model | None) -> Model:
    ours = theirs if theirs.family.can_tie_head else theirs.with_keys({_TIED: False})
    if not like:
        return ours
    naming = {option: like.holds(option) for option in NAMING_OPTIONS}
    return replace(ours.with_keys(naming), trainer=like.trainer)


def _with_options(model: Model, options: Keys, *, is_job: bool) -> Model:
    known = {*OPTIONS, *model.family.defaults, *model.family.options}
    if unknown := sorted(model.family.job.usual(options).keys() - known):
        raise StratckptError(
            f"--model-option {unknown[0]} does not decide this model's tensors",
            hint=f"those that choose names and row orders are {', '.join(OPTIONS)}",
        )
    changed = model.with_keys(options)
    for key in changed.keys if is_job else ():
        if (changed.keys[key] or 0) != (model.keys.get(key) or 0):
            raise StratckptError(f"--model-option {key} contradicts the job", hint="set it there")
    return changed


def _with_one_head(tensors: dict[str, Tensor], model: Model, path: Location) -> Model:
    """Drop a tied model's head from `tensors`. If it differs, transformers unties the two."""
    hub = model.family.hub
    if not model.holds(_TIED) or hub.head not in tensors:
        return model
    if differing([(tensors[hub.embedding], tensors[hub.head])], path):
        warn(f"{hub.head} differs from the embedding, so it is kept, as transformers keeps it")
        return model.with_keys({_TIED: False})
    del tensors[hub.head]
    return model


def _fitted(
    tensors: Mapping[str, Tensor], theirs: Model, ours: Model, path: Location
) -> dict[str, Tensor]:
    """`tensors`, with a head and MTP layers only if `ours` has them."""
    hub, result = theirs.family.hub, dict(tensors)
    embedding, head = result.get(hub.embedding), result.get(hub.head)
    if embedding and theirs.holds(_TIED) and not ours.holds(_TIED):
        warn("the model ties its head and the job does not, so the head starts as a copy")
        result[hub.head] = renamed(embedding, hub.head)
    elif embedding and head and ours.holds(_TIED):
        if differing([(embedding, head)], path):
            raise StratckptError(
                f"the job ties its head to the embedding, but {hub.head} differs from it",
                where=path,
                hint=f"set {_TIED}: False in the job",
            )
        del result[hub.head]
    if theirs.mtp_layers and not ours.mtp_layers:
        warn("leaving out the MTP layer, since num_nextn_predict_layers is 0")
        return {n: t for n, t in result.items() if (layer_of(n, theirs) or 0) < theirs.sizes.layers}
    return result
