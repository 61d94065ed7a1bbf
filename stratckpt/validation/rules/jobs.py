"""JOB: a MindFormers YAML, before it costs a launch.

The trainers' own conditions are the launch rules of `jobs.rules`. Those here are about reading the
job on this machine, and about its memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from stratckpt.findings import Finding, Problem
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job
from stratckpt.jobs.rules import broken_rules
from stratckpt.jobs.rules.registry import RULES as LAUNCH_RULES
from stratckpt.storage.location import locate
from stratckpt.validation.registry import ERROR, RULES, WARNING, Checks, register

for _rule in LAUNCH_RULES:
    _name, _text = _rule.check.__name__.replace("_", "-"), _rule.check.__doc__ or ""
    register(_rule.code, _name, ERROR if _rule.is_fatal else WARNING, _text)


@dataclass(frozen=True)
class Unread:
    """What stopped the reading of a job."""

    file: Problem | None = None
    value: Problem | None = None


READING = Checks[Unread]()
MODEL = Checks[Job]()
MEMORY = Checks[tuple[Job, int | None]]()


def launch_findings(job: Job, devices: int | None) -> Iterator[Finding]:
    """What a job breaks. Raises `JobError` for a value of the wrong type."""
    for rule, problem, is_fatal in broken_rules(job, devices):
        finding = RULES[rule.code].finding(problem)
        yield finding if is_fatal else replace(finding, severity=WARNING)
    for finding in MODEL.findings(job) if job.trains else ():
        yield replace(finding, severity=ERROR) if _lacks_model(job) else finding
    yield from MEMORY.findings((job, devices))


@READING.rule("JOB001")
def unreadable_job(unread: Unread) -> Iterator[Problem]:
    """The file is not a job's YAML, or one of its bases cannot be read.

    Tags that would run code are refused, as is a file past 256 KiB, or past 50,000 values once its
    aliases are expanded.
    """
    yield from filter(None, [unread.file])


@READING.rule("JOB002")
def wrong_value(unread: Unread) -> Iterator[Problem]:
    """A degree, size, mode or switch has a value of the wrong type or range.

    The other rules need these values, so they wait until it is mended.
    """
    yield from filter(None, [unread.value])


@MODEL.rule("JOB013", WARNING)
def unknown_model(job: Job) -> Iterator[Problem]:
    """`pretrained_model_dir` has no config.json here, or the model is of no known family.

    The degrees are then checked only against the sizes that the YAML states. It is an error if the
    folder is here without a config.json, or if it is absent and the YAML states no sizes, unless
    it is a template's `/path/...`.
    """
    effect = "sizes that the YAML omits are not checked"
    if _lacks_model(job):
        message = "there is no config.json here, so the job has no model to build"
        hint = "name the model's folder; if only the cluster has it, --ignore JOB013"
        yield job.config.problem(keys.MODEL_FOLDER, message, hint)
    elif job.lacks_model_folder:
        yield job.config.problem(keys.MODEL_FOLDER, f"there is no config.json here, so {effect}")
    elif not job.model:
        yield job.config.problem(job.key("model"), f"its family is unknown, so {effect}")


@MEMORY.rule("JOB030")
def too_little_memory(launch: tuple[Job, int | None]) -> Iterator[Problem]:
    """A rank's weights, gradients and optimizer state alone exceed `max_device_memory`.

    Activations come on top, so a job that passes may still run out. A pynative job is checked only
    with --devices.
    """
    job, devices = launch
    is_known = job.trainer == "graph" or devices is not None
    if is_known and job.trains and job.config.get("context.max_device_memory"):
        from stratckpt.launching.memory import excess  # Slow to import.

        degrees = job.degrees(devices or job.stated.devices)
        yield from filter(None, [excess(job, degrees)])


def _lacks_model(job: Job) -> bool:
    """Whether the missing config.json would stop a launch here, or leaves nothing to check."""
    name = str(job.config.get(keys.MODEL_FOLDER))
    if not job.lacks_model_folder or job.is_legacy or "://" in name:
        return False
    is_template = PurePosixPath(name.lstrip("./")).parts[:1] == ("path",)
    return locate(name).is_dir() or not (is_template or job.counts.heads)
