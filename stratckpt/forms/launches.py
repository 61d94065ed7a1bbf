"""The folders that `resume` makes, one for each launch, and the record in each.

OUTPUT_DIR/launch_0001/start/       the resharded save that the launch loads, if it needed one
                       job.yaml
                       launch.json  written last: without it the folder does not count
                       checkpoint/, strategy/    the trainer's
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stratckpt.findings import FormatError
from stratckpt.forms.saves import WEIGHTS_FOLDER
from stratckpt.storage.documents import check_schema, not_json, read_document
from stratckpt.storage.location import Location

START = "start"
RECORD = "launch.json"
LOCK = ".stratckpt-lock"
"""In the run's folder. `resume` and `prune` hold it while they change what is there."""
_VERSION = 1
_FOLDER = re.compile(r"launch_([0-9]{4,9})")


class SaveId(NamedTuple):
    """Names a save, and gives its place in training, which outlasts its files."""

    text: str
    """What `--step` takes to select it: its path from the run's folder, or else its whole path."""
    global_step: int | None
    samples: int | None


class Skip(NamedTuple):
    """Batches of data that training passes over."""

    global_step: int
    """That of the save after which they come."""
    batches: int
    samples: int
    """How many those batches held, which stays true when the batch changes."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What one start of a job went on from."""

    loaded: SaveId | None
    """None for a first launch."""
    devices: int
    is_rollback: bool = False
    """Whether the saves after `loaded` were given up on purpose."""
    not_finite: tuple[str, ...] = ()
    """The `SaveId.text` of each save that was found to hold a NaN or an infinity."""
    skips: tuple[Skip, ...] = ()
    """All that are in force, with those of earlier launches."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What else `resume` needs to remember, as JSON."""

    def encoded(self) -> bytes:
        document = {
            "version": _VERSION,
            "loaded": self.loaded and self.loaded._asdict(),
            "devices": self.devices,
            "is_rollback": self.is_rollback,
            "not_finite": self.not_finite,
            "skips": [skip._asdict() for skip in self.skips],
            "notes": self.notes,
        }
        return json.dumps(document, indent=1, sort_keys=True).encode() + b"\n"


def launch_folder(root: Location, number: int) -> Location:
    return root / f"launch_{number:04d}"


def launch_number(folder: Location) -> int | None:
    found = _FOLDER.fullmatch(folder.name)
    return int(found[1]) if found else None


def launch_folders(root: Location) -> dict[int, Location]:
    """The launch folders in `root` by number, the first launch first, with or without a record."""
    numbered = ((launch_number(folder), folder) for folder in root.folders())
    return dict(sorted((number, folder) for number, folder in numbered if number is not None))


def last_launch(root: Location) -> int:
    """The number of the last launch in `root` that has a record, or 0."""
    folders = reversed(launch_folders(root).items())
    return next((number for number, folder in folders if (folder / RECORD).is_file()), 0)


def launch_roots(run: Location) -> list[Location]:
    """The folders of a run that hold launches, the one with the last launch first.

    A pynative job often saves in `checkpoint`, within the folder that a graph job would name.
    """
    last = {root: last_launch(root) for root in (run, run / WEIGHTS_FOLDER) if root.is_dir()}
    return sorted(filter(last.get, last), key=last.__getitem__, reverse=True)


def read_launch(folder: Location) -> Launch | None:
    """The record in a launch's folder. None where `resume` has not finished preparing it."""
    if not (path := folder / RECORD).is_file():
        return None
    try:
        document = json.loads(read_document(path))  # A path in it may not be UTF-8.
    except (ValueError, RecursionError) as error:
        raise not_json(error, path) from None
    if not isinstance(document, dict) or document.get("version") != _VERSION:
        raise FormatError(
            "this record of a launch is damaged, or from a later release of stratckpt",
            where=path,
            hint="copy it again, or upgrade stratckpt",
        )
    check_schema(document, "launch", path)
    return Launch(
        loaded=document["loaded"] and SaveId(**document["loaded"]),
        devices=document["devices"],
        is_rollback=document["is_rollback"],
        not_finite=tuple(document["not_finite"]),
        skips=tuple(Skip(**skip) for skip in document["skips"]),
        notes=document["notes"],
    )
