"""Opening one iteration of a Checkpoint 2.0 folder."""

from collections.abc import Container
from dataclasses import replace

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.findings import Fault, Problem
from stratckpt.forms import parts
from stratckpt.forms.checkpoint2 import files
from stratckpt.forms.checkpoint2.common import read_common, with_common
from stratckpt.forms.checkpoint2.files import ADAPTER_MANIFEST, COMMON, METADATA
from stratckpt.forms.saves import as_prefix
from stratckpt.storage.listing import folders_in
from stratckpt.storage.location import Location
from stratckpt.weights.files import SUFFIXES

KIND = "Checkpoint 2.0"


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


def _require_one_device(folder: Location) -> None:
    """Refuse several ranks' files. Only a job on one device saves no metadata.json."""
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
