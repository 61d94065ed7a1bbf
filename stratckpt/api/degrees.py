"""The function that sizes a job."""

from typing import TYPE_CHECKING

from stratckpt.options import Degrees, Reading, StrPath
from stratckpt.results.degrees import Candidate
from stratckpt.storage.location import locate
from stratckpt.workflows import command

if TYPE_CHECKING:
    pass


from stratckpt.api import DEFAULTS, UNCHANGED


@command
def list_degrees(
    source: StrPath,
    devices: int,
    *,
    degrees: Degrees = UNCHANGED,
    reading: Reading = DEFAULTS,
) -> list[Candidate]:
    """Every setting for this many devices: those that fit come first, the leanest leading."""
    from stratckpt.launching.deriving import Described, deriver_for
    from stratckpt.placing.search import candidates

    described = Described.read(locate(source), reading)
    described.note_doubt()
    found = candidates(
        deriver_for(described.outline, described.evidence, degrees), devices, degrees
    )
    return sorted(found, key=lambda one: (one.obstacle is not None, one.bytes_per_rank or 0))
