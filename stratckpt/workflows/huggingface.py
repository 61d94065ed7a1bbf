"""The view steps that bring a Hugging Face model in, and take a run out as one."""

from collections import Counter
from dataclasses import replace
from typing import Any

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError, warn
from stratckpt.forms.huggingface import companions, config_path, encoded, read_config
from stratckpt.models import NAMING_OPTIONS, Model, huggingface
from stratckpt.models.huggingface import CONFIG
from stratckpt.options import Edits, Reading
from stratckpt.origin.rows import RowOrders
from stratckpt.storage.location import Location
from stratckpt.text import some
from stratckpt.views import edits as editing
from stratckpt.views import exporting, hub, importing
from stratckpt.views.viewed import Viewed
from stratckpt.views.vocabulary import with_vocabulary


def is_import(viewed: Viewed, reading: Reading, job: Model | None) -> bool:
    """Whether to translate the names. Raises for options that only an import takes."""
    run = viewed.checkpoint
    if (reading.names or job) and huggingface.has_huggingface_names(run.names):
        return True
    if reading.names and (reading.model_options or not viewed.origin.named):
        message = "--names and --model-option translate a Hugging Face model, which this is not"
        raise StratckptError(message, where=run.path)
    if reading.model_options:
        raise StratckptError("--model-option goes with --names mindformers", where=run.path)
    return False


def exported(viewed: Viewed, reading: Reading, edits: Edits, folder: Location | None) -> Viewed:
    """`folder` is a model folder, or a config.json, that gives the sizes."""
    source = run = viewed.checkpoint
    origin = viewed.origin
    hub.refuse_adapters([*run.names, *(path.name for path in source.side_files)], source.path)
    is_named = huggingface.has_huggingface_names(run.names)
    job, folder = origin.model, folder or (source.path if is_named else None)
    config = _base_config(folder, job, source)
    model = huggingface.model_of(config, folder or source.path)
    if job:
        job.require_same_heads(model, "the run", CONFIG)
        huggingface.require_exportable(job)
        if difference := huggingface.position_difference(job, model):
            warn(f"{difference}; that stays as --model has it, so correct it if need be")
    elif model.family.export_defaults and not is_named:
        assumed = ", ".join(f"{k} {v}" for k, v in model.family.export_defaults.items())
        warn(f"assuming that it was trained with {assumed}; only the job, in --config, shows that")
    if is_named:
        if config.get("quantization_config") and not edits.dtype:
            raise StratckptError("FP8 is not written", where=source.path, hint="give --dtype")
        run = replace(run, tensors=hub.plain_tensors(run.tensors, config, source.path))
        settled = huggingface.as_transformers_builds(model)
        model = huggingface.with_options_shown(model, run.names).with_keys(settled)
    if edits.vocab is not None:
        run, model = with_vocabulary(run, edits.vocab), model.with_keys({"vocab_size": edits.vocab})
    if job and job.holds("tie_word_embeddings"):
        model = model.with_keys({"tie_word_embeddings": True})
    run, model = (
        exporting.checked_as_is(run, model) if is_named else exporting.exported(run, model, origin)
    )
    run = editing.cast(run, edits.dtype, None) if edits.dtype else run
    documents = companions(folder, config) if folder and folder.is_dir() else {}
    behaviour = {} if not job else huggingface.behaviour_of(job) if origin.job else job.given
    documents[CONFIG] = encoded(huggingface.config_for(config, model, behaviour, _main_dtype(run)))
    # With the files go their strings.
    plain = replace(run, files={}, unseen={}, step=None, recorded={})
    return replace(viewed.showing(plain, model=None, rows=RowOrders()), documents=documents)


def imported(
    viewed: Viewed, reading: Reading, edits: Edits, job: Model | None, like: Model | None = None
) -> Viewed:
    """For the model of a `job`; or without one, under the names and trainer of `like`."""
    run = viewed.checkpoint
    hub.refuse_adapters(run.names, run.path)
    if not (path := config_path(run.path)).exists():
        raise StratckptError(
            f"there is no {CONFIG} to give the model's family and sizes", where=path.parent
        )
    config = read_config(path)
    theirs = huggingface.with_options_shown(huggingface.model_of(config, path), run.names)
    run = replace(run, tensors=hub.plain_tensors(run.tensors, config, run.path))
    if faults := list(huggingface.misreadings(config)):
        warn(f"{path}: as a job's pretrained_model_dir, MindFormers misreads {some(faults, 4)}")
    if job and (differences := huggingface.behaviour_differences(job, theirs)):
        warn(f"the job would compute another model than {path}: it has {some(differences, 8)}")
    if job and (difference := huggingface.position_difference(job, theirs)):
        warn(f"{path}: {difference}")
    if unknown := sorted(reading.model_options.keys() - {*huggingface.OPTIONS, *theirs.keys}):
        raise StratckptError(
            f"--model-option {unknown[0]} is not a key of this model",
            hint=f"those that choose names and row orders are {', '.join(huggingface.OPTIONS)}",
        )
    ours = job or theirs
    if like:
        naming = {option: like.holds(option) for option in NAMING_OPTIONS}
        ours = replace(ours.with_keys(naming), trainer=like.trainer)
    ours = ours.with_keys(reading.model_options)
    if job:
        job.require_same_heads(theirs, "the job", str(path))
        for key in (key for key in ours.keys if (ours.keys[key] or 0) != (job.keys.get(key) or 0)):
            raise StratckptError(f"--model-option {key} contradicts the job", hint="set it there")
    if edits.vocab is not None:  # The rows are as the source has them, until the next step.
        ours = ours.with_keys({"vocab_size": theirs.sizes.vocabulary})
    may_lack = bool(edits.include or edits.exclude or reading.allow_missing)
    run, model = importing.imported(run, theirs, ours, is_job=job is not None, may_lack=may_lack)
    rows = RowOrders.default(run.names, model)
    return viewed.showing(run, trainer=model.trainer, model=model, rows=rows)


def _base_config(folder: Location | None, job: Model | None, source: Checkpoint) -> dict[str, Any]:
    if folder:
        if not folder.is_dir():
            warn(f"{folder} is not a model's folder, so there are no tokenizer files to copy")
        return read_config(config_path(folder))
    if not job:
        raise StratckptError(
            "nothing gives the model's family and sizes",
            where=source.path,
            hint="give --model, the Hugging Face model that it started from; or --config, its job",
        )
    warn("without --model there are no tokenizer files to copy")
    return huggingface.config_from_job(job)


def _main_dtype(run: Checkpoint) -> str:
    """transformers loads all weights as one type, which should lose nothing of the matrices."""
    nbytes: Counter[str] = Counter()
    for tensor in run.tensors.values():
        nbytes[tensor.dtype.name.lower()] += tensor.nbytes // tensor.dtype.size
    return nbytes.most_common(1)[0][0]
