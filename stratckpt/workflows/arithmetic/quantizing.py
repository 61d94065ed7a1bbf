"""A Hugging Face model with its projections in FP8, as DeepSeek's and Qwen's releases have them."""

import json
from dataclasses import replace

from stratckpt.core.names import natural_order
from stratckpt.errors import StratckptError
from stratckpt.forms.huggingface import encoded
from stratckpt.models.huggingface import CONFIG, quantized_names
from stratckpt.views import building
from stratckpt.views.hub import SCALE_SUFFIX
from stratckpt.views.huggingface.plain import QUANTIZATION
from stratckpt.views.viewed import Viewed
from stratckpt.weights.dtypes import PLAIN_FLOATS

BLOCK = 128, 128


def quantized(viewed: Viewed) -> Viewed:
    """An exported model in FP8, with a config.json that says so."""
    exported, model = viewed.checkpoint, viewed.origin.model
    assert model
    tensors, wanted = dict(exported.tensors), quantized_names(model)
    for name in filter(wanted.__contains__, exported.tensors):
        if (dtype := tensors[name].dtype).code not in PLAIN_FLOATS:
            message = f"{name} is {dtype.name}; only floats can be quantized"
            raise StratckptError(message, where=exported.path)
        pair = building.quantized(tensors[name], BLOCK, name + SCALE_SUFFIX)
        tensors |= {tensor.name: tensor for tensor in pair}
    # A loader takes every linear layer for quantized unless it is listed.
    matrices = {name for name, tensor in exported.tensors.items() if len(tensor.shape) == 2}
    others = {name.removesuffix(".weight") for name in {model.family.hub.head, *matrices} - wanted}
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(BLOCK),
        "modules_to_not_convert": sorted(others, key=natural_order),
    }
    config = json.loads(viewed.documents[CONFIG]) | {QUANTIZATION: settings}
    documents = {**viewed.documents, CONFIG: encoded(config)}
    return replace(viewed, checkpoint=replace(exported, tensors=tensors), documents=documents)
