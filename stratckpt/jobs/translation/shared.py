"""The steps of a translation that are the same in both directions."""

from collections.abc import Iterable
from typing import Any

from stratckpt.jobs.translation import table
from stratckpt.jobs.translation.carrier import Carrier
from stratckpt.jobs.translation.table import Pair
from stratckpt.models import Trainer

NO_DATA = "The job that this came from names no data, so neither does this: add train_dataset"


def other_trainer(trainer: Trainer) -> Trainer:
    return "pynative" if trainer == "graph" else "graph"


def carry(carrier: Carrier, pairs: Iterable[Pair]) -> None:
    """Carry settings over. Where the trainers' defaults differ, the old one is written out."""
    old = carrier.job.trainer
    for pair in pairs:
        carrier.put(pair.key(other_trainer(old)), carrier.take(pair.key(old), pair.default(old)))


def carry_optimizer(carrier: Carrier) -> str:
    """Carry over an optimizer that both trainers have, and give its type."""
    kind = str(carrier.take("optimizer.type", "AdamW"))
    if kind not in table.OPTIMIZERS:
        carrier.lose("optimizer.type", f"the other trainer has no {kind:.40}, and would use AdamW")
        kind = "AdamW"
    carrier.put("optimizer.type", kind)
    carry(carrier, table.OPTIMIZERS[kind])
    return kind


def model_keys(carrier: Carrier, stated: dict[str, Any]) -> dict[str, Any]:
    """The model's keys for the other trainer, without those that place its layers."""
    job, new = carrier.job, other_trainer(carrier.job.trainer)
    keys = {name: x for name, x in stated.items() if name not in ("offset", "pp_interleave_num")}
    for name in table.MODEL_ONLY[job.trainer]:
        if value := keys.pop(name, None):
            carrier.lose_key(f"{job.key('model')}.{name}", value)
    if keys.pop(table.ROTARY_POSITIONS.key(job.trainer), None):
        keys[table.ROTARY_POSITIONS.key(new)] = True
    return keys | {name: value for name, value in table.SPELLING.items() if name in keys}


def loader_keys(carrier: Carrier, key: str) -> dict[str, Any]:
    """The section that names the data. Both trainers hand it to the same loader."""
    loader = carrier.take_section(key)
    if loader and loader.get("type") not in table.LOADERS:
        carrier.lose_key(f"{key}.type", loader.get("type"))
    return loader


def names_data(loader: dict[str, Any]) -> bool:
    """Whether the loader's section names the data. Some jobs give their data in code."""
    return bool(loader.keys() - {"type"})


def is_shuffled(loader: dict[str, Any]) -> bool:
    return bool(loader.get("shuffle"))


def steps_per_epoch(loader: dict[str, Any], batch_size: int) -> int | None:
    """An epoch's steps. None unless the YAML shows the data's size, as it does for Megatron's."""
    sizes = loader.get("sizes")
    if loader.get("type") == table.MEGATRON and isinstance(sizes, list) and sizes:
        return (sizes[0] // batch_size or None) if type(sizes[0]) is int else None
    return None
