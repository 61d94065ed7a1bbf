"""LoRA in MindFormers: what adapters are named, which weights a job adapts, and their roles.

A weight `[out, in]` acts as `W + (alpha / rank) B A`, with A `[rank, in]` and B `[out, rank]`. A
fused weight has one A, and a B in its own row order. Routed experts are stored transposed, so
expert e gains `a[e] b[e]`, with a `[E, in, rank]` and b `[E, rank, out]`.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple

from stratckpt.core.box import Shape
from stratckpt.models.family import Weight

Side = Literal["a", "b"]
SIDES: tuple[Side, ...] = ("a", "b")
_WEIGHT = ".weight"


class Naming(Enum):
    """What follows a layer's name in those of its A and B. Each trainer has its own."""

    MCORE = ".lora_A.weight", ".lora_B.weight"
    LEGACY = ".mindpet_delta_lora_a", ".mindpet_delta_lora_b"
    PYNATIVE = ".lora_a", ".lora_b"


class Factor(NamedTuple):
    """One of an adapter's two tensors.

    >>> Factor.named("mlp.linear_fc1.lora_B.weight").base
    'mlp.linear_fc1.weight'
    >>> Factor("mlp.experts.weight1", "a", Naming.PYNATIVE).name
    'mlp.experts.weight1_lora_a'
    """

    base: str
    """The weight that it adapts."""
    side: Side
    naming: Naming

    @classmethod
    def named(cls, name: str) -> "Factor | None":
        """The factor that a tensor's name spells. None if the tensor is no part of an adapter."""
        if "lora_" not in name:
            return None
        for naming in Naming:
            for side, suffix in zip(SIDES, naming.value, strict=True):
                if name.endswith(suffix):
                    return cls(name.removesuffix(suffix) + _WEIGHT, side, naming)
        stacked = re.fullmatch(r"(.*\.weight[12])_lora_([ab])", name, re.DOTALL)
        return stacked and cls(stacked[1], "a" if stacked[2] == "a" else "b", Naming.PYNATIVE)

    @property
    def name(self) -> str:
        if not self.base.endswith(_WEIGHT):
            return f"{self.base}_lora_{self.side}"
        return self.base.removesuffix(_WEIGHT) + self.naming.value[SIDES.index(self.side)]

    def shape(self, base: Shape, rank: int) -> Shape:
        if len(base) == 2:
            return (rank, base[1]) if self.side == "a" else (base[0], rank)
        return (*base[:-1], rank) if self.side == "a" else (base[0], rank, base[-1])

    def rank_in(self, shape: Shape) -> int:
        return shape[-1 if (self.side == "a") == (len(shape) == 3) else -2]

    def role(self, base: Weight) -> Weight:
        """This factor's role. Where mp cuts `base`'s rows it cuts B's, and where columns, A's."""
        return _factor_role(base, self.side, self.naming)


@dataclass(frozen=True)
class Lora:
    """A job's adapters, as its YAML sets them. From names alone, only `bases` is known."""

    naming: Naming
    rank: int | None = None
    alpha: float | None = None
    targets: str = ""
    spared: tuple[str, ...] = ()
    """Like `targets`, regular expressions for cells."""
    frozen: tuple[str, ...] = ()
    unfrozen: tuple[str, ...] = ()
    """Like `frozen`, globs for parameters."""
    dtype: str | None = None
    """The type of a legacy network's or routed experts' adapters. Others have their weight's."""
    bases: frozenset[str] | None = None

    @classmethod
    def shown_by(cls, names: Collection[str]) -> "Lora | None":
        factors = list(filter(None, map(Factor.named, names)))
        bases = frozenset(factor.base for factor in factors)
        return cls(factors[0].naming, bases=bases) if factors else None

    def adapts(self, name: str, weight: Weight) -> bool:
        if self.bases is not None:
            return name in self.bases
        cells = name.split(".")[:-1]
        is_linear = weight.columns is not None and name.endswith(_WEIGHT)
        is_linear = is_linear and cells[-1] not in ("router", "word_embeddings")
        if self.naming is Naming.PYNATIVE:
            paths = list(accumulate(["model", *cells], "{}.{}".format))
            is_spared = any(re.search(one, path) for one in self.spared for path in paths)
            is_target = bool(re.search(self.targets, paths[-1])) and not is_spared
            return is_target and (is_linear or weight.is_routed)
        if self.naming is Naming.LEGACY:  # The head is outside the cell that is searched.
            cells = cells[1:] if cells[0] == "model" else []
        # The search stops at the first cell that matches, whether or not it is a linear layer.
        matches = [bool(re.match(self.targets, cell)) for cell in cells]
        is_spared = any(re.match(one, cell) for one in self.spared for cell in cells)
        return is_linear and matches[-1:] == [True] and sum(matches) == 1 and not is_spared

    def freezes(self, name: str) -> bool:
        """Whether the job keeps a parameter as it was loaded."""
        if self.bases is not None:
            return False
        is_frozen = self.naming is not Naming.MCORE and not Factor.named(name)
        path = f"network.{name}" if self.naming is Naming.LEGACY else f"network.model.{name}"
        if any(fnmatchcase(path, glob) for glob in self.unfrozen):
            return is_frozen and any(fnmatchcase(path, glob) for glob in self.frozen)
        return is_frozen or any(fnmatchcase(path, glob) for glob in self.frozen)

    def role(self, name: str, weight: Weight) -> Weight:
        """A table's role, or a factor's, as it is in this job."""
        is_adapted = not weight.is_adapter and self.adapts(name, weight)
        is_cut = is_adapted and self.naming is Naming.MCORE
        return _role_in_job(weight, is_cut, self.freezes(name))

    def factors(self, name: str, weight: Weight) -> Iterator[Factor]:
        if self.adapts(name, weight):
            yield from (Factor(name, side, self.naming) for side in SIDES)

    def dtype_of(self, weight: Weight, usual: str) -> str:
        has_own = self.naming is Naming.LEGACY or weight.is_routed
        return (has_own and self.dtype) or usual


@lru_cache(maxsize=1024)
def _role_in_job(weight: Weight, is_cut: bool, is_frozen: bool) -> Weight:
    """A weight's role in a LoRA job.

    The graph trainer replaces an unsplit layer that it adapts with one whose rows are cut.
    """
    return replace(weight, mp_dim=_cut(weight) if is_cut else weight.mp_dim, is_frozen=is_frozen)


@lru_cache(maxsize=1024)
def _factor_role(base: Weight, side: Side, naming: Naming) -> Weight:
    cut = _cut(base) if naming is Naming.MCORE else base.mp_dim
    role = replace(
        base,
        name=Factor(base.name, side, naming).name,
        mp_dim=cut if cut == (1 if side == "a" else 0) else None,
        is_adapter=True,
    )
    if side == "b":
        return role
    return replace(role, groups=None, grouped_per_rank_when=None, is_vocabulary=False)


def _cut(weight: Weight) -> int:
    return 0 if weight.mp_dim is None else weight.mp_dim
