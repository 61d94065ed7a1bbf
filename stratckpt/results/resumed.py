"""The launch that `resume` prepared."""

from dataclasses import dataclass
from pathlib import Path

from stratckpt.results.degrees import Setting


@dataclass(frozen=True, kw_only=True)
class Resumed:
    job: Path
    """The YAML to launch."""
    global_step: int | None
    """That of the save which it goes on from. None for a first launch."""
    resharded: bool
    """Whether weights were copied for this launch."""
    setting: Setting
    devices: int
    global_batch_size: int
    save: str | None
    """The save which it goes on from, as `--step` names it."""
    skipped_batches: int
    """How many batches of data the run has passed over, with those of earlier launches."""
    not_finite: tuple[str, ...]
    """The later saves that were passed over for a NaN or an infinity."""
    was_prepared: bool
    """Whether an earlier command, or another node, had prepared this very launch."""
    dry_run: bool
