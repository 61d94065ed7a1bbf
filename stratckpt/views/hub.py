"""Hugging Face tensors in their plainest form, which import starts from and export ends with."""

import re
from collections.abc import Collection, Iterable, Mapping

from stratckpt.checkpoint.model import Tensor
from stratckpt.checkpoint.view import Scale
from stratckpt.core import names
from stratckpt.core.box import Box, Shape
from stratckpt.core.patterns import fold
from stratckpt.errors import StratckptError
from stratckpt.models.huggingface import ConfigJson
from stratckpt.text import counted, dims, some
from stratckpt.views.building import dequantized, permuted, split
from stratckpt.weights.dtypes import BY_CODE

SCALE_SUFFIX = "_scale_inv"
_ADAPTER = re.compile(r"lora_(a|b|embedding|magnitude)|mindpet_delta|adapter_config", re.IGNORECASE)
_STACKED = re.compile(r"(.*\.mlp\.experts)\.(gate_up|down)_proj", re.DOTALL)
_RECOMPUTED = ".rotary_emb.inv_freq"


def plain_tensors(
    tensors: Mapping[str, Tensor], config: ConfigJson, where: object
) -> dict[str, Tensor]:
    """Dequantized, with one tensor for each expert, and without what a loader recomputes."""
    plain: dict[str, Tensor] = {}
    for name, tensor in _dequantized(tensors, config, where).items():
        stacked = _STACKED.fullmatch(name)
        if stacked and len(tensor.shape) == 3:
            plain |= {one.name: one for one in _unstacked(tensor, stacked[1], stacked[2])}
        elif not name.endswith(_RECOMPUTED):
            plain[name] = tensor
    return plain


def refuse_adapters(found: Iterable[str], where: object) -> None:
    if adapters := [name for name in found if _ADAPTER.search(name)]:
        raise StratckptError(
            f"it has LoRA adapters, which have no mapping: {some(fold(adapters), 2)}",
            where=where,
            hint="merge them into the base weights first",
        )


def refuse_unmapped(unmapped: Collection[str], family: str, where: object) -> None:
    if unmapped:
        raise StratckptError(
            f"{counted(len(unmapped), 'tensor')} with no mapping in this {family} model: "
            f"{_listed(unmapped)}",
            where=where,
            hint="check the model's sizes and options; --exclude leaves tensors out",
        )


def require_shapes(
    tensors: Mapping[str, Tensor], expected: Mapping[str, Shape], stated_by: str, where: object
) -> None:
    """transformers makes up a missing tensor with only a warning, so none may be missing."""
    for name, shape in expected.items():
        if name in tensors and (found := tensors[name].shape) != shape:
            raise StratckptError(
                f"{name} has shape {dims(found)}; {stated_by} gives {dims(shape)}",
                where=where,
                hint="check that both are one model's; --vocab pads or trims a vocabulary",
            )
    if missing := [name for name in expected if name not in tensors]:
        raise StratckptError(
            f"it lacks {counted(len(missing), 'tensor')} that {stated_by} calls for: "
            f"{_listed(missing)}",
            where=where,
            hint="check that both are one model's",
        )


def _listed(found: Iterable[str]) -> str:
    return some(sorted(found, key=names.natural_order), 3)


def _dequantized(
    tensors: Mapping[str, Tensor], config: ConfigJson, where: object
) -> dict[str, Tensor]:
    settings = config.get("quantization_config") or {}
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    if settings and method != "fp8":
        raise StratckptError(f"it is quantized with {method!r:.40}; only fp8 is read", where=where)
    result = dict(tensors)
    for name, tensor in tensors.items():
        if not tensor.dtype.code.startswith("F8"):
            continue
        factors = result.pop(name + SCALE_SUFFIX, None)
        block = settings.get("weight_block_size", [])
        is_block = isinstance(block, list) and [type(n) for n in block] == [int, int]
        if not (factors and is_block and min(block) > 0 and len(tensor.shape) == 2):
            raise StratckptError(
                f"{name} is FP8, but is not a matrix with a {name}{SCALE_SUFFIX} and a "
                "quantization_config.weight_block_size",
                where=where,
            )
        scale = Scale(factors, tuple(block))
        expected = scale.box_for(Box.whole(tensor.shape)).shape
        if (factors.shape, factors.dtype.code) != (expected, "F32"):
            raise StratckptError(
                f"{factors.name} is {factors.dtype.name} {dims(factors.shape)}; blocks of "
                f"{dims(block)} need Float32 {dims(expected)}",
                where=where,
            )
        result[name] = dequantized(tensor, scale, BY_CODE["BF16"])
    return result


def _unstacked(tensor: Tensor, prefix: str, kind: str) -> Iterable[Tensor]:
    """transformers 5 may save `[E, 2F, H]`, gate first, and `[E, H, F]`."""
    (experts, rows, _), whole = tensor.shape, Box.whole(tensor.shape)
    parts = {"gate": rows // 2, "up": rows - rows // 2} if kind == "gate_up" else {"down": rows}
    for expert in range(experts):
        lengths = {f"{prefix}.{expert}.{part}_proj.weight": n for part, n in parts.items()}
        segments = split(tensor, lengths, dim=1, within=whole.with_rows(expert, expert + 1))
        yield from (permuted(segment, (1, 2)) for segment in segments)
