"""Hugging Face tensors in their plainest form, which import starts from and export ends with.

They are dequantized and have the release's names. There is one for each expert, and one for each
element of a vector that MindFormers keeps as several parameters.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from stratckpt.checkpoint.model import Tensor
from stratckpt.core.box import Box, Shape
from stratckpt.errors import StratckptError
from stratckpt.models import Model
from stratckpt.models.forward import Keys
from stratckpt.models.huggingface import mtp_copies
from stratckpt.text import dims
from stratckpt.views.building import (
    Scale,
    block_counts,
    dequantized,
    joined,
    permuted,
    renamed,
    split,
)
from stratckpt.views.hub import SCALE_SUFFIX
from stratckpt.weights.dtypes import BY_CODE

QUANTIZATION = "quantization_config"
QUANTIZATION_KEYS = (QUANTIZATION, "expert_dtype")
_FP4_BLOCK = (1, 32)
_SCALE_TYPES = ("F32", "BF16", "F16", "F8_E8M0")
_STACKED = re.compile(r"(.*\.mlp\.experts)\.(gate_up|down)_proj", re.DOTALL)
_ELEMENT = re.compile(r"(.*)\[([0-9])\]", re.DOTALL)
_RECOMPUTED = ".rotary_emb.inv_freq"


def plain_tensors(
    tensors: Mapping[str, Tensor], config: Keys, model: Model, where: object
) -> dict[str, Tensor]:
    """The tensors of a folder, whose `config` describes `model`, without what loaders recompute."""
    hub, unquantized = model.family.hub, dequantized_tensors(tensors, config, where)
    plain = plain_names(unquantized, model, where)
    if model.holds("tie_word_embeddings") and hub.embedding not in plain and hub.head in plain:
        plain[hub.embedding] = renamed(plain.pop(hub.head), hub.embedding)
    return plain


def plain_names(tensors: Mapping[str, Tensor], model: Model, where: object) -> dict[str, Tensor]:
    """Any of a model's unquantized tensors, taken apart and under the release's names."""
    vectors = _split_vectors(model)
    plain: dict[str, Tensor] = {}
    for tensor in _unstacked(tensors.values()):
        name = model.family.hub.released_name(tensor.name)
        if name in plain:
            raise StratckptError(f"it has {name} twice, once as {tensor.name}", where=where)
        if tensor.shape == (vectors.get(name.rpartition(".")[2]),):
            lengths = {f"{name}[{n}]": 1 for n in range(tensor.shape[0])}
            plain |= {one.name: one for one in split(tensor, lengths)}
        elif not name.endswith(_RECOMPUTED):
            plain[name] = renamed(tensor, name)
    return plain


def without_copies(plain: Mapping[str, Tensor], model: Model) -> dict[str, Tensor]:
    """Plain tensors, less the embedding and the head that each MTP layer repeats."""
    copies = mtp_copies(model)
    return {name: tensor for name, tensor in plain.items() if name not in copies}


def released_tensors(plain: Mapping[str, Tensor], model: Model) -> dict[str, Tensor]:
    """Plain tensors as the family's release has them: with whole vectors, and MTP's copies."""
    tensors = with_whole_vectors(plain)
    return tensors | {name: renamed(tensors[of], name) for name, of in mtp_copies(model).items()}


def with_whole_vectors(plain: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors, vectors = dict(plain), defaultdict(list)
    for found in sorted(filter(None, map(_ELEMENT.fullmatch, plain)), key=lambda found: found[0]):
        vectors[found[1]].append(tensors.pop(found[0]))
    return tensors | {name: joined(name, parts) for name, parts in vectors.items()}


def is_readable(config: Keys) -> bool:
    """Whether a model is not quantized, or is so in a way that `plain_tensors` reads."""
    return not config.get(QUANTIZATION) or _method(config) == "fp8"


def _method(config: Keys) -> object:
    settings = config[QUANTIZATION]
    return settings.get("quant_method") if isinstance(settings, dict) else None


def _split_vectors(model: Model) -> dict[str, int]:
    """The lengths of the vectors whose elements are parameters, by their name within a layer."""
    names = (name for weight in model.family.weights for name in weight.rows)
    return {found[1]: int(found[2]) + 1 for found in map(_ELEMENT.fullmatch, names) if found}


def dequantized_tensors(
    tensors: Mapping[str, Tensor], config: Keys, where: object
) -> dict[str, Tensor]:
    """`tensors`, with bfloat16 in place of FP8 and FP4 matrices and their scales."""
    if not is_readable(config):
        message = f"it is quantized with {_method(config)!r:.40}; only fp8 is read"
        raise StratckptError(message, where=where)
    block = (config.get(QUANTIZATION) or {}).get("weight_block_size", [])
    is_block = isinstance(block, list) and [type(n) for n in block] == [int, int] and min(block) > 0
    result = dict(tensors)
    for name, tensor in tensors.items():
        is_fp4 = tensor.dtype.code in ("I8", "U8") and bool(config.get(QUANTIZATION))
        if tensor.dtype.code in _SCALE_TYPES or not (is_fp4 or tensor.dtype.code.startswith("F8")):
            continue
        names = name + SCALE_SUFFIX, name.removesuffix("weight") + "scale"
        scales = result.pop(names[0], None) or result.pop(names[1], None)
        if not (scales and is_block and len(tensor.shape) == 2):
            raise StratckptError(
                f"{name} is {tensor.dtype.name}, but is not a matrix with a {names[0]} and a "
                f"{QUANTIZATION}.weight_block_size",
                where=where,
            )
        shape = tensor.shape[0], tensor.shape[1] * (2 if is_fp4 else 1)
        scale = Scale(scales, _FP4_BLOCK if is_fp4 else tuple(block))
        _require_scales(scale, shape, where)
        result[name] = dequantized(tensor, scale, BY_CODE["BF16"])
    return result


def _require_scales(scale: Scale, shape: Shape, where: object) -> None:
    scales, block = scale
    expected = block_counts(shape, block)
    if scales.shape != expected or scales.dtype.code not in _SCALE_TYPES:
        raise StratckptError(
            f"{scales.name} is {scales.dtype.name} {dims(scales.shape)}; blocks of {dims(block)} "
            f"need {dims(expected)} floating-point scales",
            where=where,
        )


def _unstacked(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """transformers 5 may save all experts as `[E, 2F, H]`, gate first, and `[E, H, F]`."""
    for tensor in tensors:
        if (
            not (found := _STACKED.fullmatch(tensor.name))
            or len(tensor.shape) != 3
            or 0 in tensor.shape
        ):
            yield tensor
            continue
        (experts, rows, _), whole = tensor.shape, Box.whole(tensor.shape)
        halves = {"gate": rows // 2, "up": rows - rows // 2}
        parts = halves if found[2] == "gate_up" else {"down": rows}
        for expert in range(experts):
            lengths = {f"{found[1]}.{expert}.{part}_proj.weight": n for part, n in parts.items()}
            segments = split(tensor, lengths, dim=1, within=whole.with_rows(expert, expert + 1))
            yield from (permuted(segment, (1, 2)) for segment in segments)
