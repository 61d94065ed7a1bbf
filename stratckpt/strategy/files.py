"""The contents of one strategy file or group file, whatever its encoding."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stratckpt.core.cuts import OperatorCuts
from stratckpt.storage.location import Location
from stratckpt.strategy.spec import LayoutSpec
from stratckpt.text import counted

TABLE_LOOKUPS = ("Gather", "GatherV2", "SparseGatherV2", "EmbeddingLookup")
PIPELINE_LINKS = ("Send", "Receive")
UNKNOWN_FIELDS = "it has fields that MindSpore 2.10 does not define"

_STAGE_PREFIX = re.compile(r"([0-9]{1,7})-(.+)", re.DOTALL)
_RANK_IN_NAME = re.compile(r"rank_?([0-9]{1,7})")


class Operator(NamedTuple):
    name: str
    stage: int
    cuts: OperatorCuts

    @property
    def primitive(self) -> str:
        """The type in `MatMul_head.weight`, or in the operator dialect's `Default/…/MatMul-op0`."""
        if "/" in self.name:
            return self.name.rpartition("/")[2].partition("-")[0]
        return self.name.partition("_")[0]

    @property
    def parameter(self) -> str:
        """The first parameter that the operator takes, where its name shows it."""
        return "" if "/" in self.name else self.name.partition("_")[2]


class LayoutItem(NamedTuple):
    name: str
    spec: LayoutSpec


@dataclass(frozen=True)
class StrategyFile:
    path: Location
    current_stage: int
    operators: tuple[Operator, ...]
    parameters: tuple[LayoutItem, ...]
    """In a merged file, each name starts with its stage and a hyphen."""
    json_only: Mapping[str, Any] = field(default_factory=dict)
    """The operator dialect's sections that have no protobuf form."""
    has_unknown_fields: bool = False

    @property
    def rank(self) -> int | None:
        """The rank that wrote the file, where its name says."""
        return rank_in(self.path.name)

    @property
    def is_merged(self) -> bool:
        names = [name for name, _ in self.parameters]
        return bool(names) and all(map(_STAGE_PREFIX.fullmatch, names))

    @property
    def summary(self) -> str:
        return (
            f"{counted(len(self.parameters), 'layout')}, {counted(len(self.operators), 'operator')}"
        )

    def staged_parameters(self) -> Iterator[tuple[int, LayoutItem]]:
        """Each parameter under its own name, with its pipeline stage."""
        if self.is_merged:
            for name, spec in self.parameters:
                prefix, _, bare = name.partition("-")
                yield int(prefix), LayoutItem(bare, spec)
        elif self.parameters:
            stage = self._own_stage()
            yield from ((stage, parameter) for parameter in self.parameters)

    def _own_stage(self) -> int:
        if self.operators:
            return Counter(operator.stage for operator in self.operators).most_common(1)[0][0]
        return (self.rank or 0) // max(1, self.parameters[0].spec.devices)


class Group(NamedTuple):
    name: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class GroupFile:
    path: Location
    groups: tuple[Group, ...]
    restore_ranks: tuple[int, ...] | None
    """None in files from before MindSpore 1.6."""
    has_unknown_fields: bool = False


def rank_in(file_name: str) -> int | None:
    found = _RANK_IN_NAME.findall(file_name)
    return int(found[-1]) if found else None
