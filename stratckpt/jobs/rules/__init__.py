"""The launch rules: what MindFormers 2.1 and MindSpore 2.10 demand of a job.

`validate` lists the rules that a job breaks. job.yaml and the search for degrees first apply the
rules' changes, and then run every rule on the result.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from stratckpt.findings import Problem
from stratckpt.jobs import keys
from stratckpt.jobs.constraints import Counts
from stratckpt.jobs.degrees import cuts_nothing
from stratckpt.jobs.job import Job
from stratckpt.jobs.rules import batch, degrees, model, pipeline, sequence, spelling  # noqa: F401
from stratckpt.jobs.rules.registry import RULES, Launch, LaunchRule, Unmet
from stratckpt.jobs.yaml_values import spelled
from stratckpt.models import Model

_MAX_ROUNDS = 4
"""Of changes: meeting one rule can break another."""


class Broken(NamedTuple):
    rule: LaunchRule
    problem: Problem
    is_fatal: bool


def broken_rules(job: Job, devices: int | None) -> Iterator[Broken]:
    """The rules that a job breaks as it stands. Raises `JobError` for a value of the wrong type."""
    spelling.require_known_modes(job)
    is_open = job.trainer == "pynative" and devices is None
    in_effect = job.stated if is_open else job.degrees(devices)
    launch = Launch(job, in_effect, job.model, job.counts, devices)
    is_off = launch.degrees.devices < job.stated.devices and not cuts_nothing(job.config)
    if is_off and devices is None:  # It is meant for a launcher that switches its degrees on.
        launch = replace(launch, degrees=job.stated)
    for rule, unmet in _unmet(launch) if job.trains else ():
        is_fatal = rule.is_fatal and unmet.is_fatal and not (is_off and devices is None)
        yield Broken(rule, _problem(job, unmet), is_fatal)


def with_rules_met(
    job: Job, devices: int, network: Model | None, counts: Counts
) -> tuple[Job, list[Problem]]:
    """The job with the rules' changes applied, and what the trainer would still refuse."""
    spelling.require_known_modes(job)
    for rounds_left in range(_MAX_ROUNDS, -1, -1):
        found = list(_unmet(Launch(job, job.degrees(devices), network, counts, devices)))
        changes: keys.Keys = {key: x for _, unmet in found for key, x in unmet.changes.items()}
        if not (changes and rounds_left):
            break
        job = job.with_keys(changes)
    return job, [_problem(job, one) for rule, one in found if rule.is_fatal and one.is_fatal]


def _unmet(launch: Launch) -> Iterator[tuple[LaunchRule, Unmet]]:
    for rule in RULES:
        if launch.kind in rule.kinds:
            for unmet in rule.check(launch):
                yield rule, unmet


def _problem(job: Job, unmet: Unmet) -> Problem:
    settings = [
        f"{'it' if key == unmet.key else key} to {spelled(value)}"
        for key, value in unmet.changes.items()
    ]
    hint = unmet.hint or (f"set {' and '.join(settings)}" if settings else "")
    return job.config.problem(unmet.key, unmet.message, hint, unmet.actual, unmet.expected)
