"""The groups of options that the public functions take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Literal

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
        if self.replicas not in ("sample", "full", "first"):
            raise StratckptError(f"replicas is {self.replicas!r}; expected sample, full or first")
        if self.names not in (None, "mindformers"):
            raise StratckptError(f"names is {self.names!r}; expected 'mindformers'")
        _require_lists(fused=self.fused, fused_fixed=self.fused_fixed, accept=self.accept)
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
        counts: dict[str, object] = {
            name: getattr(self, name) for name in ("dp", "mp", "pp", "ep", "cp", "interleave")
        }
        if self.opt_shard not in ("full", "off"):
            counts["opt_shard"] = self.opt_shard
        for name, count in counts.items():
            if count is not None and (not isinstance(count, int) or count < 1):
                raise StratckptError(f"{name} is {count!r}; expected a number of at least 1")
        threshold = self.opt_threshold_kib
        if threshold is not None and (not isinstance(threshold, int) or threshold < 0):
            raise StratckptError(f"opt_threshold_kib is {threshold!r}; expected 0 or more")
        if self.offset is not None and not _is_offset(self.offset, depth=2):
            raise StratckptError(
                f"--offset is {self.offset!r:.60}; expected a list as in [1,-1] or [[0,1],[0,-1]]"
            )
        if self.offset is not None and self.stage_layers:
            raise StratckptError("give --offset or --stage-layers, not both")
        _require_lists(opt_exclude=self.opt_exclude, stage_layers=self.stage_layers)


@dataclass(frozen=True, kw_only=True)
class Edits:
    """Changes to the tensors. Globs and patterns match the source's parameter names."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    rename: Sequence[str] = ()
    """Each is "REGEX=REPLACEMENT". They are applied in order."""
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    vocab: int | None = None

    def __post_init__(self) -> None:
        if self.dtype not in (None, "bfloat16", "float16", "float32"):
            raise StratckptError(f"dtype is {self.dtype!r}; expected bfloat16, float16 or float32")
        if self.vocab is not None and (type(self.vocab) is not int or not 0 < self.vocab < 1 << 31):
            raise StratckptError(f"vocab is {self.vocab!r}; expected a number of rows")
        _require_lists(include=self.include, exclude=self.exclude, rename=self.rename)

    def __bool__(self) -> bool:
        return any((self.include, self.exclude, self.rename, self.dtype, self.vocab))


def _is_offset(value: object, depth: int) -> bool:
    if not isinstance(value, list | tuple) or not value or not depth:
        return type(value) is int
    is_alike = len({type(item) is int for item in value}) == 1
    return is_alike and all(_is_offset(item, depth - 1) for item in value)


def _require_lists(**values: object) -> None:
    """A lone string is a sequence too, and its `*` would match every tensor."""
    for name, value in values.items():
        if isinstance(value, str):
            raise StratckptError(f"{name} takes a list, not the string {value!r}")
