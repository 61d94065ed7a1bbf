"""The first steps of most commands: open what the user named."""

import os

from stratckpt.checkpoint.outline import Outline
from stratckpt.errors import warn
from stratckpt.findings import Fault
from stratckpt.forms.opening import has_weights, inspect_run
from stratckpt.options import Reading
from stratckpt.storage.location import Location
from stratckpt.strategy.loading import load_strategy
from stratckpt.strategy.model import Strategy


def read_outline(path: Location, reading: Reading | None = None) -> Outline:
    """Of a strategy or a run. A run's faults are only a warning, so that it can be looked at."""
    if str(path) == os.devnull:  # How git names the other side of a new file.
        return Outline(Strategy(path, {}))
    if not has_weights(path):
        return Outline(load_strategy(path).require_sound())
    checkpoint = inspect_run(path, reading or Reading())
    if problems := [p for p in checkpoint.problems if p.fault is not Fault.MISSING_PARAMETER]:
        warn(f"{problems[0].file}: {problems[0].text}; `stratckpt validate` says more")
    return Outline.of(checkpoint)
