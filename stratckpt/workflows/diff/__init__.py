"""`diff`: two jobs' strategies, or two runs' values."""

from stratckpt.options import Reading
from stratckpt.storage.location import Location

Side = tuple[Location, Reading]
