"""A run, seen as a Hugging Face model that computes the same.

In order: work out the model that was trained; describe it in a config.json; take its parameters
apart; put into the weights what config.json cannot state; check the result against config.json.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.errors import StratckptError, warn
from stratckpt.findings import Problem
from stratckpt.models import NAMING_OPTIONS, Model, config_json
from stratckpt.models.forward import Keys
from stratckpt.models.huggingface import (
    CONFIG,
    has_huggingface_names,
    shared_parameters,
    tensors_of,
)
from stratckpt.models.model import MTP_PREFIX
from stratckpt.options import Edits, Reading
from stratckpt.origin.facts import Origin
from stratckpt.origin.rows import RowOrders
from stratckpt.risks import Risk
from stratckpt.text import some
from stratckpt.views import building
from stratckpt.views.edits import parameter_names
from stratckpt.views.hub import refuse_unmapped, require_shapes
from stratckpt.views.huggingface.checking import as_transformers_loads, require_tensors
from stratckpt.views.huggingface.plain import (
    QUANTIZATION_KEYS,
    plain_tensors,
    released_tensors,
    without_copies,
)
from stratckpt.views.huggingface.trained import trained_model
from stratckpt.views.segments import default_groups, taken_apart
from stratckpt.views.viewed import Viewed
from stratckpt.views.vocabulary import with_vocabulary
from stratckpt.weights.dtypes import BY_CODE, DType

_TIED = "tie_word_embeddings"
_FLOATS = {"float32": BY_CODE["F32"], "float16": BY_CODE["F16"], "bfloat16": BY_CODE["BF16"]}


def exported(
    viewed: Viewed, base: Keys | None, reading: Reading, edits: Edits
) -> tuple[Viewed, dict[str, Any]]:
    """The model, and its config.json. `base` is that of the model that the run started from."""
    run = viewed.checkpoint
    is_model = has_huggingface_names(run.names)
    if base and is_model:
        run, model = _as_it_is(run, base, edits)
    else:
        model = model_to_export(viewed.origin, parameter_names(run), base, reading, run.path)
    tokens = config_json.model_of(base, run.path).sizes.vocabulary if base else None
    if edits.vocab is not None:
        run = with_vocabulary(run, edits.vocab, model, reading.accepted, tokens)
        model = model.with_keys({"vocab_size": edits.vocab})
    elif tokens and model.sizes.vocabulary < tokens:
        raise StratckptError(
            f"the run has rows for {model.sizes.vocabulary} tokens, and {CONFIG} for {tokens}",
            where=run.path,
            hint=f"--vocab {tokens} adds rows of zeros; --vocab {model.sizes.vocabulary} does not",
        )

    description = config_json.description_of(model, base)
    if description.unstated:
        message = (
            f"{CONFIG} cannot state that it was trained with {'; '.join(description.unstated)}"
        )
        Risk.UNSTATED_KEY.refuse(Problem(message, run.path), reading.accepted)
    if description.replaced:
        warn(f"{CONFIG} gets the job's {some(description.replaced, 8)}")
    config = {k: v for k, v in description.config.items() if k not in QUANTIZATION_KEYS}

    theirs, tensors = config_json.model_of(config, run.path), dict(run.tensors)
    if not is_model:
        tensors = _taken_apart(run, model, viewed.origin.rows, description.factors)
        tensors |= _zeros(tensors, theirs)
        for role, factor in description.factors.items():
            if any(fnmatchcase(name, f"*.{role}") for name in tensors):
                warn(f"each {role} is multiplied by {factor:.4g}, which {CONFIG} cannot state")
    require_tensors(tensors, shared_parameters(theirs), theirs, CONFIG, run.path)
    tensors = released_tensors(_typed(tensors, theirs, edits.dtype), theirs)
    # transformers casts the weights to this as it loads them.
    spellings = [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]
    config |= dict.fromkeys(spellings, _main_dtype(tensors.values()).name.lower())
    # With the files go their strings.
    run = replace(run, tensors=tensors, strategy=None, files={}, unseen={}, step=None, recorded={})
    return viewed.showing(run, model=theirs, rows=RowOrders()), config


def _as_it_is(run: Checkpoint, config: Keys, edits: Edits) -> tuple[Checkpoint, Model]:
    """The plain tensors and the model of a source that has Hugging Face's names already."""
    if any(one.dtype.code.startswith("F8") for one in run.tensors.values()) and not (
        edits.dtype or edits.quantize
    ):
        message = "it is quantized, and would be written dequantized"
        raise StratckptError(message, where=run.path, hint="give --dtype bfloat16")
    model = config_json.model_of(config, run.path)
    tensors = plain_tensors(run.tensors, config, model, run.path)
    model = as_transformers_loads(model, tensors)
    return replace(run, tensors=without_copies(tensors, model)), model


def model_to_export(
    origin: Origin, names: Collection[str], base: Keys | None, reading: Reading, where: object
) -> Model:
    """The model that was trained, with the trainer, head and MTP layers of parameter `names`."""
    model = trained_model(origin, base, reading, where)
    if not (named := origin.named):
        raise StratckptError(
            "its parameters are not named as any known family's",
            where=where,
            hint="--rename can give them MindFormers' names",
        )
    mtp = {name.split(".")[2] for name in names if name.startswith(f"{MTP_PREFIX}.")}
    keys: dict[str, object] = {option: named.holds(option) for option in NAMING_OPTIONS}
    keys |= {_TIED: model.holds(_TIED) and named.given[_TIED], "num_nextn_predict_layers": len(mtp)}
    if not origin.model:
        keys["qk_layernorm"] = model.holds("qk_layernorm") or named.holds("qk_layernorm")
    return replace(model.with_keys(keys), trainer=named.trainer)


def _taken_apart(
    run: Checkpoint, model: Model, rows: RowOrders, factors: Mapping[str, float]
) -> dict[str, Tensor]:
    """Plain Hugging Face tensors, of which those that `factors` names are multiplied."""
    parameters = {parameter.name: parameter for parameter in shared_parameters(model)}
    others = (name for name in parameter_names(run) if name not in parameters)
    unmapped = [n for n in others if not ((weight := model.weight(n)) and weight.is_counter)]
    shapes = {name: parameter.shape for name, parameter in parameters.items()}
    require_shapes(run.tensors, shapes, "the model's config", run.path)
    refuse_unmapped(unmapped, model.family.name, run.path)

    tensors: dict[str, Tensor] = {}
    for name, parameter in parameters.items():
        groups, roles = default_groups(parameter, model), list(parameter.weight.rows)
        groups = rows.groups(name, groups) if parameter.weight.groups else groups
        for number, one in enumerate(taken_apart(run.tensors[name], parameter, model, groups)):
            factor = factors.get(roles[number % len(roles)])
            tensors[one.name] = one if factor is None else building.scaled(one, factor)
    return tensors


def _zeros(tensors: Mapping[str, Tensor], model: Model) -> dict[str, Tensor]:
    """The biases and shared experts that transformers always has, and that the job did not."""
    zeros: dict[str, Tensor] = {}
    main = _main_dtype(tensors.values())
    for parameter in shared_parameters(model):
        weight = parameter.weight
        if weight.name.endswith("bias") or config_json.SHARED in weight.when:
            dtype = main if weight.is_trained else _FLOATS["float32"]
            absent = (pair for pair in tensors_of(parameter, model) if pair[0] not in tensors)
            zeros |= {name: building.constant(name, dtype, shape, 0) for name, shape in absent}
    return zeros


def _typed(tensors: Mapping[str, Tensor], model: Model, dtype: str | None) -> dict[str, Tensor]:
    """Cast as releases are: a module's weight and bias, but no other parameter, and no buffer."""
    result = dict(tensors)
    for parameter in shared_parameters(model):
        weight = parameter.weight
        is_module = weight.is_trained and next(iter(weight.rows)).endswith((".weight", ".bias"))
        if not (weight.is_table or (dtype and is_module)):
            continue
        new = _FLOATS[dtype] if dtype and is_module else BY_CODE["I64"]
        result |= {n: building.cast(tensors[n], new) for n, _ in tensors_of(parameter, model)}
    return result


def _main_dtype(tensors: Collection[Tensor]) -> DType:
    """The type of most elements. transformers loads all weights as one type."""
    elements: Counter[DType] = Counter()
    for tensor in tensors:
        elements[tensor.dtype] += tensor.nbytes // tensor.dtype.size
    return elements.most_common(1)[0][0]
