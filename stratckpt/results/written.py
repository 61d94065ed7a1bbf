"""What `reshard`, `merge` and `convert` wrote."""

from dataclasses import dataclass

from stratckpt.results import FormName, Place
from stratckpt.results.degrees import Derivation, Setting


@dataclass(frozen=True)
class RankPlan:
    """One target rank, or one part of a unified folder."""

    rank: int
    files: tuple[str, ...]
    """Relative to the output folder."""
    bytes: int
    source_ranks: tuple[int, ...]
    """The ranks whose files are enough to write this one."""
    was_finished: bool
    """Whether an earlier, interrupted command had written it."""


@dataclass(frozen=True)
class Resharded:
    source: Place
    output: Place
    """Empty for a dry run that was given none."""
    form: FormName
    step: str | None
    """As EPOCH_STEP."""
    source_devices: int
    devices: int
    stages: int
    tensors: int
    ranks: tuple[RankPlan, ...]
    awaited_ranks: tuple[int, ...]
    """Those that other commands must write before the output is whole."""
    free_bytes: int | None
    """On the output's disk, beforehand. None for object storage, and without an output."""
    dry_run: bool
    setting: Setting
    derivation: Derivation | None = None
    """For a target that was derived from degrees or from a YAML."""
    resumes: bool = False
    """Whether it has the optimizer state and the step that a resume needs."""
    job: Place | None = None
    """The YAML to launch, where one was given."""
    keys: tuple[str, ...] = ()
    """Otherwise, the lines of YAML to set in the job."""
    launch_devices: int = 1
    """How many devices that job is for. An output of whole tensors has `devices` 1."""

    @property
    def bytes(self) -> int:
        return sum(rank.bytes for rank in self.ranks)


@dataclass(frozen=True)
class Written:
    """The outcome of a conversion or a merge."""

    files: tuple[Place, ...]
    bytes: int
    summary: str
    derivation: Derivation | None = None
    """For a strategy that was derived from degrees."""
