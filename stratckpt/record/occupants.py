"""What a form finds in an output folder that is in the way of a new output."""

from collections.abc import Collection
from typing import NamedTuple


class Occupants(NamedTuple):
    """Files in an output folder that cannot stay beside the new output, by relative name."""

    same_save: Collection[str] = ()
    """Those of one save with the new output's prefix and step, which --force may remove."""
    others: Collection[str] = ()
