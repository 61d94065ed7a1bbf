"""What merging and averaging both do to a save before they compute with it."""

from dataclasses import replace

from stratckpt.checkpoint.checks.coverage import require_seen
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.forms.huggingface import config_path, read_config
from stratckpt.models import Model, config_json
from stratckpt.models.families import family_named
from stratckpt.models.huggingface import has_huggingface_names
from stratckpt.views.edits import parameter_names, with_names
from stratckpt.views.huggingface.checking import as_transformers_loads
from stratckpt.views.huggingface.plain import plain_tensors
from stratckpt.views.viewed import Viewed


def weights_alone(viewed: Viewed) -> Viewed:
    """Drop optimizer state, counters and side files, so that a job starts afresh from the rest."""
    run = viewed.checkpoint
    weights = with_names(run, {name: name for name in parameter_names(run)})
    return viewed.showing(replace(weights, step=None, restart=0, extras={}, side_files=()))


def require_in_view(run: Checkpoint) -> None:
    """Raise unless this machine sees a part of every tensor, even if it writes only some ranks."""
    require_seen(run, list(run.unseen))


def in_plain_tensors(viewed: Viewed) -> tuple[Viewed, Model | None]:
    """A Hugging Face model of a known family, dequantized and unstacked. Any other as it is."""
    run, path = viewed.checkpoint, config_path(viewed.checkpoint.path)
    if not (has_huggingface_names(run.names) and path.is_file()):
        return viewed, None
    if not family_named((config := read_config(path)).get("model_type")):
        return viewed, None
    model = config_json.model_of(config, path)
    tensors = plain_tensors(run.tensors, config, model, run.path)
    return viewed.showing(replace(run, tensors=tensors)), as_transformers_loads(model, tensors)
