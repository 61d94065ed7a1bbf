"""The view steps that bring a Hugging Face model in, and take a run out as one.

They read and write a model folder's small files. `views.huggingface` does the rest.
"""

from collections.abc import Collection
from dataclasses import replace

from stratckpt.errors import StratckptError, warn
from stratckpt.findings import Problem
from stratckpt.forms.huggingface import companions, config_path, encoded, read_config
from stratckpt.jobs.job import Job
from stratckpt.models import Model, Trainer, config_json
from stratckpt.models.huggingface import CONFIG, has_huggingface_names
from stratckpt.options import Edits, Reading
from stratckpt.risks import Risk
from stratckpt.storage.location import Location
from stratckpt.text import some
from stratckpt.views import hub
from stratckpt.views.huggingface import exporting, importing
from stratckpt.views.viewed import Viewed


def is_import(viewed: Viewed, reading: Reading, job: Job | None) -> bool:
    """Whether to translate the names. Raises for options that only an import takes."""
    run = viewed.checkpoint
    if (reading.names or job) and has_huggingface_names(run.names):
        return True
    if reading.names and (reading.model_options or not viewed.origin.named):
        message = "--names and --model-option translate a Hugging Face model, which this is not"
        raise StratckptError(message, where=run.path)
    if reading.model_options:
        raise StratckptError("--model-option goes with --names mindformers", where=run.path)
    return False


def for_trainer(viewed: Viewed, asked: Trainer | None) -> Viewed:
    """A model that no job is named for, as the `asked` trainer's, or else as its family's first."""
    path = config_path(viewed.checkpoint.path)
    model = config_json.model_of(read_config(path), path)
    if asked and asked not in model.family.trainers:
        raise model.family.lacks(asked)
    return importing.as_saved_by(asked or model.trainer, viewed)


def require_computable(viewed: Viewed, accepted: Collection[Risk]) -> None:
    """Refuse to advise a job for a model that its trainer cannot compute."""
    config = read_config(path := config_path(viewed.checkpoint.path))
    model = config_json.model_of(config, path)
    if found := importing.beyond_any_job(model, config, viewed.origin.trainer):
        message = f"no job computes this model: it would have {some(list(map(str, found)), 4)}"
        Risk.OTHER_MODEL.refuse(Problem(message, path), accepted)


def imported(
    viewed: Viewed, reading: Reading, edits: Edits, job: Job | None, like: Model | None = None
) -> Viewed:
    """A model under the names of `job`; or without one, under the names and trainer of `like`."""
    run = viewed.checkpoint
    hub.refuse_adapters(run.names, run.path)
    if not (path := config_path(run.path)).exists():
        raise StratckptError(
            f"there is no {CONFIG} to give the model's family and sizes", where=path.parent
        )
    return importing.imported(viewed, _config_at(path), reading, edits, job, like)


def exported(viewed: Viewed, reading: Reading, edits: Edits, folder: Location | None) -> Viewed:
    """A run as a model folder. `folder` is the model that it started from, or its config.json."""
    run, job = viewed.checkpoint, viewed.origin.job
    hub.refuse_adapters([*run.tensors, *run.unseen, *(x.name for x in run.side_files)], run.path)
    if not folder:
        folder = job.model_folder if job else None
        folder = run.path if has_huggingface_names(run.names) else folder
    base = _config_at(config_path(folder)) if folder else None
    viewed, config = exporting.exported(viewed, base, reading, edits)
    documents = {}
    if folder and folder.is_dir():
        documents = companions(folder, config)
    else:
        warn("there are no tokenizer files to copy, since --model names no model's folder")
    return replace(viewed, documents={**documents, CONFIG: encoded(config)})


def _config_at(path: Location) -> dict[str, object]:
    """A config.json that describes a known model."""
    config = read_config(path)
    config_json.model_of(config, path)
    return config
