"""How these steps are told to open a save, which the command decides."""

from collections.abc import Callable

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.options import Reading
from stratckpt.storage.location import Location
from stratckpt.views.viewed import Viewed

Opened = tuple[Checkpoint, Viewed]
"""A save as it was opened, which is what gets checked, and its view."""
Opener = Callable[[Location, Reading], Opened]
