"""`infer degrees`: read a job, run, strategy or Hugging Face model, and judge its settings."""

from dataclasses import replace

from stratckpt.errors import StratckptError
from stratckpt.jobs.job import Job, is_job, read_job
from stratckpt.launching.described import Described
from stratckpt.launching.judging import Search
from stratckpt.models import Model
from stratckpt.models.config_json import model_of
from stratckpt.models.families import family_named
from stratckpt.models.huggingface import CONFIG
from stratckpt.options import Degrees, Reading
from stratckpt.results.degrees import Sizing
from stratckpt.storage.documents import parse_json, read_document
from stratckpt.storage.location import Location


def size(
    path: Location, devices: int, fixed: Degrees, reading: Reading, device_memory: int | None
) -> Sizing:
    if device_memory is not None and device_memory < 1:
        raise StratckptError(f"--device-memory is {device_memory}; expected at least 1 byte")
    source = None
    if is_job(path):
        job: Job | None = Job.read(path)
    elif model := _huggingface_model(path):
        job, source = read_job(reading.config), Described.of_model(model, path)
        # A model that has had no job yet gets the sharding that nearly every job has.
        fixed = fixed if job else replace(fixed, opt_shard=fixed.opt_shard or "full")
    else:
        source = Described.read(path, reading)
        source.note_doubt()
        job = source.evidence.job
    search = Search.of(devices, job, source, fixed=fixed, limit=device_memory)
    return search.sizing(devices)


def _huggingface_model(path: Location) -> Model | None:
    """The network that MindFormers builds from a config.json, in the type of its weights.

    None where `path` is neither one nor a folder with that of a known family.
    """
    is_folder = path.is_dir()
    file = path / CONFIG if is_folder else path
    if not file.name.endswith(CONFIG) or not file.is_file():
        return None
    config = parse_json(read_document(file), file)
    if not isinstance(config, dict):
        raise StratckptError("expected a JSON object", where=file)
    if is_folder and not family_named(config.get("model_type")):
        return None
    model = model_of(config, file)
    dtype = config.get("dtype") or config.get("torch_dtype")
    return model.with_keys({"params_dtype": dtype}) if dtype else model
