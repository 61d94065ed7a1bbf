"""Deriving a target, and describing a job that has saved nothing yet."""

from dataclasses import dataclass, replace

from stratckpt.checkpoint.outline import Outline
from stratckpt.core.devices import CLUSTER_SIZES, is_cluster_size
from stratckpt.core.layout import Layout
from stratckpt.errors import StratckptError, warn
from stratckpt.jobs.constraints import uneven_heads
from stratckpt.jobs.job import Job, is_job, read_job
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.launching.sources import read_outline
from stratckpt.models import Model
from stratckpt.options import Degrees, Reading, StrPath
from stratckpt.origin.evidence import Evidence, evidence_of
from stratckpt.placing.derive import Derived, Deriver
from stratckpt.placing.inventory import Inventory
from stratckpt.storage.location import Location, locate
from stratckpt.strategy.model import Stage, Strategy
from stratckpt.strategy.spec import LayoutSpec


@dataclass(frozen=True)
class Described:
    """A run, a strategy or a YAML, as its layouts and its parallelism."""

    outline: Outline
    evidence: Evidence
    is_yaml: bool = False

    @classmethod
    def read(cls, path: Location, reading: Reading, devices: int | None = None) -> "Described":
        if is_job(path):
            return cls.of_job(Job.read(path), devices)
        outline = read_outline(path, reading)
        return cls(outline, evidence_of(outline, read_job(reading.config)))

    @classmethod
    def of_job(cls, job: Job, devices: int | None) -> "Described":
        """It has no layouts unless its family and sizes are known."""
        if job.trainer == "pynative" and devices is None:
            devices = job.fewest_devices
            warn(f"{job.path} does not state its dp; without --devices, taking {devices}")
        evidence = Evidence(job.parallelism(devices), job.model, job, is_stated=True)
        known = job.model.parameters() if job.model and job.model.has_default_sizes else None
        if not known or not job.trains:
            return cls(Outline(Strategy(job.path, {})), evidence, is_yaml=True)
        whole = {
            n: LayoutSpec.of(Layout.replicated(len(p.shape)), p.shape) for n, p in known.items()
        }
        sizes = {name: p.element_bytes for name, p in known.items()}
        outline = Outline(Strategy(job.path, {0: Stage(0, whole)}), element_bytes=sizes)
        deriver = deriver_for(outline, Evidence(Parallelism(trainer=job.trainer)), job)
        strategy = deriver.derive(evidence.parallelism).strategy
        return cls(replace(outline, strategy=strategy), evidence, is_yaml=True)

    def note_doubt(self) -> None:
        if self.evidence.rivals:
            warn(f"{self.outline.strategy.path}: {self.evidence.doubt}. --config settles it")


def read_target(
    to: StrPath | Degrees | None, devices: int | None
) -> Job | Location | Degrees | None:
    if to is None:
        return None if devices is None else Degrees()
    if isinstance(to, Degrees):
        return to
    return Job.read(path) if is_job(path := locate(to)) else path


def derive_strategy(
    path: Location, reading: Reading, to: StrPath | Degrees, devices: int | None
) -> Derived:
    target = read_target(to, devices)
    if not isinstance(target, Job | Degrees):
        raise StratckptError("a strategy is derived from degrees, or from a job's YAML", where=to)
    source = Described.read(path, reading)
    derived = derive(source.outline, source.evidence, target, devices)
    if derived.parallelism.trainer == "pynative":
        raise StratckptError(
            "the pynative trainer has no strategy files", hint="reshard the run itself"
        )
    return derived


def derive(source: Outline, evidence: Evidence, to: Job | Degrees, devices: int | None) -> Derived:
    deriver = deriver_for(source, evidence, to)
    inventory = deriver.inventory
    if isinstance(to, Degrees):
        derived = deriver.by_degrees(to, devices)
    else:
        if not to.trains:
            raise StratckptError("this job does not train, so it has other layouts", where=to.path)
        for misfit in inventory.misfits():
            raise StratckptError(f"this job is for another model: {misfit}", where=to.path)
        new = to.parallelism(devices, inventory.layers.count)
        if new.devices < to.stated.devices:
            warn(f"{to.path}: its degrees are switched off, so the target is {new.setting}")
        derived = deriver.by_parallelism(new)
    for obstacle in uneven_heads(derived.parallelism, inventory.counts):
        warn(f"{obstacle.message}, so MindFormers will refuse the job")
    note_device_count(derived.parallelism)
    return derived


def deriver_for(source: Outline, evidence: Evidence, to: Job | Degrees) -> Deriver:
    strategy = source.strategy.require_whole()
    if not strategy.parameters:
        raise StratckptError("it has no parameter layouts to start from", where=strategy.path)
    if isinstance(to, Job):
        model = to.model_among(strategy.parameters) or Model.from_names(strategy.parameters)
        return Deriver(Inventory(source, [strategy], model, to, lists_all=True), evidence)
    like = read_outline(locate(to.like)) if to.like else None
    strategies = [strategy, like.strategy.require_whole()] if like else [strategy]
    inventory = Inventory(source, strategies, evidence.model, evidence.job, to.opt_exclude)
    return Deriver(inventory, evidence, evidence_of(like).parallelism if like else None)


def note_device_count(new: Parallelism) -> None:
    if new.trainer == "graph" and not is_cluster_size(new.devices):
        warn(f"MindSpore 2.10 runs on {CLUSTER_SIZES} devices, not {new.devices}")
