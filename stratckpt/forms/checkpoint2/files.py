"""The names of Checkpoint 2.0's folders and files."""

import re

from stratckpt.findings import FormatError
from stratckpt.forms.saves import WEIGHTS_FOLDER
from stratckpt.storage.documents import read_document
from stratckpt.storage.location import Location

METADATA = "metadata.json"
COMMON = "common.json"
LATEST = "latest_checkpointed_iteration.txt"
ADAPTER_MANIFEST = "mindformers_adapter_config.json"
"""A LoRA save's base model. It lies in the iteration's folder and in the parent too."""
WEIGHT_FILE = re.compile(r"(?:(.*)-)?(model|opt)-([0-9]{7})-([0-9]{7})\.[a-z]+", re.DOTALL)
_ITERATION = re.compile(r"iteration_([0-9]{1,18})")


def iteration_name(number: int) -> str:
    return f"iteration_{number:08d}"


def iteration_number(folder: Location) -> int | None:
    found = _ITERATION.fullmatch(folder.name)
    return int(found[1]) if found else None


def saving_ranks(file: Location) -> int:
    """How many ranks saved a file of this one's kind. 0 if it is not named as this form's are."""
    found = WEIGHT_FILE.fullmatch(file.name)
    return int(found[4]) if found else 0


def is_iteration(folder: Location) -> bool:
    return (folder / COMMON).is_file() or (
        (folder / METADATA).is_file()
        and any(WEIGHT_FILE.fullmatch(path.name) for path in folder.files())
    )


def iterations_in(path: Location) -> dict[int, Location]:
    """The iteration folders at or in `path` by number, the highest first."""
    for parent in (path, path / WEIGHTS_FOLDER):
        numbered = ((iteration_number(folder), folder) for folder in parent.folders())
        if found := {number: folder for number, folder in numbered if number is not None}:
            return dict(sorted(found.items(), reverse=True))
    return {}


def read_tracker(tracker: Location) -> str:
    """The tracker's text. Empty if it is missing, or a kill came while it was being rewritten."""
    try:
        return read_document(tracker).decode("utf-8-sig", "replace").strip()
    except (FileNotFoundError, FormatError):
        return ""


def tracked_number(tracker: Location) -> int | None:
    """The number of the iteration that the tracker names."""
    found = _ITERATION.fullmatch(f"iteration_{read_tracker(tracker)}")
    return int(found[1]) if found else None
