"""A job's strategy: what its files say together, stage by stage."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from math import prod
from typing import Any

from stratckpt.core.cuts import OperatorCuts
from stratckpt.core.limits import MAX_DEVICES
from stratckpt.core.mesh import LayoutError
from stratckpt.core.names import is_accumulator, parameter_of
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault, Problem
from stratckpt.risks import Risk
from stratckpt.storage.location import Location
from stratckpt.strategy.files import UNKNOWN_FIELDS, LayoutItem, Operator, StrategyFile
from stratckpt.strategy.spec import LayoutSpec
from stratckpt.text import counted, numbered

_COMPILER_SAVE_COUNT = 2
_MERGED_SAVE_COUNT = 1


@dataclass
class Stage:
    number: int
    parameters: dict[str, LayoutSpec] = field(default_factory=dict)
    operators: dict[str, OperatorCuts] = field(default_factory=dict)
    path: Location = Location()
    """The first file that describes this stage."""

    def operator_items(self) -> Iterator[Operator]:
        return (Operator(name, self.number, cuts) for name, cuts in sorted(self.operators.items()))

    def as_file(self) -> StrategyFile:
        """The file that each rank of this stage saves."""
        parameters = tuple(LayoutItem(*item) for item in sorted(self.parameters.items()))
        operators = tuple(self.operator_items())
        return StrategyFile(self.path, _COMPILER_SAVE_COUNT, operators, parameters)


@dataclass(frozen=True, eq=False)
class Strategy:
    path: Location
    stages: Mapping[int, Stage]
    """By stage number, in ascending order."""
    files: tuple[StrategyFile, ...] = ()
    conflicts: tuple[Problem, ...] = ()

    @classmethod
    def of(cls, path: Location, files: Iterable[StrategyFile]) -> "Strategy":
        """Join files into one strategy.

        Where files disagree about a stage, the first is used and `conflicts` has the rest.
        """
        files = tuple(files)
        stages: dict[int, Stage] = {}
        conflicts = []
        for file in distinct_files(files):
            for stage in _stages_of(file):
                if known := stages.get(stage.number):
                    conflicts += _reconcile(known, stage)
                else:
                    stages[stage.number] = stage
        listed = cls(path, stages)
        for file in files if stages else ():  # A last stage without parameters saves an empty file.
            is_empty = not (file.parameters or file.operators)
            if is_empty and (file.rank or 0) // listed.stage_devices == listed.stage_count:
                stages = {**stages, listed.stage_count: Stage(listed.stage_count, path=file.path)}
        return cls(path, dict(sorted(stages.items())), files, tuple(conflicts))

    @cached_property
    def stage_devices(self) -> int:
        """Ranks per stage, by the most common mesh size. A valid strategy has only one."""
        counts = Counter(spec.devices for _, _, spec in self.entries())
        return counts.most_common(1)[0][0] if counts else 1

    @property
    def stage_count(self) -> int:
        return max(self.stages, default=0) + 1

    @property
    def devices(self) -> int:
        return self.stage_devices * self.stage_count

    @cached_property
    def names_axes(self) -> bool:
        """Whether its mesh axes have names, as those of the pynative trainer do."""
        return any(spec.axis_names for _, _, spec in self.entries())

    @property
    def json_only(self) -> dict[str, Any]:
        return {key: value for file in self.files for key, value in file.json_only.items()}

    @cached_property
    def parameters(self) -> dict[str, dict[int, LayoutSpec]]:
        """Each parameter's entries, by name and then by stage. A tied one is in several stages."""
        found: dict[str, dict[int, LayoutSpec]] = {}
        for stage, name, spec in self.entries():
            found.setdefault(name, {})[stage.number] = spec
        return found

    def entries(self) -> Iterator[tuple[Stage, str, LayoutSpec]]:
        for stage in self.stages.values():
            yield from ((stage, name, spec) for name, spec in stage.parameters.items())

    def operators(self) -> Iterator[Operator]:
        return (item for stage in self.stages.values() for item in stage.operator_items())

    def with_specs(self, change: Callable[[str, LayoutSpec], LayoutSpec]) -> "Strategy":
        stages = {
            number: replace(
                stage, parameters={n: change(n, s) for n, s in stage.parameters.items()}
            )
            for number, stage in self.stages.items()
        }
        return replace(self, stages=stages)

    def ranks(self, stage: int) -> range:
        return range(stage * self.stage_devices, (stage + 1) * self.stage_devices)

    def stage_of(self, rank: int) -> int:
        stage = rank // self.stage_devices
        if stage not in (self.stages or [0]):
            known = numbered("rank", (r for n in self.stages or [0] for r in self.ranks(n)))
            raise StratckptError(
                f"there is no rank {rank}; this describes {known}", where=self.path
            )
        return stage

    def merged(self) -> StrategyFile:
        """One file for all stages, in MindSpore's merged form."""
        parameters = (
            LayoutItem(f"{stage.number}-{name}", spec)
            for stage in self.stages.values()
            for name, spec in sorted(stage.parameters.items())
        )
        return StrategyFile(
            self.path,
            _MERGED_SAVE_COUNT,
            tuple(self.operators()),
            tuple(parameters),
            self.json_only,
        )

    def missing_stages(self) -> Iterator[Problem]:
        """The gaps that stage numbers and file names show."""
        hint = "gather the strategy files of every pipeline stage, and of one launch only"
        numbers = list(self.stages)
        for before, after in zip([-1, *numbers], numbers, strict=False):
            if after - before > 1:
                gap = (
                    f"stage {after - 1}"
                    if after - before == 2
                    else f"stages {before + 1}-{after - 1}"
                )
                message = f"no file describes {gap}; found {numbered('stage', numbers)}"
                yield Problem(message, self.path, hint=hint, fault=Fault.MISSING_STAGE)
        beyond = [f.rank for f in self.files if f.rank is not None and f.rank >= self.devices]
        if beyond and self.parameters:
            yield Problem(
                f"there are files of {numbered('rank', beyond)}, but the stages found cover "
                f"{counted(self.devices, 'device')}",
                self.path,
                actual=max(beyond) + 1,
                expected=self.devices,
                hint=hint,
                fault=Fault.MISSING_STAGE,
            )

    def require_sound(self) -> "Strategy":
        """Raise unless the files agree and every layout is valid. Stages may be missing."""
        for problem in self.conflicts:
            raise problem.error()
        hint = f"`stratckpt validate {self.path}` lists every fault"
        for stage, name, spec in self.entries():
            try:
                devices = spec.layout.mesh.devices
            except LayoutError as error:
                raise StratckptError(
                    f"{name}: {error.message}", where=stage.path, hint=hint
                ) from None
            if devices != self.stage_devices:
                raise StratckptError(
                    f"{name}: its mesh has {devices} devices; others have {self.stage_devices}",
                    where=stage.path,
                    hint=hint,
                )
        if self.devices > MAX_DEVICES:
            raise StratckptError(
                f"{self.devices} devices are past the limit of {MAX_DEVICES}", where=self.path
            )
        return self

    def require_whole(self) -> "Strategy":
        """Raise unless this is a sound strategy for an entire job."""
        self.require_sound()
        for file in (file for file in self.files if file.has_unknown_fields):
            raise Problem(
                f"{UNKNOWN_FIELDS}, which may change a layout",
                file.path,
                hint=f"to drop them, convert it with --accept {Risk.LOST_LAYOUTS.value}",
            ).error()
        for problem in self.missing_stages():
            raise problem.error()
        return self


@dataclass(frozen=True)
class LayoutLookup:
    """Finds a tensor's layout. A parameter and its optimizer state can stand in for each other."""

    strategy: Strategy
    known: Container[str]
    """The names of all tensors, listed or not."""

    def specs(self, name: str) -> Mapping[int, LayoutSpec]:
        """A tensor's entries, by stage. Empty for a tensor that has no layout."""
        listed = self.strategy.parameters
        if name in listed:
            return listed[name]
        parameter = parameter_of(name, self.known) or name
        return listed.get(parameter) or self._by_state.get(parameter, {})

    @cached_property
    def _by_state(self) -> dict[str, Mapping[int, LayoutSpec]]:
        return {
            parameter: specs
            for name, specs in sorted(self.strategy.parameters.items())
            if (parameter := parameter_of(name, self.known)) and not is_accumulator(name)
        }


def distinct_files(files: Iterable[StrategyFile]) -> Iterable[StrategyFile]:
    """One of each set of files with the same bytes, which the reader has parsed only once."""
    distinct: dict[object, StrategyFile] = {}
    for file in files:
        # Without operators, only the rank tells the stage.
        key = id(file.parameters), id(file.operators), None if file.operators else file.rank
        distinct.setdefault(key, file)
    return distinct.values()


def _stages_of(file: StrategyFile) -> Iterable[Stage]:
    stages: dict[int, Stage] = {}

    def stage(number: int) -> Stage:
        return stages.get(number) or stages.setdefault(number, Stage(number, path=file.path))

    for number, (name, spec) in file.staged_parameters():
        stage(number).parameters[name] = spec
    for name, number, cuts in file.operators:
        stage(number).operators[name] = cuts
    return stages.values()


def _reconcile(known: Stage, other: Stage) -> list[Problem]:
    """Compare two files of one stage. If they agree, `known` gains the shapes of `other`."""
    differing = [
        name
        for name in known.parameters.keys() | other.parameters.keys()
        if not _same_entry(known.parameters.get(name), other.parameters.get(name))
    ] or [name for name, _ in known.operators.items() ^ other.operators.items()]
    if differing:
        more = f" and {len(differing) - 1:,} more" if len(differing) > 1 else ""
        return [
            Problem(
                f"disagrees with {known.path} about stage {known.number}: {min(differing)}{more}",
                other.path,
                hint="they are from different launches; keep the files that match the weights",
                fault=Fault.STAGE_CONFLICT,
            )
        ]
    for name, spec in other.parameters.items():
        mine = known.parameters[name]
        if mine.tensor_shape is None and spec.tensor_shape is not None:
            known.parameters[name] = _with_shape_of(mine, spec)
    return []


def _same_entry(a: LayoutSpec | None, b: LayoutSpec | None) -> bool:
    if a is None or b is None or a == b:
        return a == b
    a, b = a.flattened(), b.flattened()
    shapes_agree = a.shape is None or b.shape is None or a.shape == b.shape
    return shapes_agree and replace(a, tensor_shape=None) == replace(b, tensor_shape=None)


def _with_shape_of(spec: LayoutSpec, flat: LayoutSpec) -> LayoutSpec:
    lengths = iter(flat.tensor_shape or ())
    shape = tuple(prod(islice(lengths, len(axes))) for axes in spec.tensor_map)
    return replace(spec, tensor_shape=shape)
