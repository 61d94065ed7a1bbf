"""Choosing an iteration of a Checkpoint 2.0 folder, and opening it."""

from collections.abc import Container
from dataclasses import replace

from stratckpt.checkpoint.counters import SAMPLES
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault, FormatError, Problem
from stratckpt.forms import parts
from stratckpt.forms.checkpoint2 import files
from stratckpt.forms.checkpoint2.common import read_common, with_common
from stratckpt.forms.checkpoint2.files import ADAPTER_MANIFEST, COMMON, LATEST, METADATA
from stratckpt.forms.saves import StepChoice, as_prefix
from stratckpt.storage.listing import folders_in
from stratckpt.storage.location import Location
from stratckpt.text import some
from stratckpt.weights.files import SUFFIXES

KIND = "Checkpoint 2.0"


def choose_iteration(path: Location, wanted: int | str | None) -> Location:
    if files.is_iteration(path):
        number = files.iteration_number(path)
        if wanted is not None and number is not None and not _matching({number: path}, wanted):
            raise StratckptError(f"this is iteration {number}, not {wanted}", where=path)
        return path
    iterations = files.iterations_in(path)
    tracker = next(iter(iterations.values())).parent / LATEST
    listing = some(list(map(str, iterations)), 8)
    if wanted is not None:
        if folder := _matching(iterations, wanted):
            return folder
        message = f"there is no iteration {str(wanted)[:20]}; found {listing}"
        raise StratckptError(message, where=tracker.parent)
    if not tracker.exists():
        raise Problem(
            f"{LATEST} is missing, so no save is known to have finished; found {listing}",
            tracker.parent,
            hint="pick one with --step",
            fault=Fault.UNFINISHED,
        ).error()
    text = files.read_tracker(tracker)
    for number, folder in iterations.items():
        if text.lstrip("0") == str(number).lstrip("0"):
            return folder
    message = f"there is no iteration {text[:20]}; found {listing}"
    raise FormatError(message, where=tracker, hint="pick one with --step")


def open_iteration(folder: Location) -> Checkpoint:
    listed: Container[str]
    if (folder / METADATA).exists():
        from stratckpt.forms.checkpoint2.assembly import Assembly  # It needs msgspec.

        assembly = Assembly(folder)
        checkpoint, listed = assembly.checkpoint(KIND), assembly.listed
    else:
        _require_one_device(folder)
        checkpoint = parts.open_parts(folder)
        listed = checkpoint.tensors
    named = (files.WEIGHT_FILE.fullmatch(file.path.name) for file in checkpoint.files)
    prefix = next((match[1] for match in named if match and match[1]), "")
    checkpoint = replace(
        checkpoint, kind=KIND, prefix=as_prefix(prefix), side_files=_side_files(folder)
    )
    return with_common(checkpoint, read_common(folder), listed)


def _matching(iterations: dict[int, Location], wanted: int | str) -> Location | None:
    """By the folder's number or, failing that, by the steps in common.json."""
    choice = StepChoice.of(wanted)
    if choice.epoch is None and choice.step in iterations:
        return iterations[choice.step]
    for number, folder in iterations.items():
        try:
            common = read_common(folder)
        except FormatError:
            continue  # A damaged save must not hide the others.
        is_epoch = choice.epoch in (None, common.get("epoch_num", 0))
        # The pynative trainer's step_num is the total that it plans, the same in every save.
        step_num = None if SAMPLES in common else common.get("step_num")
        if is_epoch and choice.step in (number, common.get("global_step"), step_num):
            return folder
    return None


def _require_one_device(folder: Location) -> None:
    """Only a job on one device saves no metadata.json."""
    if (count := max(map(files.saving_ranks, folder.files()), default=0)) > 1:
        raise Problem(
            f"{METADATA} is missing, and nothing else says how {count} ranks cut the tensors",
            folder,
            hint="the save may not have finished; copy the folder again, or pick another --step",
            fault=Fault.UNFINISHED,
        ).error()


def _side_files(folder: Location) -> list[Location]:
    others = (path for path in folder.files() if path.suffix not in SUFFIXES)
    found = sorted(p for p in others if p.name not in (METADATA, COMMON) and p.name[0] != ".")
    manifest = folder.absolute().parent / ADAPTER_MANIFEST
    if folder / ADAPTER_MANIFEST not in found and manifest.is_file():
        found.append(manifest)
    return [*found, *folders_in(folder)]
