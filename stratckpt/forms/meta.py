"""meta.json: in each rank's folder, the name of the file that it saved last."""

import json
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from stratckpt.checkpoint.model import Step
from stratckpt.findings import Fault, FormatError, Problem
from stratckpt.forms.saves import FileName
from stratckpt.storage.documents import not_json, read_document
from stratckpt.storage.location import Location

META_FILE = "meta.json"
_LAST_FILE = "last_ckpt_file"


def encoded(name: str, step: Step) -> bytes:
    return _encoded({"last_epoch": step.epoch, "last_step": step.step, _LAST_FILE: name})


def last_file(folder: Location) -> FileName | None:
    """The file that a rank wrote last, if its meta.json says."""
    with suppress(FormatError, FileNotFoundError):
        if name := _name_in(_read(folder / META_FILE)):
            return FileName.of_stem(PurePosixPath(name).stem)
    return None


def with_suffix(path: Location, suffix: str) -> bytes:
    """A meta.json for when weight files get another suffix."""
    if name := _name_in(meta := _read(path)):
        meta[_LAST_FILE] = name.rpartition(".")[0] + suffix
    return _encoded(meta)


def problem_in(path: Location) -> Problem | None:
    """What in a meta.json would mislead a resume."""

    def problem(message: str) -> Problem:
        hint = "make it name the rank's latest file, with that file's epoch and step"
        return Problem(message, path, hint=hint, fault=Fault.STALE_META)

    if not path.is_file():
        return None
    try:
        meta = _read(path)
    except FormatError as error:
        return problem(error.message)
    if (name := _name_in(meta)) is None:
        return problem(f"it has no {_LAST_FILE}")
    file = path.parent / PurePosixPath(name).name
    if file not in path.parent.files():
        return problem(f"it names {name}, which is not in its folder")
    step, stated = FileName.of(file).step, (meta.get("last_epoch"), meta.get("last_step"))
    if step and stated != step:
        return problem(f"it has epoch {stated[0]} and step {stated[1]}, but names {name}")
    return None


def _read(path: Location) -> Any:
    """Parse a meta.json. It may have lone surrogates, for a file name that is not UTF-8."""
    try:
        return json.loads(read_document(path))
    except (ValueError, RecursionError) as error:
        raise not_json(error, path) from None


def _name_in(meta: object) -> str | None:
    name = meta.get(_LAST_FILE) if isinstance(meta, dict) else None
    return name if isinstance(name, str) else None


def _encoded(meta: object) -> bytes:
    return json.dumps(meta, separators=(",", ":")).encode()
