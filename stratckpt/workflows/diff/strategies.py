"""How two strategies differ in meaning, whatever their encoding, order or spelling."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from stratckpt.checkpoint.outline import Outline
from stratckpt.core import names
from stratckpt.core.cuts import OperatorCuts
from stratckpt.core.layout import Layout
from stratckpt.models import Model
from stratckpt.results.changes import Change, StrategyDiff
from stratckpt.strategy.files import Operator
from stratckpt.strategy.model import Strategy
from stratckpt.strategy.spec import LayoutSpec, aligned
from stratckpt.text import dims
from stratckpt.workflows.diff.folding import fold_changes
from stratckpt.workflows.diff.verdict import verdict

Item = TypeVar("Item")
_Difference = tuple[str, str | None, str | None]
"""Its kind, and the two sides."""

_RENAMED_PRIMITIVES = {"TensorAdd": "Add", "GatherV2": "Gather"}


def compare_strategies(
    a: Outline, b: Outline, glob: str | None, of_jobs: Sequence[Change], *, with_state: bool = True
) -> StrategyDiff:
    """How two strategies differ. `of_jobs` is how the two jobs differ as a whole."""
    old, new = a.strategy, b.strategy
    parameters = old.parameters.keys() | new.parameters.keys()
    # Only a strategy file has operators to compare.
    operators = [_operators(side) if old.files and new.files else {} for side in (old, new)]

    def matters(change: Change) -> bool:
        """Whether to report a change.

        Not every kind of file lists accumulators, optimizer state and whole buffers.
        """
        if change.kind not in ("added", "removed"):
            return True
        if names.is_accumulator(change.name):
            return bool(old.files and new.files)
        lacking = a if change.kind == "added" else b
        is_stored = lacking.checkpoint is not None and change.name in lacking.checkpoint.tensors
        is_whole = (change.before or change.after) == "whole"
        if is_whole and lacking.strategy.names_axes and (is_stored or not lacking.checkpoint):
            return not (role := model and model.weight(change.name)) or role.is_trained
        return with_state or not names.is_optimizer_state(change.name, parameters)

    model = Model.from_names(parameters) if old.names_axes or new.names_axes else None
    changes = [
        *of_jobs,
        *filter(matters, _changes("parameter", old.parameters, new.parameters)),
        *_changes("operator", *operators),
        *_dialect_changes(old, new),
    ]
    outcome = verdict(a, b, changes)
    if glob is not None:
        names.require_match(glob, parameters, "--param")
        changes = [change for change in changes if _concerns(change, glob, parameters)]
    changes.sort(key=lambda change: (change.subject != "job", change.stage or 0))
    among = {"parameter": parameters, "operator": operators[0].keys() | operators[1].keys()}
    return StrategyDiff(tuple(changes), tuple(fold_changes(changes, among)), *outcome)


def _changes(
    subject: Literal["parameter", "operator"],
    old: Mapping[str, Mapping[int, Item]],
    new: Mapping[str, Mapping[int, Item]],
) -> Iterator[Change]:
    for name in sorted(old.keys() | new.keys(), key=names.natural_order):
        before, after = old.get(name), new.get(name)
        if before and after:
            if before.keys() != after.keys():
                sides = (", ".join(map(str, stages)) for stages in (before, after))
                arrival = min(after.keys() - before.keys() or after)
                yield Change(subject, name, "moved", arrival, *sides)
            for stage, item in after.items():
                counterpart = before[min(before, key=lambda other: abs(other - stage))]
                for kind, x, y in _differences(counterpart, item):
                    # Whatever a strategy lists, accumulators have no optimizer shards.
                    if kind != "optimizer" or not names.is_accumulator(name):
                        yield Change(subject, name, kind, stage, x, y)
            continue
        for stage, item in (before or {}).items():
            yield Change(subject, name, "removed", stage, _spelled(item), None)
        for stage, item in (after or {}).items():
            yield Change(subject, name, "added", stage, None, _spelled(item))


def _differences(before: Any, after: Any) -> Iterator[_Difference]:
    if before == after:
        return
    if not isinstance(before, LayoutSpec):
        yield "cut", _spelled(before), _spelled(after)
        return
    if (pair := aligned(before, after)) is None:
        yield "shape", _shape(before), _shape(after)
    before, after = pair or (before, after)
    if _manual(before) != _manual(after):
        yield "manual", _manual(before), _manual(after)
    x, y = (Layout(spec.layout.mesh, spec.layout.tensor_map) for spec in (before, after))
    if str(x) != str(y):
        yield "cut", str(x), str(y)
    elif pair and x.mesh.devices == y.mesh.devices and not x.places_like(y):
        yield "cut", x.placement, y.placement
    if before.layout.optimizer_shards != after.layout.optimizer_shards:
        yield "optimizer", str(before.layout.optimizer_shards), str(after.layout.optimizer_shards)


def _spelled(item: Any) -> str:
    if isinstance(item, LayoutSpec):
        return str(item.layout)
    return ", ".join(map(dims, item)) or "by Layout"


def _shape(spec: LayoutSpec) -> str:
    return f"{spec.ndim}-D" if spec.shape is None else dims(spec.shape)


def _manual(spec: LayoutSpec) -> str:
    text = f"{list(spec.split_shape)} at {list(spec.indices_offset)}" if spec.is_manual else "none"
    return f"{text}, {spec.field} fields" if spec.field else text


def _operators(strategy: Strategy) -> dict[str, dict[int, OperatorCuts]]:
    found: dict[str, dict[int, OperatorCuts]] = {}
    for name, stage, cuts in strategy.operators():
        primitive, joint, rest = name.partition("_")
        name = _RENAMED_PRIMITIVES.get(primitive, primitive) + joint + rest
        found.setdefault(name, {})[stage] = cuts
    return found


def _dialect_changes(old: Strategy, new: Strategy) -> Iterator[Change]:
    """The changes in the sections that only operator-strategy JSON has."""
    before, after = (
        {
            (name, section): repr(_without_aliases(value))
            for section, items in side.json_only.items()
            for name, value in items.items()
        }
        for side in (old, new)
    )
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) != after.get(key):
            name, section = key
            x, y = (f"{section} {side[key]}" if key in side else "none" for side in (before, after))
            yield Change("operator", name, "layout", 0, x, y)


def _without_aliases(value: object) -> object:
    """`value` without the names of mesh axes, which make no difference."""
    if isinstance(value, dict):
        return {key: _without_aliases(value[key]) for key in sorted(value) if key != "alias_name"}
    return list(map(_without_aliases, value)) if isinstance(value, list) else value


def _concerns(change: Change, glob: str, parameters: set[str]) -> bool:
    name = change.name
    if change.subject == "operator":
        name = Operator(name, 0, ()).parameter
    return change.subject == "job" or names.selects(glob, name, parameters)
