"""How a job spreads a model over its devices."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, get_args

from stratckpt.core.limits import MAX_DEVICES
from stratckpt.errors import StratckptError
from stratckpt.models import Trainer
from stratckpt.results.degrees import Setting

OptimizerShards = Literal["full", "off"] | int
Chunks = tuple[tuple[int, ...], ...]
"""How many layers each stage gets, in each round of interleaving."""
Offset = int | Sequence[int] | Sequence[Sequence[int]]


class StagingError(StratckptError):
    """Layers that cannot be dealt to stages in the way asked for."""


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    dp: int = 1
    cp: int = 1
    mp: int = 1
    ep: int = 1
    pp: int = 1
    interleave: int = 1
    opt_shard: OptimizerShards = "off"
    """Under the pynative trainer, how many data-parallel ranks share one copy of the weights."""
    opt_threshold_kib: int | None = None
    """None where nothing states it."""
    dense_shards: int | None = None
    """The pynative trainer's own FSDP degree for weights other than experts."""
    chunks: Chunks = ()
    """Empty where the layers are unknown."""
    folds_back: bool = False
    """Whether the second round of layers runs back down the stages, as in `zero_bubble_v`."""
    trainer: Trainer = "graph"

    @property
    def replicas(self) -> int:
        """How many ranks of a stage hold each shard of a weight that mp cuts."""
        return self.dp * self.cp

    @property
    def stage_devices(self) -> int:
        return self.replicas * self.mp

    @property
    def devices(self) -> int:
        return self.stage_devices * self.pp

    @property
    def mesh(self) -> "Parallelism":
        """Only the degrees that decide the cuts within a stage of the graph trainer."""
        return Parallelism(dp=self.replicas, mp=self.mp, ep=self.ep)

    @property
    def fsdp_groups(self) -> int:
        """How many copies of the weights a stage of the pynative trainer has."""
        if self.opt_shard == "full":
            return 1
        return self.dp if self.opt_shard == "off" else max(self.dp // self.opt_shard, 1)

    @property
    def fsdp(self) -> int:
        return self.dp // self.fsdp_groups * self.cp

    @cached_property
    def layer_stages(self) -> tuple[int, ...]:
        """
        >>> Parallelism(pp=2, interleave=2, chunks=((1, 2), (1, 0))).layer_stages
        (0, 1, 1, 0)
        """
        return tuple(
            stage
            for turn, counts in enumerate(self.chunks)
            for stage in sorted(range(len(counts)), reverse=self.folds_back and turn == 1)
            for _ in range(counts[stage])
        )

    @property
    def output_stage(self) -> int:
        return 0 if self.folds_back else self.pp - 1

    @property
    def offset(self) -> Offset:
        """The layers of each chunk, as a YAML's `offset` spells them."""
        share = len(self.layer_stages) // (self.pp * self.interleave)
        rows = [[count - share for count in counts] for counts in self.chunks]
        return 0 if not any(map(any, rows)) else rows[0] if len(rows) == 1 else rows

    @property
    def setting(self) -> Setting:
        return Setting(self.dp, self.mp, self.pp, self.opt_shard, self.ep, self.cp, self.interleave)

    def is_staged_like(self, other: "Parallelism") -> bool:
        """Whether the same trainer has the same layers on each stage."""
        is_same_pipeline = (self.pp, self.layer_stages) == (other.pp, other.layer_stages)
        return is_same_pipeline and self.trainer == other.trainer

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"chunks": list(map(list, self.chunks))}

    @classmethod
    def from_json(cls, recorded: Mapping[str, Any]) -> "Parallelism | None":
        """The parallelism in a record. None if this release cannot read it."""
        try:
            found = cls(**{**recorded, "chunks": tuple(map(tuple, recorded["chunks"]))})
        except (KeyError, TypeError):
            return None
        counts: list[Any] = [found.dp, found.cp, found.mp, found.ep, found.pp, found.interleave]
        counts += [found.dense_shards or 1, found.opt_threshold_kib or 1]
        counts += [] if found.opt_shard in ("full", "off") else [found.opt_shard]
        counts += [count or 1 for row in found.chunks for count in row]
        is_sound = all(type(count) is int and 0 < count <= MAX_DEVICES for count in counts)
        return found if is_sound and found.trainer in get_args(Trainer) else None


def even_chunks(layers: int, pp: int, interleave: int) -> Chunks:
    """
    >>> even_chunks(7, 2, 2)
    ((2, 2), (2, 1))
    """
    total = pp * interleave
    ends = [-(-layers * chunk // total) for chunk in range(total + 1)]
    return in_rounds([ends[chunk + 1] - ends[chunk] for chunk in range(total)], pp)


def in_rounds(counts: Sequence[int], pp: int) -> Chunks:
    return tuple(tuple(counts[first : first + pp]) for first in range(0, len(counts), pp))


def offset_rows(offset: Any, pp: int, interleave: int) -> list[list[int]]:
    """One row for each round. As in MindFormers, a number or a single row is repeated."""
    if type(offset) is int:
        return [[offset] * pp] * interleave
    is_nested = isinstance(offset, list | tuple) and any(type(x) is not int for x in offset)
    rows = offset if is_nested else [offset] * interleave
    if not all(isinstance(row, list | tuple) and all(type(x) is int for x in row) for row in rows):
        raise StagingError("expected a number, a list of numbers, or a list of such lists")
    if len(rows) != interleave:
        raise StagingError(f"it has {len(rows)} lists; expected {interleave}, one for each round")
    for row in rows:
        if len(row) != pp:
            raise StagingError(f"it has a list of {len(row)}; expected {pp}, one for each stage")
    return list(map(list, rows))


def offset_chunks(offset: Any, layers: int, pp: int, interleave: int) -> Chunks:
    """The layers of each chunk under an `offset`. Raises where MindFormers would.

    >>> offset_chunks([[0, 1], [0, -1]], 4, 2, 2)
    ((1, 2), (1, 0))
    """
    if pp * interleave == 1:
        return ((layers,),)
    share, left_over = divmod(layers, pp * interleave)
    counts = [share + extra for row in offset_rows(offset, pp, interleave) for extra in row]
    if (total := _total(offset)) != left_over:
        even = Parallelism(pp=pp, interleave=interleave, chunks=even_chunks(layers, pp, interleave))
        raise StagingError(
            f"it adds up to {total}, but {layers} layers in {pp * interleave} chunks leave "
            f"{left_over} over",
            hint=f"an even split is {even.offset}" if share else "",
        )
    if min(counts) < 0 or 0 in counts[1:-1]:
        raise StagingError(
            f"it gives the chunks {counts} layers; only the first and the last may have none"
        )
    dealt = 0
    for chunk, count in enumerate(counts):  # A repeated row can promise more than there are.
        counts[chunk] = min(count, layers - dealt)
        dealt += counts[chunk]
    return in_rounds(counts, pp)


def _total(offset: Any) -> int:
    return offset if isinstance(offset, int) else sum(map(_total, offset))
