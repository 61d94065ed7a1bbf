"""The groups of options that the public functions take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from math import fsum, isfinite
from os import PathLike, fspath
from typing import Literal

from stratckpt.arguments import check_fields
from stratckpt.errors import StratckptError
from stratckpt.risks import Risk

StrPath = str | PathLike[str]
YAML_SUFFIXES = (".yaml", ".yml")
"""A path that ends in one is taken to be a job."""
JOB_FILE = "job.yaml"
"""The job that an output folder is for."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a run. Each field is the command-line option of the same name."""

    strategy: StrPath | None = None
    step: int | str | None = None
    """A step, or "EPOCH_STEP". The default is the latest that has every shard."""
    optimizer: bool = True
    allow_missing: bool = False
    replicas: Literal["sample", "full", "first"] = "sample"
    verify: bool = True
    whole: bool = False
    fused: Sequence[str] = ()
    """Each is "GLOB=RATIO"."""
    fused_fixed: Sequence[str] = ()
    config: StrPath | None = None
    """The YAML of the job that saved it."""
    names: Literal["mindformers"] | None = None
    """Translate a Hugging Face model's names and row order."""
    model_options: Mapping[str, object] = field(default_factory=dict, hash=False)
    """With `names`, what a job's YAML would set, such as `{"qkv_concat": True}`."""
    accept: Sequence[str] = ()
    """The codes of refusals to overrule, such as "FIT003"."""

    def __post_init__(self) -> None:
        check_fields(self)
        _ = self.accepted

    @property
    def accepted(self) -> frozenset[Risk]:
        return frozenset(Risk.named(word.strip()) for x in self.accept for word in x.split(","))


@dataclass(frozen=True, kw_only=True)
class Degrees:
    """A target to derive from the source's strategy. What is left out stays as it is there."""

    dp: int | None = None
    mp: int | None = None
    pp: int | None = None
    opt_shard: Literal["full", "off"] | int | None = None
    opt_exclude: Sequence[str] = ()
    opt_threshold_kib: int | None = None
    stage_layers: Sequence[int] = ()
    like: StrPath | None = None
    ep: int | None = None
    cp: int | None = None
    interleave: int | None = None
    offset: int | Sequence[int] | Sequence[Sequence[int]] | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        counts: dict[str, object] = {
            name: getattr(self, name) for name in ("dp", "mp", "pp", "ep", "cp", "interleave")
        }
        for name, count in (counts | {"opt_shard": self.opt_shard}).items():
            if isinstance(count, int) and count < 1:
                raise StratckptError(f"{name} is {count!r}; expected a number of at least 1")
        threshold = self.opt_threshold_kib
        if threshold is not None and threshold < 0:
            raise StratckptError(f"opt_threshold_kib is {threshold!r}; expected 0 or more")
        if self.offset is not None and _is_empty(self.offset):
            raise StratckptError(
                f"--offset is {self.offset!r:.60}; expected a list as in [1,-1] or [[0,1],[0,-1]]"
            )
        if self.offset is not None and self.stage_layers:
            raise StratckptError("give --offset or --stage-layers, not both")


@dataclass(frozen=True, kw_only=True)
class Edits:
    """Changes to the tensors. Globs and patterns match the source's parameter names."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    rename: Sequence[str] = ()
    """Each is "REGEX=REPLACEMENT". They are applied in order."""
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    vocab: int | None = None
    merge_lora: bool = False
    """Add the source's own LoRA adapters into its weights."""
    adapter: StrPath | None = None
    """A PEFT folder, or a save of adapters alone, to merge into the source."""
    lora_alpha: float | None = None
    average: str | Sequence[int | str] | None = None
    """Which saves to average: "last:N", or their steps, as a list or as in "200,400"."""
    average_with: Sequence[StrPath] = ()
    """Other runs to average the source with."""
    coefficients: Sequence[float] = ()
    """One for each save, the oldest or the source first. They are divided by their sum."""
    quantize: Literal["fp8"] | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        # An output's record holds these as JSON.
        object.__setattr__(self, "adapter", self.adapter and fspath(self.adapter))
        object.__setattr__(self, "average_with", tuple(map(fspath, self.average_with)))
        if self.vocab is not None and not 0 < self.vocab < 1 << 31:
            raise StratckptError(f"vocab is {self.vocab!r}; expected a number of rows")
        if self.lora_alpha is not None and not 0 < self.lora_alpha < 1e30:
            raise StratckptError(f"--lora-alpha is {self.lora_alpha}; expected a positive number")
        if "" in (self.adapter, *self.average_with):
            raise StratckptError("--adapter or --average-with is empty; expected a path")
        if self.average is not None and self.average_with:
            raise StratckptError("give --average or --average-with, not both")
        if self.coefficients and not self.averages:
            raise StratckptError("--coefficients goes with --average or --average-with")
        if self.coefficients and not _has_positive_sum(self.coefficients):
            raise StratckptError("--coefficients must be finite numbers with a positive sum")

    def __bool__(self) -> bool:
        return self.averages or any(getattr(self, one.name) for one in fields(self))

    @property
    def averages(self) -> bool:
        return self.average is not None or bool(self.average_with)

    @property
    def starts_fresh(self) -> bool:
        """Whether they make weights that no optimizer state belongs to."""
        return self.merge_lora or self.adapter is not None or self.averages


def _is_empty(offset: object) -> bool:
    return isinstance(offset, Sequence) and (not offset or any(map(_is_empty, offset)))


def _has_positive_sum(numbers: Sequence[float]) -> bool:
    largest = max(map(abs, numbers))
    is_finite = all(map(isfinite, numbers))
    return is_finite and largest > 0 and fsum(number / largest for number in numbers) > 1e-9
