"""The refusals of tensors that a family's tables do not describe."""

import re
from collections.abc import Collection, Iterable, Mapping

from stratckpt.checkpoint.model import Tensor
from stratckpt.core import names
from stratckpt.core.box import Shape
from stratckpt.core.patterns import fold
from stratckpt.errors import StratckptError
from stratckpt.text import counted, dims, some

SCALE_SUFFIX = "_scale_inv"
_ADAPTER = re.compile(r"lora_(a|b|embedding|magnitude)|mindpet_delta|adapter_config", re.IGNORECASE)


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
            f"{listed(unmapped)}",
            where=where,
            hint="check the model's sizes and options; --exclude leaves tensors out",
        )


def require_shapes(
    tensors: Mapping[str, Tensor], expected: Mapping[str, Shape], stated_by: str, where: object
) -> None:
    """Raise unless every `expected` tensor is there, in its shape."""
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
            f"{listed(missing)}",
            where=where,
            hint="check that both are one model's",
        )


def listed(found: Iterable[str]) -> str:
    return some(sorted(found, key=names.natural_order), 3)
