"""OPS: operator strategies. Files omit attributes, so only what none could excuse is reported."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import prod

from stratckpt.core.cuts import OperatorCuts
from stratckpt.core.layout import Layout
from stratckpt.core.limits import MAX_DEVICES, MAX_DIMS
from stratckpt.findings import Problem
from stratckpt.operators import Refused, possible_input_layouts
from stratckpt.strategy.files import Operator
from stratckpt.validation.rules.layouts import layout_of
from stratckpt.validation.rules.stages import STAGES, Stages


@STAGES.rule("OPS001")
def cuts_exceed_devices(stages: Stages) -> Iterator[Problem]:
    """An operator cuts an input into a number of parts that does not divide the stage's devices.

    Fewer parts than devices is fine: the rest repeat the computation. Where a file has no layouts
    to count the devices by, --devices says.
    """
    devices = _stage_devices(stages)
    for operator in stages.strategy.operators():
        if (number := _misfit(operator.cuts, devices)) is not None:
            cuts = operator.cuts[number][:MAX_DIMS]
            expected = f"a divisor of {devices}" if devices else f"1 to {MAX_DEVICES}"
            yield Problem(
                f"input {number} is cut {list(cuts)}, into {prod(cuts)} parts; expected {expected}",
                stages.strategy.stages[operator.stage].path,
                operator.name,
                prod(cuts),
                expected,
                "check the operator's shard() against the degrees of the job",
            )


@STAGES.rule("OPS002")
def strategy_refused(stages: Stages) -> Iterator[Problem]:
    """MindSpore's compiler would refuse an operator's strategy.

    It is reported only if no shapes and no attributes, such as transposes, make it valid.
    Operators that stratckpt has no rule for pass.
    """
    for operator in stages.strategy.operators():
        try:
            _outcomes(operator, _stage_devices(stages))
        except Refused as refusal:
            yield Problem(
                f"{[list(cuts) for cuts in operator.cuts]} is refused: {refusal.reason}",
                stages.strategy.stages[operator.stage].path,
                operator.name,
                operator.cuts,
                refusal.rule,
                "`stratckpt infer op` tries a strategy out",
            )


@STAGES.rule("OPS003")
def layout_contradicts_operator(stages: Stages) -> Iterator[Problem]:
    """A parameter's layout is none that its operator's strategy could give it.

    An operator is named for its first parameter. With several such operators, agreeing with one
    is enough.
    """
    for stage in stages.strategy.stages.values():
        users: dict[str, list[Operator]] = defaultdict(list)
        for operator in stage.operator_items():
            users[operator.parameter].append(operator)
        for name, spec in stage.parameters.items():
            layout = layout_of(spec) if name in users else None
            if layout is None or spec.devices != stages.strategy.stage_devices:
                continue
            layout = replace(layout, optimizer_shards=1, row_blocks=())
            options = [_inputs_like(operator, layout) for operator in users[name]]
            if all(options) and not any(layout.places_like(x) for xs in options for x in xs):
                operator = users[name][0]
                possible = " or ".join(dict.fromkeys(map(str, options[0])))
                actual = str(layout) if str(layout) not in possible else layout.placement
                message = f"it is {actual}; {operator.primitive} cuts its inputs {possible}"
                hint = f"one of the two was edited; compare it with {operator.name}"
                yield Problem(message, stage.path, name, actual, possible, hint)


def _stage_devices(stages: Stages) -> int | None:
    if stages.strategy.parameters:
        devices = stages.strategy.stage_devices
    else:
        devices = (stages.devices or 0) // stages.strategy.stage_count
    return devices if 0 < devices <= MAX_DEVICES else None


def _misfit(strategy: OperatorCuts, devices: int | None) -> int | None:
    """The first input whose cuts do not fit."""
    for number, cuts in enumerate(strategy):
        parts = prod(cuts) if len(cuts) <= MAX_DIMS else 0
        if not 0 < parts <= MAX_DEVICES or (devices or parts) % parts:
            return number
    return None


def _outcomes(operator: Operator, devices: int | None) -> list[tuple[Layout, ...]]:
    if devices is None or _misfit(operator.cuts, devices) is not None:
        return []
    return possible_input_layouts(operator.primitive, operator.cuts, devices) or []


def _inputs_like(operator: Operator, layout: Layout) -> list[Layout]:
    """The layouts that an input with as many dims could have. Empty where nothing is known."""
    try:
        outcomes = _outcomes(operator, layout.mesh.devices)
    except Refused:
        return []
    return [x for inputs in outcomes for x in inputs if x.ndim == layout.ndim]
