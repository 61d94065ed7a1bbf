"""What the public functions return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from stratckpt.findings import Finding, Severity

Place = Path | str
"""A local path, or a URL."""
FormName = Literal["ckpt", "safetensors", "unified", "checkpoint2", "huggingface"]
Verdict = Literal["loads", "reshard", "incompatible"]


@dataclass(frozen=True)
class Setting:
    """A job's parallel degrees."""

    dp: int
    mp: int
    pp: int
    opt_shard: Literal["full", "off"] | int
    ep: int = 1
    cp: int = 1
    interleave: int = 1
    """How many chunks of layers each stage has."""

    def __str__(self) -> str:
        optimizer = "" if self.opt_shard == "off" else f", optimizer sharding {self.opt_shard}"
        return self.degrees + optimizer

    @property
    def degrees(self) -> str:
        rarer = {"ep": self.ep, "cp": self.cp, "interleave": self.interleave}
        others = "".join(f", {name} {count}" for name, count in rarer.items() if count > 1)
        return f"dp {self.dp}, mp {self.mp}, pp {self.pp}{others}"


@dataclass(frozen=True)
class Derivation:
    source: Setting
    target: Setting
    stage_layers: tuple[int, ...]
    """How many layers each stage has. Empty for a model without numbered layers."""
    assumptions: tuple[str, ...]


@dataclass(frozen=True)
class Candidate:
    """A setting for some number of devices."""

    setting: Setting
    bytes_per_rank: int | None
    """On the fullest rank. None where shapes are unknown, or the setting does not fit."""
    obstacle: str | None
    """Why it does not fit, if so."""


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


@dataclass(frozen=True)
class Shard:
    part: tuple[int, ...]
    """Its position among the parts of each dim."""
    start: tuple[int, ...] | None
    """Its first index in the whole tensor. This and `stop` are None where the shape is unknown."""
    stop: tuple[int, ...] | None
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class TensorLayout:
    """How one pipeline stage holds a tensor."""

    name: str
    stage: int
    dev_matrix: tuple[int, ...]
    tensor_map: tuple[int | tuple[int, ...], ...]
    cuts: tuple[int, ...]
    """Parts per dim, before optimizer sharding."""
    optimizer_shards: int
    manual_split: tuple[int, ...]
    shape: tuple[int, ...] | None
    dtype: str | None
    state_of: str | None
    """The parameter whose optimizer state this is."""
    shards: tuple[Shard, ...]
    """Empty unless a parameter or a rank was asked for."""

    @property
    def parts(self) -> tuple[int, ...]:
        """Per dim, with optimizer sharding."""
        return tuple(n * self.optimizer_shards for n in self.cuts[:1]) + self.cuts[1:]


@dataclass(frozen=True)
class StageSummary:
    stage: int
    first_rank: int
    last_rank: int
    meshes: tuple[tuple[int, ...], ...]
    layouts: int
    operators: int
    bytes_per_rank: int | None
    """On the fullest rank, where shapes are known. Without weights, tensors count as float32."""


@dataclass(frozen=True)
class OperatorStrategy:
    name: str
    stage: int
    cuts: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Summary:
    source: Place
    kind: str
    step: str | None
    devices: int
    setting: Setting
    bytes: int | None
    """Of a run's whole tensors."""
    rank: int | None
    stages: tuple[StageSummary, ...]
    parameters: tuple[TensorLayout, ...]
    operators: tuple[OperatorStrategy, ...]
    without_layout: tuple[str, ...]
    """A run's counters, strings and other tensors that are whole on every rank."""
    global_step: int | None = None
    """As the run stores it. `step` comes from file names, and counts anew after a restart."""
    values: Mapping[str, float | str | None] = field(default_factory=dict, hash=False)
    """Of those without a layout that a glob asked for. None for one of several elements."""


@dataclass(frozen=True)
class Change:
    """One way in which two strategies differ."""

    subject: Literal["job", "parameter", "operator"]
    name: str
    kind: str
    """added, removed, moved, cut, optimizer, manual, shape or layout.

    For the job: devices, stages, ep, cp, interleave, trainer, form or model; and, where the layouts
    are unknown, mp, optimizer or offset.
    """
    stage: int | None
    """In the second strategy, or in the first for what was removed."""
    before: str | None
    after: str | None


@dataclass(frozen=True)
class StrategyDiff:
    changes: tuple[Change, ...]
    folded: tuple[Change, ...]
    """The same, with patterns for names, and without what only follows from a parameter's."""
    verdict: Verdict
    """What it takes for the first job's weights to serve the second."""
    reason: str
    reshard_bytes: int | None
    values_unread: bool = False
    """Whether both sides have weights, whose values `diff_values` would compare."""

    @property
    def equal(self) -> bool:
        return not self.changes


@dataclass(frozen=True)
class TensorDiff:
    name: str
    kind: Literal["only_a", "only_b", "shape", "dtype", "string", "replicas", "values"]
    detail: str
    count: int | None = None
    """How many elements differ. This and the next two are for the kind "values"."""
    first_index: tuple[int, ...] | None = None
    max_difference: float | None = None


@dataclass(frozen=True)
class ValueDiff:
    differences: tuple[TensorDiff, ...]
    tensors: int
    """How many were compared."""
    bytes: int

    @property
    def equal(self) -> bool:
        return not self.differences


@dataclass(frozen=True)
class Validation:
    findings: tuple[Finding, ...]
    checked: tuple[str, ...]
    """The files, strategy folders and runs that were looked at."""
    strict: bool = False

    @property
    def ok(self) -> bool:
        return not any(self.strict or f.severity is Severity.ERROR for f in self.findings)


@dataclass(frozen=True)
class TensorStatistics:
    name: str
    dtype: str
    shape: tuple[int, ...]
    min: float | None
    """This and the next three are over the finite elements. None if there are none."""
    max: float | None
    mean: float | None
    norm: float
    nan: int
    """How many elements are NaN."""
    inf: int


@dataclass(frozen=True)
class Statistics:
    source: Place
    step: str | None
    tensors: tuple[TensorStatistics, ...]


@dataclass(frozen=True)
class SavedStep:
    step: str | None
    """As `show` spells it, and as `--step` takes it."""
    restart: int
    global_step: int | None
    whole: bool
    """Whether every tensor can be read, as far as headers show."""
    reason: str
    """Why it is not whole. A whole one may have a remark, such as a lost rank with replicas."""
