"""Checking a Hugging Face model's tensors against its config.json.

transformers makes up a missing tensor at random and skips a spare one, with only a warning.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.errors import StratckptError
from stratckpt.findings import Problem
from stratckpt.models import Model, Parameter, config_json
from stratckpt.models.families import family_named
from stratckpt.models.forward import Keys
from stratckpt.models.huggingface import mtp_copies, shared_parameters, tensors_of, with_mtp_shown
from stratckpt.text import counted
from stratckpt.views.hub import listed, refuse_unmapped, require_shapes
from stratckpt.views.huggingface.plain import is_readable, plain_tensors

_MOST_MISSING = 100_000


def config_problems(run: Checkpoint, config: Keys) -> Iterator[Problem]:
    """How a model folder's tensors are not those of its `config`, if that is of a known family."""
    if not (family := family_named(config.get("model_type"))) or not is_readable(config):
        return
    if any(refusal.applies_to(config) for refusal in family.hub.refusals):
        return  # It may be sound, but the tables do not describe it.
    try:
        model = config_json.model_of(config, run.path)
        tensors = plain_tensors(run.tensors, config, model, run.path)
        model = as_transformers_loads(model, tensors)
        require_tensors(tensors, shared_parameters(model), model, "config.json", run.path)
    except StratckptError as error:
        yield Problem(error.message, run.path, hint="download or export the model again")


def as_transformers_loads(model: Model, tensors: Mapping[str, Tensor]) -> Model:
    """A config.json's `model`, with the head and the MTP layers that plain `tensors` have."""
    untied = {"tie_word_embeddings": False} if model.family.hub.head in tensors else {}
    return with_mtp_shown(model, tensors).with_keys(untied)


def require_tensors(
    tensors: Mapping[str, Tensor],
    parameters: Iterable[Parameter],
    model: Model,
    stated_by: str,
    where: object,
) -> None:
    """Raise unless plain `tensors` are exactly those of `parameters`, beside MTP's copies."""
    shapes = (pair for parameter in parameters for pair in tensors_of(parameter, model))
    expected = dict(islice(shapes, len(tensors) + _MOST_MISSING))
    if next(shapes, None):
        first = listed(islice((name for name in expected if name not in tensors), 3))
        raise StratckptError(
            f"it has {counted(len(tensors), 'tensor')}, and {stated_by} calls for over "
            f"{_MOST_MISSING:,} more, such as {first}",
            where=where,
            hint="check that both are one model's",
        )
    require_shapes(tensors, expected, stated_by, where)
    spare = tensors.keys() - expected.keys() - mtp_copies(model).keys()
    refuse_unmapped(spare, model.family.name, where)
