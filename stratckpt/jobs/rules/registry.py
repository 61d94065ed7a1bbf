"""What a launch rule is: one condition of a trainer, and the change of keys that meets it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from stratckpt.jobs import keys
from stratckpt.jobs.batch import GlobalBatch, read_batch
from stratckpt.jobs.config import Config
from stratckpt.jobs.constraints import Counts, Obstacle
from stratckpt.jobs.degrees import is_parallel
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.models import Model

Kind = Literal["mcore", "legacy", "pynative"]
"""The graph trainer with either kind of model, or the pynative trainer."""
GRAPH: tuple[Kind, ...] = ("mcore", "legacy")


@dataclass(frozen=True)
class Unmet:
    """A condition that a job does not meet."""

    key: str
    message: str
    hint: str = ""
    changes: keys.Keys = field(default_factory=dict)
    """The keys that meet it, if any do so without altering the arithmetic or the layouts."""
    is_fatal: bool = True
    """False where the job may yet launch: on an earlier release, or with a launcher's help."""
    actual: object = None
    expected: object = None


@dataclass(frozen=True)
class Launch:
    """A job on its devices, as the rules see it."""

    job: Job
    degrees: Parallelism
    model: Model | None
    """No change of keys alters it, so it is built once for all the degrees of a search."""
    counts: Counts
    devices: int | None
    """How many it is launched on, if that is known."""

    @property
    def config(self) -> Config:
        return self.job.config

    @cached_property
    def kind(self) -> Kind:
        return "legacy" if self.job.is_legacy else "mcore" if self.is_graph else "pynative"

    @property
    def is_graph(self) -> bool:
        return self.job.trainer == "graph"

    @cached_property
    def is_parallel(self) -> bool:
        """Whether MindSpore's parallel compiler runs."""
        return is_parallel(self.config, self.degrees)

    @property
    def is_current(self) -> bool:
        """Whether conditions that are new in MindFormers 2.1 bind it.

        Most legacy models run only on earlier releases.
        """
        return self.kind != "legacy"

    @property
    def knows_dp(self) -> bool:
        return self.is_graph or self.degrees.devices == self.devices

    @cached_property
    def batch(self) -> GlobalBatch:
        return read_batch(self.config, self.degrees)

    def option(self, name: str) -> Any:
        """One of the model's keys, as the YAML or else its config.json states it."""
        return self.config.section(self.key("model")).get(name, self.job.folder_keys.get(name))

    def size(self, name: str) -> int:
        """One of the model's sizes, or 0 if it is unknown."""
        value = (self.model.keys if self.model else self.job.model_keys).get(name)
        return value if type(value) is int else 0

    def key(self, name: str) -> str:
        return self.job.key(name)

    def model_key(self, name: str) -> str:
        return f"{self.key('model')}.{name}"

    def unmet(self, obstacles: Iterable[Obstacle]) -> Iterator[Unmet]:
        return (Unmet(self.key(degree), message) for degree, message in obstacles)


Check = Callable[[Launch], Iterator[Unmet]]


@dataclass(frozen=True)
class LaunchRule:
    code: str
    check: Check
    """Its name names the rule, and its docstring explains it to users."""
    kinds: tuple[Kind, ...]
    is_fatal: bool


RULES: list[LaunchRule] = []


def rule(code: str, *kinds: Kind, is_fatal: bool = True) -> Callable[[Check], Check]:
    """Register a rule for these kinds of job, or else for all."""

    def add(check: Check) -> Check:
        RULES.append(LaunchRule(code, check, kinds or (*GRAPH, "pynative"), is_fatal))
        RULES.sort(key=lambda one: one.code)
        return check

    return add
