"""Keeping the learning rate of each sample when the devices or the batch change."""

from fractions import Fraction
from math import inf

from stratckpt.jobs import keys
from stratckpt.jobs.batch import read_batch
from stratckpt.jobs.config import Config
from stratckpt.jobs.degrees import is_parallel
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.models import Trainer

_SCALES, _SCALE_FACTOR = "lr_scale", "lr_scale_factor"
_GROUPS = "grouped_lr_schedule"


def rate_scale(config: Config, degrees: Parallelism) -> Fraction:
    """What the graph trainer multiplies the learning rate by, under `lr_scale`."""
    factor = _scale_factor(config, degrees)
    if factor is None:
        return Fraction(1)
    return read_batch(config, degrees).size * _readers(config, degrees) / factor


def scale_keys(before: Config, old: Parallelism, after: Config, new: Parallelism) -> keys.Keys:
    """The `lr_scale_factor` with which the rate follows the global batch, but not the devices."""
    factor = _scale_factor(before, old)
    if factor is None:
        return {}
    kept = factor * _readers(after, new) / _readers(before, old)
    spelling = int(kept) if kept.denominator == 1 else float(kept)
    return {} if kept == factor else {_SCALE_FACTOR: spelling}


def schedule_keys(config: Config, trainer: Trainer, old_batch: int, new_batch: int) -> keys.Keys:
    """The lengths in steps that cover the same samples at a new batch.

    On loading, the trainer rescales the step but none of these.
    """

    def rescaled(name: object, value: object) -> object:
        if isinstance(value, dict):
            return {key: rescaled(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [rescaled(name, item) for item in value]
        if type(value) is int and value > 0 and str(name).endswith("steps"):
            return max(round(Fraction(value * old_batch, new_batch)), 1)
        return value

    return {key: rescaled(key, x) for key, x in schedule_sections(config, trainer).items()}


def schedule_sections(config: Config, trainer: Trainer) -> keys.Keys:
    """The keys that give the learning rate's course, and the length of the training."""
    sections = keys.KEYS[trainer]["schedule"], _GROUPS, keys.STEPS
    return {key: config.get(key) for key in sections if config.get(key)}


def _scale_factor(config: Config, degrees: Parallelism) -> Fraction | None:
    factor = config.values.get(_SCALE_FACTOR, 256)
    if degrees.trainer != "graph" or not config.get(_SCALES) or factor is None:
        return None
    if type(factor) not in (int, float) or not 0 < factor < inf:
        raise config.bad_value(_SCALE_FACTOR, "a number above 0")
    return Fraction(factor)


def _readers(config: Config, degrees: Parallelism) -> int:
    """How many devices read each sample: all of them under `full_batch`, else one replica's."""
    loader = config.section(keys.KEYS["graph"]["data_loader"])
    is_dealt = (
        isinstance(config.get(keys.DATASET_STRATEGY), list)
        or loader.get("type") == "BlendedMegatronDatasetDataLoader"
        or loader.get("create_attention_mask")
        or loader.get("create_compressed_eod_mask")
        or "PackingHandler" in str(loader.get("handler"))
        or not is_parallel(config, degrees)
    )
    return degrees.devices // degrees.dp if is_dealt else degrees.devices
