"""STG, and the LAY rules that compare entries: a job's files taken together."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from stratckpt.core import names
from stratckpt.core.limits import MAX_DEVICES
from stratckpt.findings import Fault, Problem
from stratckpt.strategy.model import Strategy
from stratckpt.strategy.spec import aligned
from stratckpt.text import counted
from stratckpt.validation.registry import Checks, fault_rule
from stratckpt.validation.rules.layouts import layout_of


@dataclass(frozen=True)
class Stages:
    strategy: Strategy
    is_whole: bool
    """False for the files of some stages only."""
    devices: int | None
    """What --devices says."""


STAGES = Checks[Stages]()


@STAGES.rule("LAY008")
def mixed_device_counts(stages: Stages) -> Iterator[Problem]:
    """A parameter's mesh has another number of devices than the others.

    Meshes may differ in shape, but all span one stage, and all stages are of one size.
    """
    usual = stages.strategy.stage_devices
    for stage, name, spec in stages.strategy.entries():
        if spec.devices != usual and 0 < spec.devices <= MAX_DEVICES >= usual > 0:
            yield Problem(
                f"mesh {list(spec.dev_matrix)} has {counted(spec.devices, 'device')}; "
                f"other layouts have {usual}",
                stage.path,
                name,
                spec.devices,
                usual,
                "the entries are from different launches; save the strategy again",
            )


@STAGES.rule("LAY009")
def wrong_device_count(stages: Stages) -> Iterator[Problem]:
    """A strategy is not for the number of devices that --devices gives.

    A job has its stage count times its mesh size, and at most 2^20. One stage's file cannot show
    how many stages follow, so there the number only has to be possible.
    """
    strategy, wanted = stages.strategy, stages.devices
    if not strategy.parameters or not 0 < strategy.stage_devices <= MAX_DEVICES:
        return
    found = f"{counted(strategy.stage_count, 'stage')} of {strategy.stage_devices}"
    if strategy.devices > MAX_DEVICES:
        message = f"it is for {strategy.devices} devices ({found}); the limit is {MAX_DEVICES}"
        hint = "check the stage numbers"
        yield Problem(message, strategy.path, "", strategy.devices, MAX_DEVICES, hint)
    elif wanted is not None and wanted != strategy.devices:
        could_have_more = not stages.is_whole and not _shows_no_pipeline(strategy)
        if not (
            could_have_more and wanted > strategy.devices and wanted % strategy.stage_devices == 0
        ):
            message = (
                f"it is for {counted(strategy.devices, 'device')} ({found}); expected {wanted}"
            )
            hint = f"`stratckpt infer degrees … --devices {wanted}` lists the settings that fit"
            yield Problem(message, strategy.path, "", strategy.devices, wanted, hint)


fault_rule(
    "STG001",
    Fault.MISSING_STAGE,
    """No file describes one of the pipeline's stages.

    Gaps show in stage numbers and in the ranks of file names. This is checked for folders and
    merged files; one stage's file, named by itself, is not expected to be the whole job.
    """,
)
fault_rule(
    "STG002",
    Fault.STAGE_CONFLICT,
    """Two files disagree about one stage.

    All ranks of a stage save the same strategy. A launch overwrites only its own ranks' files, so
    those of a larger, earlier one may be left among them.
    """,
)


@STAGES.rule("STG003")
def shared_parameter_differs(stages: Stages) -> Iterator[Problem]:
    """Stages that share a parameter disagree about its shape.

    Each stage may cut a tied embedding in its own way, but it is one tensor.
    """
    for name, by_stage in stages.strategy.parameters.items():
        (first, expected), *others = by_stage.items()
        for number, spec in others:
            if layout_of(spec) and layout_of(expected) and not aligned(expected, spec):
                here, there = (
                    list(s.shape) if s.shape else f"{s.ndim}-D" for s in (spec, expected)
                )
                message = f"it is {here} in stage {number}, and {there} in stage {first}"
                hint = "the stages' files are from different models; save them again"
                yield Problem(message, stages.strategy.stages[number].path, name, here, there, hint)


@STAGES.rule("STG004")
def state_unlike_parameter(stages: Stages) -> Iterator[Problem]:
    """Optimizer state is laid out unlike its parameter, or is in another stage.

    The optimizer updates a rank's slice with that rank's state, element by element. Gradient
    accumulators may differ in optimizer sharding, and factored state in its dims.
    """
    listed = stages.strategy.parameters
    for stage, name, spec in stages.strategy.entries():
        if not (parameter := names.parameter_of(name, listed)):
            continue
        hint = f"give it the entry of {parameter}"
        if not (own := stage.parameters.get(parameter)):
            numbers = list(listed[parameter])
            message = f"it is in stage {stage.number}; its parameter is in stage {numbers[0]}"
            yield Problem(message, stage.path, name, stage.number, numbers[0], hint)
            continue
        state, expected = layout_of(spec), layout_of(own)
        if spec == own or not state or not expected or state.ndim != expected.ndim:
            continue
        if names.is_accumulator(name):
            state, expected = state.without_optimizer_shards(), expected.without_optimizer_shards()
        if not state.places_like(expected) and spec.devices == own.devices:
            pair = str(state), str(expected)
            pair = pair if pair[0] != pair[1] else (state.placement, expected.placement)
            yield Problem(
                f"it is {pair[0]}; its parameter is {pair[1]}", stage.path, name, *pair, hint
            )
        elif spec.shape and own.shape and spec.shape != own.shape and prod(spec.shape) > 1:
            message = f"its shape is {list(spec.shape)}; its parameter's is {list(own.shape)}"
            yield Problem(message, stage.path, name, spec.shape, own.shape, hint)


def _shows_no_pipeline(strategy: Strategy) -> bool:
    """Whether there is optimizer state but no accumulator, which a training pipeline would have."""
    state = [name for name in strategy.parameters if names.parameter_of(name, strategy.parameters)]
    return bool(state) and not any(map(names.is_accumulator, state))
