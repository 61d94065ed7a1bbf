"""Making the paths that a job reads absolute, so that it can be launched from any folder."""

import glob
import os.path
from typing import Any

from stratckpt.jobs import keys
from stratckpt.jobs.config import Config

_SECTIONS = "train_dataset eval_dataset processor context checkpoint".split()
_INPUTS = """data_path dataset_dir dataset_files data_dir data_files path path_to_cache vocab_file
    merges_file tokenizer_file pretrained_model_dir parallel_speed_up_json_path
    base_load_path""".split()


def absolute_path_keys(config: Config) -> keys.Keys:
    """The sections with each relative input that is there: from the working folder, or beside
    the YAML. A path that is in neither place stays as it is.
    """
    folders = [os.curdir] + ([] if config.path.store.is_remote else [str(config.path.parent)])

    def anchored(value: Any, is_input: bool) -> Any:
        if isinstance(value, dict):
            return {key: anchored(x, is_input or key in _INPUTS) for key, x in value.items()}
        if isinstance(value, list):
            return [anchored(item, is_input) for item in value]
        if not (is_input and isinstance(value, str) and _is_relative(value)):
            return value
        found = (folder for folder in folders if _is_there(folder, value))
        return next((os.path.normpath(f"{os.path.realpath(x)}/{value}") for x in found), value)

    return {name: anchored(config.get(name), False) for name in _SECTIONS if config.get(name)}


def _is_relative(text: str) -> bool:
    is_weight = text.replace(".", "", 1).isdigit()  # Megatron data lists one before each path.
    return bool(text) and not (is_weight or text.startswith(("/", "~")) or "\0" in text)


def _is_there(folder: str, name: str) -> bool:
    """Whether a file in `folder` goes by `name`.

    Megatron data is named by the start of its files' names, and other data by a pattern.
    """
    patterns = glob.escape(name), f"{glob.escape(name)}.idx", name
    return any(next(glob.iglob(pattern, root_dir=folder), None) for pattern in patterns)  # noqa: PTH207
