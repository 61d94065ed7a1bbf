"""A source as a derivation sees it: a run, a strategy, or a job that has saved nothing yet."""

from dataclasses import dataclass, replace

from stratckpt.checkpoint.outline import Outline
from stratckpt.core import names
from stratckpt.core.devices import CLUSTER_SIZES, is_cluster_size
from stratckpt.core.layout import Layout
from stratckpt.errors import StratckptError, warn
from stratckpt.jobs.job import Job, is_job
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.launching.sources import read_outline, saved_job
from stratckpt.models import Model
from stratckpt.options import Degrees, Reading
from stratckpt.origin.evidence import Evidence, evidence_of
from stratckpt.placing.derive import Deriver
from stratckpt.placing.inventory import Inventory
from stratckpt.storage.location import Location, locate
from stratckpt.strategy.model import Stage, Strategy
from stratckpt.strategy.spec import LayoutSpec

_UNCHANGED = Degrees()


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
        return cls(outline, evidence_of(outline, saved_job(path, outline, reading)))

    @classmethod
    def of_job(cls, job: Job, devices: int | None) -> "Described":
        """The layouts that a job would have. It has none unless its family and sizes are known."""
        if job.trainer == "pynative" and devices is None:
            devices = job.fewest_devices
            warn(f"{job.path} does not state its dp; without --devices, taking {devices}")
        evidence = Evidence(job.parallelism(devices), job.model, job, is_stated=True)
        if not job.trains or not (deriver := deriver_of(job)):
            return cls(Outline(Strategy(job.path, {})), evidence, is_yaml=True)
        strategy = deriver.derive(evidence.parallelism).strategy
        return cls(replace(deriver.inventory.source, strategy=strategy), evidence, is_yaml=True)

    @classmethod
    def of_model(cls, model: Model, path: Location) -> "Described":
        """A model of known sizes, whole on one device."""
        known = model.require_parameters()
        whole = {
            n: LayoutSpec.of(Layout.replicated(len(p.shape)), p.shape) for n, p in known.items()
        }
        sizes = {name: p.element_bytes for name, p in known.items()}
        outline = Outline(Strategy(path, {0: Stage(0, whole)}), element_bytes=sizes)
        return cls(outline, Evidence(Parallelism(trainer=model.trainer), model))

    def note_doubt(self) -> None:
        if self.evidence.rivals:
            warn(f"{self.outline.strategy.path}: {self.evidence.doubt}. --config settles it")


def deriver_for(
    source: Outline, evidence: Evidence, to: Job | Degrees, job: Job | None = None
) -> Deriver:
    """A deriver of targets for a source. With degrees, `job` stands in for the source's own."""
    strategy = source.strategy.require_whole()
    if not strategy.parameters:
        raise StratckptError("it has no parameter layouts to start from", where=strategy.path)
    if isinstance(to, Job):
        model = to.model_among(strategy.parameters) or Model.from_names(strategy.parameters)
        return Deriver(Inventory(source, [strategy], model, to, lists_all=True), evidence)
    like = read_outline(locate(to.like)) if to.like else None
    strategies = [strategy, like.strategy.require_whole()] if like else [strategy]
    inventory = Inventory(source, strategies, evidence.model, job or evidence.job, to.opt_exclude)
    for glob in to.opt_exclude:
        names.require_match(glob, inventory.roles, "--opt-exclude")
    return Deriver(inventory, evidence, evidence_of(like).parallelism if like else None)


def deriver_of(job: Job, degrees: Degrees = _UNCHANGED) -> Deriver | None:
    """A deriver of targets for a job's own model. None unless its family and sizes are known."""
    if not job.model or not job.model.has_default_sizes or not job.model.parameters():
        return None
    whole = Described.of_model(job.model, job.path)
    return deriver_for(whole.outline, whole.evidence, degrees, job)


def note_device_count(new: Parallelism) -> None:
    """Warn of layouts for a number of devices that MindSpore cannot be launched on."""
    if new.trainer == "graph" and not is_cluster_size(new.devices):
        warn(f"MindSpore 2.10 runs on {CLUSTER_SIZES} devices, not {new.devices}")
