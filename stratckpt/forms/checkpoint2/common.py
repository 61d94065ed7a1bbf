"""common.json: the counters that say how far training has come."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from stratckpt.checkpoint.counters import (
    COUNTERS,
    EXTRAS,
    GLOBAL_STEP,
    SAMPLES,
    counter_tensor,
    read_counter,
    stored_values,
    whole_number,
)
from stratckpt.checkpoint.model import Checkpoint, Step
from stratckpt.findings import Fault, Problem
from stratckpt.forms.checkpoint2.files import COMMON, iteration_number
from stratckpt.forms.resuming import STEP_COUNTERS
from stratckpt.storage.documents import read_json
from stratckpt.storage.location import Location


def read_common(folder: Location) -> dict[str, Any]:
    """An iteration's common.json without its nulls. Empty if there is none."""
    path = folder / COMMON
    common = read_json(path, "checkpoint2-common") if path.exists() else {}
    return {key: value for key, value in common.items() if value is not None}


def step_of(common: Mapping[str, Any], *, is_pynative: bool) -> Step | None:
    """The epoch and the steps done. The pynative trainer's `step_num` is its planned total."""
    epoch, step = common.get("epoch_num"), common.get(GLOBAL_STEP if is_pynative else "step_num")
    return None if epoch is None or step is None else Step(epoch, step)


def with_common(
    checkpoint: Checkpoint, common: Mapping[str, Any], listed: Container[str]
) -> Checkpoint:
    """Add the counters that a resume reads: common.json's, but for a listed `global_step`."""
    tensors, problems = dict(checkpoint.tensors), list(checkpoint.problems)
    extras = {name: common[name] for name in EXTRAS if name in common and name not in COUNTERS}
    for name in filter(common.__contains__, COUNTERS):
        stored = read_counter(checkpoint, name)
        if name == GLOBAL_STEP and stored is not None:
            if name in listed:
                extras[name] = common[name]
                continue
            if stored != common[name]:
                if len(stored_values(checkpoint, name)) > 1:
                    continue  # The check of replicas will name the files of another step.
                problems.append(
                    _disagreement(checkpoint, f"the weight files have {stored}", common)
                )
        if common[name] != stored:
            tensors[name] = counter_tensor(name, common[name])
    steps = {common[name] for name in ("step_num", GLOBAL_STEP) if name in common}
    if GLOBAL_STEP in common and iteration_number(checkpoint.path) not in {None, *steps}:
        problem = _disagreement(checkpoint, f"its folder is {checkpoint.path.name}", common)
        loaded = read_counter(replace(checkpoint, tensors=tensors), GLOBAL_STEP)
        problems.append(replace(problem, actual=loaded))
    if not (path := checkpoint.path / COMMON).exists():
        message = "it is missing, so the save has no counters to resume from"
        problems.append(Problem(message, path, hint="copy it here", fault=Fault.DOUBTFUL_STEP))
    strategy = checkpoint.strategy
    is_pynative = strategy.names_axes if strategy else SAMPLES in common  # One device.
    step = step_of(common, is_pynative=is_pynative)
    return replace(checkpoint, tensors=tensors, extras=extras, step=step, problems=problems)


def common_for(source: Checkpoint) -> dict[str, Any]:
    """The common.json of an output, with null for each counter that the source lacks."""
    counters = {name: whole_number(source, name) for name in STEP_COUNTERS}
    return {**counters, "loss_scale": read_counter(source, "loss_scale"), **source.extras}


def _disagreement(checkpoint: Checkpoint, other: str, common: Mapping[str, Any]) -> Problem:
    return Problem(
        f"it has global_step {common[GLOBAL_STEP]}, but {other}; a resume goes by {COMMON}",
        checkpoint.path / COMMON,
        actual=common[GLOBAL_STEP],
        hint="check that all of the folder's files are of one save",
        fault=Fault.DOUBTFUL_STEP,
    )
