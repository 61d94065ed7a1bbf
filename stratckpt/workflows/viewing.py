"""The view step: from a run as it was saved to the tensors that the output is to hold.

In order: choose and rename by the source's names; import from Hugging Face's; resize the
vocabulary; translate for the other trainer; cast. Fused rows move last, in `planning.targeting`,
since that depends on the layouts.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.view import View
from stratckpt.core.patterns import fold
from stratckpt.errors import StratckptError, warn
from stratckpt.forms.checkpoint2.reading import KIND as CHECKPOINT2
from stratckpt.forms.huggingface import companions, config_path, encoded, read_config
from stratckpt.jobs.job import Job
from stratckpt.models import NAMING_OPTIONS, Model, Trainer, huggingface
from stratckpt.models.huggingface import CONFIG
from stratckpt.options import Edits, Reading
from stratckpt.storage.location import Location
from stratckpt.strategy.model import Strategy
from stratckpt.text import counted, some
from stratckpt.views import edits as editing
from stratckpt.views import exporting, hub, importing, trainers
from stratckpt.views.fusion import Fusion
from stratckpt.views.vocabulary import with_vocabulary
from stratckpt.weights.dtypes import BY_CODE


@dataclass(frozen=True)
class Models:
    """What the command's jobs say of the model."""

    saved: Model | None = None
    wanted: Model | None = None
    has_present_defaults: bool = False
    """Whether the saved job is one that only MindFormers 1.7 and later can run."""
    spelt_like: Model | None = None
    """Without a job, the model whose names and trainer an import takes."""

    @classmethod
    def of(cls, source: Checkpoint, saved_job: Job | None) -> "Models":
        if saved_job is None:
            return cls()
        return cls(saved_job.model_among(source.names), has_present_defaults=saved_job.is_recent)

    def fusion(self, source: Checkpoint, reading: Reading) -> Fusion:
        # MindFormers has saved Checkpoint 2.0 only since 1.8, but stratckpt writes it from any run.
        is_recent = source.kind == CHECKPOINT2 and "fused" not in source.recorded
        has_defaults = self.has_present_defaults or is_recent
        return Fusion(source, reading, self.saved, self.wanted, has_present_defaults=has_defaults)


@dataclass(frozen=True)
class Viewed:
    checkpoint: Checkpoint
    fusion: Fusion
    model: Model | None = None
    """The output's, where its keys are known."""
    is_translated: bool = False
    documents: Mapping[str, bytes] = field(default_factory=dict)
    """Small files that go with it."""

    def fitted_to(self, target: Strategy) -> Checkpoint:
        """With the routers' statistics that a translation lacks and `target` lists, at zero."""
        tensors = dict(self.checkpoint.tensors)
        known = self.model.parameters() if self.model and self.is_translated else None
        for name in target.parameters.keys() - tensors.keys():
            if self.model and known and (weight := self.model.weight(name)) and weight.is_counter:
                tensors[name] = View(name, BY_CODE["F32"], (self.model.sizes.experts,))
        return replace(self.checkpoint, tensors=tensors)

    def known(self) -> dict[str, Any]:
        """For the output's record, once every tensor has its layout."""
        known: dict[str, Any] = {"fused": self.fusion.recorded}
        if model := self.model:
            remembered = (*huggingface.REMEMBERED, *huggingface.OPTIONS, *huggingface.POSITIONS)
            keys = {key: model.given[key] for key in remembered if key in model.given}
            keys |= huggingface.behaviour_of(model)
            known["model"] = {"model_type": model.family.name, **keys}
        return known


def view(source: Checkpoint, reading: Reading, edits: Edits, models: Models) -> Viewed:
    """For an output under MindFormers' names, or under whatever names the source has."""
    run, fusion = _chosen(source, reading, edits, models)
    recorded = recorded_model(source)
    model = models.wanted or recorded
    if models.wanted and (earlier := recorded or models.saved):
        models.wanted.require_same_heads(earlier, "the job", "the source")
    is_asked = bool(reading.names or models.wanted)
    is_translated = is_asked and huggingface.has_huggingface_names(run.names)
    if is_translated:
        run, model = _imported(run, reading, edits, models)
        fusion = Fusion(run, reading, wanted=model, is_import=True)
    else:
        _refuse_import_options(run, reading)
    if edits.vocab is not None:
        run = with_vocabulary(run, edits.vocab)
        model = model and model.with_keys({"vocab_size": edits.vocab})
    trainer: Trainer = "pynative" if fusion.is_pynative else "graph"
    wanted = None if is_translated else models.wanted
    if wanted and (saved := trainers.as_saved(run, wanted, trainer)):
        run, is_translated = trainers.translated(run, saved, wanted, fusion, edits.dtype), True
    if edits.dtype:
        run = editing.cast(run, edits.dtype, models.wanted or model or Model.from_names(run.names))
    if models.wanted and (is_translated or edits.dtype):
        _note_dtypes(run, models.wanted)
    return Viewed(run, fusion, model, is_translated)


def view_as_huggingface(
    source: Checkpoint, reading: Reading, edits: Edits, models: Models, folder: Location | None
) -> Viewed:
    """`folder` is a model folder, or a config.json, that gives the sizes."""
    run, fusion = _chosen(source, reading, edits, replace(models, wanted=None))
    hub.refuse_adapters([*run.names, *(path.name for path in source.side_files)], source.path)
    recorded, is_named = recorded_model(source), huggingface.has_huggingface_names(run.names)
    job, folder = models.saved or recorded, folder or (source.path if is_named else None)
    config = _base_config(folder, job, source)
    model = huggingface.model_of(config, folder or source.path)
    for earlier in filter(None, (job, recorded)):
        earlier.require_same_heads(model, "the run", CONFIG)
    if job:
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
        exporting.checked_as_is(run, model) if is_named else exporting.exported(run, model, fusion)
    )
    run = editing.cast(run, edits.dtype, None) if edits.dtype else run
    documents = companions(folder, config) if folder and folder.is_dir() else {}
    behaviour = recorded.given if recorded else {}
    behaviour = huggingface.behaviour_of(models.saved) if models.saved else behaviour
    documents[CONFIG] = encoded(huggingface.config_for(config, model, behaviour, _main_dtype(run)))
    fusion.require_fused_order()
    # With the files go their strings.
    plain = replace(run, files={}, unseen={}, step=None, recorded={})
    return Viewed(plain, Fusion(plain, Reading()), documents=documents)


def _chosen(
    source: Checkpoint, reading: Reading, edits: Edits, models: Models
) -> tuple[Checkpoint, Fusion]:
    run = source.from_first_copies(all_tensors=reading.replicas == "first")
    new = editing.new_names(run, edits) if edits.include or edits.exclude or edits.rename else {}
    source_names = {after: before for before, after in new.items()}
    fusion = replace(models.fusion(source, reading), source_names=source_names)
    return editing.with_names(run, new) if new else run, fusion


def _refuse_import_options(run: Checkpoint, reading: Reading) -> None:
    if reading.names and (reading.model_options or not Model.from_names(run.names)):
        message = "--names and --model-option translate a Hugging Face model, which this is not"
        raise StratckptError(message, where=run.path)
    if reading.model_options:
        raise StratckptError("--model-option goes with --names mindformers", where=run.path)


def _imported(
    run: Checkpoint, reading: Reading, edits: Edits, models: Models
) -> tuple[Checkpoint, Model]:
    job, like = models.wanted, models.spelt_like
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
    return importing.imported(run, theirs, ours, is_job=job is not None, may_lack=may_lack)


def recorded_model(source: Checkpoint) -> Model | None:
    keys = source.recorded.get("model")
    return Model.from_keys(keys) if isinstance(keys, dict) else None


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


def _note_dtypes(run: Checkpoint, job: Model) -> None:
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
