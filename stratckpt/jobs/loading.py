"""How a job loads a folder: what its keys say, and the keys that make it load another."""

import posixpath
from dataclasses import dataclass
from typing import Any, Literal

from stratckpt.jobs import keys
from stratckpt.jobs.config import Config
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.models import Trainer


@dataclass(frozen=True)
class Loading:
    """The way in which a job loads one kind of folder."""

    file_format: Literal["ckpt", "safetensors"]
    is_checkpoint2: bool = False
    """Whether `checkpoint.load_path` names it. That loader reshards by itself."""
    cuts_on_load: bool = False
    """Whether its tensors are whole, so that the job cuts them under `auto_trans_ckpt`."""


CKPT_RANKS = Loading("ckpt")
SAFETENSORS_RANKS = Loading("safetensors")
UNIFIED = Loading("safetensors", cuts_on_load=True)
CHECKPOINT2 = Loading("safetensors", is_checkpoint2=True)

OLD_LOAD_PATH, RESUMES = "load_checkpoint", "resume_training"
HEALTH_THRESHOLD = "monitor_config.health_checkpoint.embedding_local_norm_threshold"
_OLD_HEALTH_SWITCH = "use_checkpoint_health_monitor"
_FILE_FORMAT, _OLD_FORMS = "load_ckpt_format", "use_legacy_format"
_LISTS_ONLY_TRAINED = "parallel.strategy_ckpt_config.only_trainable_params"
_SAVER_KEYS = {
    "prefix": "prefix",
    "save_max": "keep_checkpoint_max",
    "save_interleaved_steps": "save_checkpoint_steps",
    "save_remove_redundancy": "remove_redundancy",
    "async_save": "async_save",
    "save_path": "directory",
}
"""The keys of the checkpoint: block, and what the CheckpointMonitor callback calls them."""
_LOADER_KEYS = {"load_balanced": "balanced_load", "reshard_worker_num": "reshard_worker_num"}


def read_loading(config: Config, trainer: Trainer) -> Loading | None:
    """The way in which the job loads, if it names one."""
    if trainer == "pynative" or config.section(keys.CHECKPOINT) or config.get(_OLD_FORMS) is False:
        return CHECKPOINT2
    named = config.get(_FILE_FORMAT)
    if named not in (None, "ckpt", "safetensors"):
        raise config.bad_value(_FILE_FORMAT, "ckpt or safetensors")
    return Loading(named) if named else None


def read_resumes(config: Config, trainer: Trainer) -> bool:
    """Whether the job loads the optimizer's state and its place in the data."""
    skips = trainer == "graph" and not config.get(RESUMES)
    return not config.switch(keys.SKIPS_OPTIMIZER, default=skips)


def read_load_path(config: Config, trainer: Trainer) -> str | None:
    """The folder that the job loads. The health monitor overrides the one that it names."""
    if has_health_monitor(config, trainer) and read_resumes(config, trainer):
        return posixpath.join(output_folder(config), "checkpoint")
    old = config.get(OLD_LOAD_PATH) if trainer == "graph" else None
    return str(config.get(keys.LOAD_PATH, old) or "") or None


def has_health_monitor(config: Config, trainer: Trainer) -> bool:
    """Whether a resume would take the latest healthy save under the job's `output_dir`."""
    is_on = trainer == "graph" and (config.get(HEALTH_THRESHOLD) or config.get(_OLD_HEALTH_SWITCH))
    return bool(is_on) and read_loading(config, trainer) == CHECKPOINT2


def output_folder(config: Config) -> str:
    return str(config.get(keys.OUTPUT_DIR) or "./output")


def is_recent(config: Config, trainer: Trainer) -> bool:
    """Whether the job has keys that MindFormers 1.6 lacks."""
    return (
        read_loading(config, trainer) == CHECKPOINT2
        or _OLD_FORMS in config.values
        or "use_interleaved_weight_layout_mlp" in config.section(keys.KEYS[trainer]["model"])
    )


def loading_keys(
    loading: Loading, trainer: Trainer, path: str, config: Config | None, *, resumes: bool
) -> keys.Keys:
    """The keys that make a job load `path`. Without a `config`, they work in any job."""

    def where_set(values: keys.Keys) -> keys.Keys:
        return {key: value for key, value in values.items() if config and config.get(key)}

    block = {keys.LOAD_PATH: path, keys.SKIPS_OPTIMIZER: not resumes}
    if trainer == "pynative":
        return block
    plain = {OLD_LOAD_PATH: path, _FILE_FORMAT: loading.file_format, RESUMES: resumes}
    found = where_set({"only_save_strategy": False})
    if loading.is_checkpoint2:
        found |= where_set({keys.RESHARDS_ON_LOAD: False})
        if resumes:
            found |= where_set({HEALTH_THRESHOLD: None, _OLD_HEALTH_SWITCH: False})
        if not config:
            return {**block, _FILE_FORMAT: loading.file_format, keys.RESHARDS_ON_LOAD: False}
        # MindFormers 1.8 has no block, and asks for this loader with `use_legacy_format`.
        if not config.get(keys.CHECKPOINT) and read_loading(config, trainer) == loading:
            return plain | found
        stale = where_set(plain) | ({OLD_LOAD_PATH: path} if config.get(RESUMES) else {})
        return {**block, _FILE_FORMAT: loading.file_format, **found, **stale}
    found |= plain | {keys.RESHARDS_ON_LOAD: loading.cuts_on_load, "remove_redundancy": False}
    if loading.cuts_on_load:  # The job loads only what its own strategy lists.
        found[_LISTS_ONLY_TRAINED] = False
    cleared = {"src_strategy_path_or_dir": "", keys.CHECKPOINT: None}
    if not config:
        return found | cleared | {_OLD_FORMS: True}
    found |= where_set(cleared) | _without_block(config)
    return found | ({_OLD_FORMS: True} if config.get(_OLD_FORMS) is False else {})


def launch_keys(new: Parallelism, loading: Loading) -> keys.Keys:
    """The switches that a loader needs. Rank folders of safetensors need a parallel job."""
    if new.trainer != "graph":
        return {}
    if new.devices > 1 or loading == SAFETENSORS_RANKS:
        return {keys.USE_PARALLEL: True}
    return {keys.USE_PARALLEL: False, keys.RESHARDS_ON_LOAD: False} if loading == UNIFIED else {}


def misloads_fused_state(config: Config, degrees: Parallelism) -> bool:
    """Whether a resume from Checkpoint 2.0 would stop at the fused AdamW's moments.

    MindSpore finds a moment's stage by its prefix, and lacks `exp_avg`. So the last stage is given
    slices of moments that it holds whole.
    """
    is_fused = any(map(config.get, keys.FUSED_OPTIMIZER))
    is_sharded = degrees.opt_shard != "off" and degrees.replicas > 1
    is_cut = degrees.mp > 1 or degrees.ep > 1 or is_sharded
    return degrees.trainer == "graph" and degrees.pp > 1 and is_fused and is_cut


def is_saver(callback: object) -> bool:
    return isinstance(callback, dict) and callback.get("type") == "CheckpointMonitor"


def _without_block(config: Config) -> keys.Keys:
    """The settings of the checkpoint: block, in the keys that a job without one reads."""
    block = {name: x for name, x in config.section(keys.CHECKPOINT).items() if x is not None}
    found = {old: block[name] for name, old in _LOADER_KEYS.items() if name in block}
    callbacks = config.get(keys.CALLBACKS)
    if block and isinstance(callbacks, list):
        saving: dict[str, Any] = {old: block[x] for x, old in _SAVER_KEYS.items() if x in block}
        if "directory" in saving:  # The callback adds checkpoint/ to it.
            folder = str(saving["directory"]).rstrip("/")
            saving["directory"] = folder.removesuffix("/checkpoint")
        saving["checkpoint_format"] = "safetensors"
        found[keys.CALLBACKS] = [one | saving if is_saver(one) else one for one in callbacks]
    return found
