"""What an output's record remembers of a model: its sizes, its options and its forward pass."""

from dataclasses import replace
from typing import Any

from stratckpt.models import rope
from stratckpt.models.config_json import LENGTHS, TOKEN_IDS
from stratckpt.models.families import family_named
from stratckpt.models.forward import JobKeys, Trainer
from stratckpt.models.huggingface import OPTIONS
from stratckpt.models.model import Model

_FORWARD, _UNKNOWN, _PARTIAL = "forward", "unknown_keys", "lacks_sizes"


def remembered(model: Model) -> dict[str, Any]:
    """A JSON object from which `recalled` builds the same model."""
    family = model.family
    kept = {*family.defaults, *family.options, *OPTIONS, *TOKEN_IDS, *LENGTHS}
    kept |= {"tie_word_embeddings", "num_key_value_heads", "head_dim"}
    return {
        "model_type": family.name,
        **{key: value for key, value in model.given.items() if key in kept and _is_plain(value)},
        _FORWARD: dict(model.forward),
        **({_UNKNOWN: list(model.unknown_keys)} if model.unknown_keys else {}),
        **({} if model.has_default_sizes else {_PARTIAL: True}),
    }


def recalled(entry: object, trainer: Trainer = "graph") -> Model | None:
    """The model of a record's entry, of this version or of version 2."""
    if not isinstance(entry, dict) or not (family := family_named(entry.get("model_type"))):
        return None
    given = {
        key: value for key, value in entry.items() if key not in (_FORWARD, _UNKNOWN, _PARTIAL)
    }
    model = Model(family, given, trainer, has_default_sizes=not entry.get(_PARTIAL))
    if not isinstance(forward := entry.get(_FORWARD), dict):
        return _of_version_2(model)
    return replace(model, settled=forward, unknown_keys=tuple(map(str, entry.get(_UNKNOWN, ()))))


def _of_version_2(model: Model) -> Model:
    """Read the keys that version 2 kept, of a job or of a config.json.

    It kept `rope_scaling` and the kind of positions, but no key with their factors. It kept
    `rope_theta` even as a default, unless the job's config.json was missing.
    """
    rows, keys, job = model.family.forward, model.given, JobKeys(model.given, model.trainer)
    kinds = {job.get("position_embedding_type"), job.get("extend_method")} - {None, "rope"}
    # Only an import without a job set this key for every family.
    if "attn_proj_has_bias" in keys and not kinds:
        return replace(model, settled={row.key: row.in_config(keys) for row in rows})
    known = {row.key for row in rows if keys.keys() >= {*row.reads}}
    if is_whole := "rope_theta" in keys:
        known.add("routed_scaling_factor")
    if rope.stated_scaling(keys).keys() >= {"mscale", "mscale_all_dim", rope.ORIGINAL_LENGTH}:
        known |= {row.key for row in rows if rope.SCALING in row.reads}
    elif kinds:
        known -= {"rope_theta"} if "NTK" in kinds else set()
        model = replace(model, unknown_keys=("the factor of its scaled positions",))
    elif is_whole and not keys.get(rope.SCALING):
        known.add(rope.SCALING)
    settled = {row.key: row.in_job(job) for row in rows if row.key in known}
    return replace(model, has_default_sizes=is_whole, settled=settled)


def _is_plain(value: object) -> bool:
    """Whether JSON can hold it. YAML also has dates, and its mappings may have any keys."""
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)
