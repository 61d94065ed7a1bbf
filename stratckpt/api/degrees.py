"""The functions that size a job."""

from stratckpt.api import DEFAULTS, UNCHANGED
from stratckpt.options import Degrees, Reading, StrPath
from stratckpt.results.degrees import Candidate, Sizing
from stratckpt.storage.location import locate
from stratckpt.workflows import command


@command
def list_degrees(
    source: StrPath,
    devices: int,
    *,
    degrees: Degrees = UNCHANGED,
    reading: Reading = DEFAULTS,
    device_memory: int | None = None,
) -> list[Candidate]:
    """Every setting for this many devices, with the `degrees` that are given held fixed.

    Those that fit come first: the nearest to the job's own, or without a job the leanest.
    """
    found = size_job(source, devices, degrees=degrees, reading=reading, device_memory=device_memory)
    return list(found.candidates)


@command
def size_job(
    source: StrPath, devices: int, *, degrees: Degrees, reading: Reading, device_memory: int | None
) -> Sizing:
    """`list_degrees`, with the terms on which the settings were judged."""
    from stratckpt.workflows.sizing import size

    return size(locate(source), devices, degrees, reading, device_memory)
