"""What a reshard is for: the new job's form and layouts, and how to launch it."""

from dataclasses import dataclass, replace
from functools import cached_property

from stratckpt.checkpoint.counters import BATCH_SIZE, COUNTERS, whole_number, with_counters
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.core.patterns import fold
from stratckpt.errors import StratckptError, warn
from stratckpt.forms.checkpoint2.reading import KIND as CHECKPOINT2
from stratckpt.forms.opening import form_named
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job, read_job
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.launching.deriving import derive, note_device_count, read_target
from stratckpt.launching.settings import Handover
from stratckpt.models import Model
from stratckpt.models.huggingface import OPTIONS, has_huggingface_names
from stratckpt.options import JOB_FILE, Degrees, Reading, StrPath
from stratckpt.origin.evidence import RECORD_TOPIC, STACKED_EXPERTS, Evidence, evidence_of
from stratckpt.origin.facts import Origin
from stratckpt.results import FormName
from stratckpt.results.degrees import Derivation
from stratckpt.storage.location import Location
from stratckpt.strategy.loading import load_strategy
from stratckpt.strategy.model import Strategy
from stratckpt.text import some


@dataclass(frozen=True)
class Placed:
    strategy: Strategy
    parallelism: Parallelism
    derivation: Derivation | None = None
    is_certain: bool = True
    """False where the layouts fit several parallelisms."""


@dataclass(frozen=True)
class Advice:
    """How to launch the new job."""

    resumes: bool = False
    job: bytes | None = None
    keys: tuple[str, ...] = ()
    """Lines of YAML, where there is no job."""

    @property
    def documents(self) -> dict[str, bytes]:
        return {} if self.job is None else {JOB_FILE: self.job}


@dataclass(frozen=True)
class Target:
    source: Checkpoint
    """As it was opened."""
    to: Job | Location | Degrees | None
    asked_form: FormName | None
    saved_job: Job | None
    devices: int | None

    @classmethod
    def of(
        cls,
        source: Checkpoint,
        to: StrPath | Degrees | None,
        form: FormName | None,
        reading: Reading,
        devices: int | None = None,
    ) -> "Target":
        return cls(source, read_target(to, devices), form, read_job(reading.config), devices)

    @property
    def job(self) -> Job | None:
        """The YAML that the new job's is made from."""
        return self.to if isinstance(self.to, Job) else self.saved_job

    @cached_property
    def wanted_model(self) -> Model | None:
        return self.job.model_among(self.source.names) if self.job else None

    @cached_property
    def form(self) -> FormName:
        if self.asked_form:
            return self.asked_form
        for job in (self.job, self.saved_job):
            if job and job.form:
                return job.form
        if self._evidence.parallelism.trainer == "pynative":
            return "checkpoint2"
        if self.source.kind == CHECKPOINT2:
            if self.job:
                return "checkpoint2"
            warn("writing rank folders from Checkpoint 2.0; --as checkpoint2 keeps its form")
        return self.source.format

    def place(self, viewed: Checkpoint) -> Placed:
        """The layouts for the tensors of the source, as they are after any views."""
        if self.to is None:
            evidence = self._evidence
            if viewed.strategy or evidence.parallelism.devices == 1 or not self._is_sharded:
                strategy = viewed.strategy or Strategy(viewed.path, {})
                return Placed(strategy, evidence.parallelism, is_certain=not evidence.rivals)
        if isinstance(self.to, Location):
            strategy = load_strategy(self.to).require_whole()
            evidence = evidence_of(Outline(strategy))
            note_device_count(evidence.parallelism)
            return Placed(strategy, evidence.parallelism, is_certain=not evidence.rivals)
        if self.to is None and not self.saved_job:
            return Placed(Strategy(viewed.path, {}), Parallelism(trainer=self._saved.trainer))
        outline = Outline.of(viewed)
        if viewed.unseen.keys() - outline.shapes.keys():
            raise StratckptError(
                "this machine cannot see every tensor's shape, so it might derive another target",
                where=viewed.path,
                hint="derive it once, with `stratckpt reshard STRATEGY -o FILE …`, and give "
                "--to FILE",
            )
        evidence = self._evidence
        if viewed.names != self.source.names and not self.saved_job:
            evidence = replace(evidence, model=Model.from_names(viewed.names))
        derived = derive(outline, evidence, self.to or Degrees(), self.devices)
        return Placed(derived.strategy, derived.parallelism, derived.derivation)

    def fitted(self, run: Checkpoint, placed: Placed) -> Checkpoint:
        """With the counters that the new job needs, and its parallelism for the record."""
        new = placed.parallelism
        has_counters = bool(run.tensors.keys() & COUNTERS.keys())
        lacks_batch = has_counters and BATCH_SIZE not in run.tensors
        if lacks_batch and self.form == "checkpoint2" and (size := self._stated_batch_size):
            run = with_counters(run, {BATCH_SIZE: size})
        if placed.strategy.names_axes and (model := Model.from_names(run.names)):
            unlisted = run.tensors.keys() - placed.strategy.parameters.keys()
            buffers = [name for name in unlisted if (w := model.weight(name)) and not w.is_trained]
            whole = {name: replace(run.tensors[name], has_layout=False) for name in buffers}
            run = replace(run, tensors={**run.tensors, **whole})
        recorded = {topic: x for topic, x in run.recorded.items() if topic != RECORD_TOPIC}
        if placed.is_certain and self.form != "huggingface":
            recorded[RECORD_TOPIC] = new.as_json()
        return replace(run, recorded=recorded)

    def advice(
        self,
        run: Checkpoint,
        origin: Origin,
        placed: Placed,
        output: Location | None,
        *,
        is_edited: bool,
    ) -> Advice:
        new, form = placed.parallelism, self.form
        if form == "huggingface":
            return Advice()
        if has_huggingface_names(run.names):
            warn(
                "the output keeps Hugging Face's names, which MindFormers' own models do not have; "
                "--names mindformers translates them, and --as huggingface writes a model folder"
            )
        if new.trainer == "pynative" and form != "checkpoint2":
            if isinstance(self.to, Job):
                raise StratckptError(
                    "the pynative trainer loads only Checkpoint 2.0",
                    where=self.to.path,
                    hint="leave out --as",
                )
            warn("the pynative trainer cannot load this form; --to JOB translates for the other")
            return Advice()
        batch_size = whole_number(run, BATCH_SIZE) or self._stated_batch_size
        handover = Handover(
            old=self._saved,
            new=new,
            form=form,
            resumes=origin.resumes,
            has_experts=any(map(STACKED_EXPERTS.search, run.names)),
            batch_size=batch_size,
            samples=origin.position.samples,
        )
        folder = form_named(form).load_path(output or Location())
        if folder.store.is_remote:
            warn("MindFormers loads from a disk: copy the output to one, and change the load path")
        if self.job and self.job.trainer == new.trainer and (not is_edited or self._fits(run)):
            text = handover.job_text(self.job, str(folder.resolve()))
            return Advice(handover.resumes, text.encode())
        model = Model.from_names(run.names)
        lines = handover.key_lines(
            str(folder),
            _unusual_options(origin.model),
            with_degrees=self._is_sharded or self.to is not None,
            is_mcore=model is not None and not model.family.is_legacy,
        )
        return Advice(handover.resumes, keys=tuple(lines))

    def _fits(self, run: Checkpoint) -> bool:
        """Whether the job's model finds each of its weights. It warns if not."""
        expected = (self.wanted_model and self.wanted_model.parameters()) or {}
        odd = [
            name
            for name, parameter in expected.items()
            if parameter.weight.is_trained
            and name not in run.unseen
            and (name not in run.tensors or run.tensors[name].shape != parameter.shape)
        ]
        if odd:
            warn(
                f"writing no {JOB_FILE}: after the edits, the job does not fit {some(fold(odd), 2)}"
            )
        return not odd

    @property
    def _is_sharded(self) -> bool:
        return form_named(self.form).is_sharded

    @property
    def _saved(self) -> Parallelism:
        return self._evidence.parallelism

    @cached_property
    def _evidence(self) -> Evidence:
        return evidence_of(Outline.of(self.source), self.saved_job)

    @property
    def _stated_batch_size(self) -> int | None:
        return keys.read_batch_size(self.saved_job.config, self._saved) if self.saved_job else None


def _unusual_options(model: Model | None) -> keys.Keys:
    """The model's keys without which a job would expect other names or another row order."""
    if not model:
        return {}
    usual = replace(model, given={})
    return {key: model.holds(key) for key in OPTIONS if model.holds(key) != usual.holds(key)}
