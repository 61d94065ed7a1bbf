"""A job's degrees and layers: reading them from its keys, and stating them as keys."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from stratckpt.jobs import keys
from stratckpt.jobs.config import Config
from stratckpt.jobs.parallelism import (
    Chunks,
    OptimizerShards,
    Parallelism,
    StagingError,
    even_chunks,
    in_rounds,
    offset_chunks,
)
from stratckpt.models import Trainer

KeySetting = tuple[str, Any, bool]
"""A key, its value, and whether that is MindFormers' default."""

FOLDING_SCHEDULER = "zero_bubble_v"
MANUAL_MODE = "MANUAL_PARALLEL"
"""MindSpore's stand-alone mode. By the name STAND_ALONE, the loader takes it for inference."""
_SECTIONS = ("parallel_config", "parallel", "runner_config", "parallelism", "training", "model")
_LAYER_RANGE = re.compile(r" *([0-9]{1,6}) *(?:- *([0-9]{1,6}) *)?")


def read_trainer(config: Config) -> Trainer | None:
    """The trainer that a YAML is for, or None if it is no job."""
    if not any(config.section(name) for name in _SECTIONS):
        return None
    return "pynative" if config.values.keys() & {"parallelism", "training"} else "graph"


def read_degrees(config: Config, trainer: Trainer) -> Parallelism:
    """The degrees as they are written, without the layers. A pynative job gets dp 1."""
    own = keys.KEYS[trainer]
    mp, pp, ep, cp = (config.count(own[name]) for name in ("mp", "pp", "ep", "cp"))
    interleaves = pp > 1 and (trainer == "pynative" or config.switch(keys.INTERLEAVES))
    size = config.count(own["opt_shard"], -1, least=-1)
    if trainer == "graph" and size <= 1:
        size = config.count(keys.OLD_SHARD_SIZE, -1, least=-1)
    # MindSpore ignores a size of 1, which leaves the default.
    shards: OptimizerShards = size if size > (1 if trainer == "graph" else 0) else "full"
    interleave = config.count(own["interleave"]) if interleaves else 1
    both = Parallelism(mp=mp, pp=pp, ep=ep, cp=cp, interleave=interleave, opt_shard=shards)
    if trainer == "pynative":
        dense_shards = config.count(own["dense_shards"], 0, least=0) or None
        return replace(both, trainer=trainer, dense_shards=dense_shards)
    return replace(
        both,
        dp=config.count(own["dp"]),
        opt_shard=shards if config.switch(keys.SHARDS_OPTIMIZER) else "off",
        opt_threshold_kib=config.count(keys.SHARDING_THRESHOLD, 64, least=0),
        folds_back=interleave == 2 and config.get(own["scheduler"]) == FOLDING_SCHEDULER,
    )


def is_data_parallel(config: Config) -> bool:
    """Whether the graph trainer's mode is plain data parallelism."""
    return str(config.get(keys.PARALLEL_MODE)).lower() in ("0", "data_parallel")


def cuts_nothing(config: Config) -> bool:
    """Whether the graph trainer's mode ignores the degrees. Inference cuts in any mode."""
    is_alone = config.get(keys.PARALLEL_MODE) in (MANUAL_MODE, "STAND_ALONE")
    return is_data_parallel(config) or (is_alone and config.get(keys.RUN_MODE) != "predict")


def is_parallel(config: Config, degrees: Parallelism) -> bool:
    """Whether the graph trainer runs MindSpore's parallel compiler on a job of these degrees."""
    is_on = degrees.devices > 1 or config.switch(keys.USE_PARALLEL)
    return degrees.trainer == "graph" and is_on and not cuts_nothing(config)


def read_chunks(config: Config, degrees: Parallelism, layers: int) -> Chunks:
    """The layers that the job deals to each chunk. Raises `StagingError`."""
    pp, interleave = degrees.pp, degrees.interleave
    given = config.get(keys.KEYS[degrees.trainer]["chunks"])
    if degrees.trainer == "graph" or pp == 1:
        return offset_chunks(given or 0, layers, pp, interleave)
    if given in (None, "auto"):
        if layers % (pp * interleave):
            raise StagingError(
                f"{layers} layers do not divide into {pp * interleave} equal chunks",
                hint='list each stage\'s layers, as in ["0-1", "2-4"]',
            )
        return even_chunks(layers, pp, interleave)
    stages = [str(stage).split(",") for stage in given] if isinstance(given, list) else []
    if len(stages) != pp or any(len(ranges) != interleave for ranges in stages):
        raise StagingError(f"expected {pp} strings, each with {interleave} ranges of layers")
    counts: list[int] = []
    for text in (ranges[turn] for turn in range(interleave) for ranges in stages):
        found = _LAYER_RANGE.fullmatch(text)
        if not found or not sum(counts) == int(found[1]) <= int(found[2] or found[1]):
            raise StagingError(f"{text[:20]!r} is not a range that starts at layer {sum(counts)}")
        counts.append(int(found[2] or found[1]) + 1 - sum(counts))
    if sum(counts) != layers:
        raise StagingError(f"it lists {sum(counts)} layers; the model has {layers}")
    return in_rounds(counts, pp)


def degree_settings(new: Parallelism) -> Iterator[KeySetting]:
    """The keys that state a parallelism. The launch rules add what else it needs."""
    own = keys.KEYS[new.trainer]
    for name in ("dp", "mp", "pp", "ep", "cp", "interleave"):
        if name in own:
            yield own[name], getattr(new, name), getattr(new, name) == 1
    size = {"full": -1, "off": 1}.get(str(new.opt_shard), new.opt_shard)
    if new.trainer == "pynative":
        yield own["opt_shard"], size, size == -1
        yield own["dense_shards"], new.dense_shards, new.dense_shards is None
        if new.chunks or new.pp == 1:
            ranges = _layer_ranges(new) if new.pp > 1 and new.offset else "auto"
            yield own["chunks"], ranges, ranges == "auto"
        return
    yield keys.SHARDS_OPTIMIZER, size != 1, size == 1
    if size != 1:
        yield own["opt_shard"], size, size == -1
        if new.opt_threshold_kib is not None:
            yield keys.SHARDING_THRESHOLD, new.opt_threshold_kib, new.opt_threshold_kib == 64
    if new.interleave > 1:
        yield keys.INTERLEAVES, True, False
    if new.folds_back:
        yield own["scheduler"], FOLDING_SCHEDULER, False
    if new.chunks or new.pp == 1:
        yield own["chunks"], new.offset, not new.offset


def needed_keys(config: Config, settings: Iterable[KeySetting]) -> keys.Keys:
    """The settings without those defaults that the job leaves out too."""
    return {key: value for key, value, is_default in settings if not is_default or config.get(key)}


def _layer_ranges(new: Parallelism) -> list[str]:
    counts = [count for row in new.chunks for count in row]
    ranges = [f"{end - n}-{end - 1}" for n, end in zip(counts, accumulate(counts), strict=True)]
    return [",".join(ranges[stage :: new.pp]) for stage in range(new.pp)]
