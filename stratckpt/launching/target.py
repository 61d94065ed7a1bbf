"""What a reshard is for: the job, and the form that it loads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.errors import StratckptError
from stratckpt.forms.form import Form
from stratckpt.forms.registry import form_loaded_by, form_named, sharded_form_of
from stratckpt.jobs.adapting import adapt
from stratckpt.jobs.job import Job
from stratckpt.jobs.loading import CHECKPOINT2, SAFETENSORS_RANKS, misloads_fused_state
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.launching.deriving import derive, read_target
from stratckpt.models import Trainer
from stratckpt.options import Degrees, Edits, StrPath
from stratckpt.origin.facts import Origin
from stratckpt.origin.optimizer import Optimizer
from stratckpt.results import FormName
from stratckpt.risks import Risk
from stratckpt.storage.location import Location
from stratckpt.strategy.loading import load_strategy
from stratckpt.strategy.model import Strategy
from stratckpt.views.training import Trainee
from stratckpt.views.viewed import Viewed


@dataclass(frozen=True, kw_only=True)
class Writing:
    """What to write, as it was asked for. Most fields are the options of `reshard`."""

    to: StrPath | Degrees | Job | None = None
    form: FormName | None = None
    devices: int | None = None
    trainer: Trainer | None = None
    new_batch: int | None = None
    load_path: str | None = None
    ranks: Collection[int] | None = None
    counters: Mapping[str, float] = field(default_factory=dict)
    keep_unlisted: bool = False
    remove_redundancy: bool = False
    force: bool = False
    edits: Edits = field(default_factory=Edits)
    model: Location | None = None
    part_size: int | None = None
    keys: Mapping[str, object] = field(default_factory=dict)
    """Further dotted keys for job.yaml, which win over all others."""
    output_dir: str | None = None
    """Where the new job is to save."""
    skip_samples: int = 0
    """How far to move the place in the data."""

    def __post_init__(self) -> None:
        for flag, count in (("--part-size", self.part_size), ("--new-batch", self.new_batch)):
            if count is not None and count < 1:
                raise StratckptError(f"{flag} is {count}; expected at least 1")

    @property
    def has_target(self) -> bool:
        asked = self.to, self.form, self.edits, self.devices, self.trainer, self.new_batch
        return any(asked)


@dataclass(frozen=True)
class Target:
    to: Job | Strategy | Degrees | None
    """None keeps the source's layouts."""
    job: Job | None
    """The YAML that the new job's is made from."""
    form: Form
    devices: int | None

    @classmethod
    def of(cls, viewed: Viewed, writing: Writing, accepted: Collection[Risk]) -> "Target":
        origin, devices = viewed.origin, writing.devices
        to = _read(writing)
        job = to if isinstance(to, Job) else origin.job
        if isinstance(to, Strategy) and job and job.trainer != "graph":
            job = None  # Only the graph trainer has strategy files.
        if writing.trainer not in (None, job.trainer if job else origin.trainer):
            to, devices = _for_other_trainer(viewed, to, job, writing, accepted)
            job = to
        form = _form(writing.form, job, viewed.checkpoint, origin)
        _require_use(form, writing)
        return cls(to, job, form, devices)

    @property
    def has_own_job(self) -> bool:
        """Whether the new job is given, as opposed to being the saved one with other degrees."""
        return isinstance(self.to, Job)

    def trainee(self, origin: Origin) -> Trainee:
        if isinstance(self.to, Strategy):
            return Trainee("graph", Optimizer.shown_by(Outline(self.to).owners))
        if self.job:
            return Trainee(self.job.trainer, Optimizer.of_job(self.job))
        return Trainee(origin.trainer, None)

    def resumable(self, new: Parallelism) -> "Target":
        """This target, in rank folders if its job could not resume from Checkpoint 2.0."""
        is_checkpoint2 = self.form.loading == CHECKPOINT2
        if is_checkpoint2 and self.job and misloads_fused_state(self.job.config, new):
            return replace(self, form=form_loaded_by(SAFETENSORS_RANKS))
        return self

    def knows_dp(self, origin: Origin) -> bool:
        """Whether dp can be told from cp, which layouts do not show."""
        has_cp = isinstance(self.to, Degrees) and self.to.cp is not None
        return has_cp or origin.degrees.is_stated or origin.parallelism.replicas == 1


def _read(writing: Writing) -> Job | Strategy | Degrees | None:
    to = writing.to if isinstance(writing.to, Job) else read_target(writing.to, writing.devices)
    return load_strategy(to).require_whole() if isinstance(to, Location) else to


def _for_other_trainer(
    viewed: Viewed,
    to: Job | Strategy | Degrees | None,
    job: Job | None,
    writing: Writing,
    accepted: Collection[Risk],
) -> tuple[Job, int]:
    """The job under its new degrees and in the other trainer's keys, with its devices."""
    from stratckpt.launching.switching import switched  # Its tables are slow to import.

    if not (job and writing.trainer) or isinstance(to, Strategy):
        raise StratckptError(
            "--trainer translates a job's YAML, and takes no strategy",
            hint="give --config, the YAML that saved the run",
        )
    origin, devices = viewed.origin, writing.devices
    if isinstance(to, Degrees):
        batch = writing.new_batch or origin.position.batch_size
        source = Outline.of(viewed.checkpoint), origin.degrees
        new = derive(*source, to, devices, batch=batch, accepted=accepted).parallelism
        job, devices = adapt(job, new, batch=batch).require(), new.devices
    elif devices is None:
        devices = job.stated.devices if job.trainer == "graph" else origin.parallelism.devices
    may_choose = to in (None, Degrees())
    return switched(job, writing.trainer, devices, accepted, may_choose=may_choose), devices


def _form(asked: FormName | None, job: Job | None, source: Checkpoint, origin: Origin) -> Form:
    """The output's form.

    The first of these decides: --as, the new job, the saved job, the source.
    """
    if asked:
        return form_named(asked)
    for one in (job, origin.job):
        if one and one.loading:
            return form_loaded_by(one.loading)
    return form_loaded_by(CHECKPOINT2) if origin.trainer == "pynative" else sharded_form_of(source)


def _require_use(form: Form, writing: Writing) -> None:
    """Refuse options that the output's form has no use for."""
    is_for_a_job = not form.is_model_folder
    for flag, is_given, has_use in (
        ("--remove-redundancy", writing.remove_redundancy, form.can_drop_redundancy),
        ("--part-size", writing.part_size, form.has_parts),
        ("--model", writing.model, form.is_model_folder),
        ("--global-batch-size or --counter", writing.counters, is_for_a_job),
        ("--new-batch", writing.new_batch, is_for_a_job),
        ("--trainer", writing.trainer, is_for_a_job),
        ("--load-path", writing.load_path, is_for_a_job),
    ):
        if is_given and not has_use:
            hint = "leave it out, or pick another form with --as"
            raise StratckptError(f"{flag} has no effect on --as {form.name}", hint=hint)
