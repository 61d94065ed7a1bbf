"""Applying the rules to all that some paths hold. A bad file does not stop the rest."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from stratckpt.checkpoint.checks.copies import CopyCheck
from stratckpt.checkpoint.checks.resuming import partial_optimizer_state
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.names import natural_order
from stratckpt.errors import StratckptError
from stratckpt.findings import (
    Fault,
    Finding,
    FormatError,
    Problem,
    ProblemError,
    Severity,
    WrongKindError,
)
from stratckpt.forms.checking import ALLOWED_TO_BE_MISSING, no_tensors
from stratckpt.forms.huggingface import config_path, read_config
from stratckpt.forms.opening import home_of_save, inspect_run, weight_paths
from stratckpt.forms.registry import is_run, saved_ranks
from stratckpt.jobs.job import Job, read_job
from stratckpt.models.huggingface import has_huggingface_names
from stratckpt.options import Reading
from stratckpt.progress import Progress
from stratckpt.record.unfinished import unfinished_problem
from stratckpt.results.validation import Validation
from stratckpt.storage.location import Location
from stratckpt.strategy.files import StrategyFile
from stratckpt.strategy.loading import StrategyReader, strategy_paths
from stratckpt.strategy.model import Strategy
from stratckpt.validation.catalogue import chosen_codes
from stratckpt.validation.discovery import Files, Found, Yaml, discover
from stratckpt.validation.jobs import authorship_findings, job_findings
from stratckpt.validation.registry import finding_for
from stratckpt.validation.rules.groups import GROUPS, Groups
from stratckpt.validation.rules.stages import STAGES, Stages
from stratckpt.validation.strategies import strategy_findings
from stratckpt.weights.files import WeightIndexer
from stratckpt.weights.kinds import kind_of_file

_WHOLE_MODEL = "model.safetensors"
_UNREAD_JOB = ("JOB001", "JOB002")


@dataclass
class Validator:
    devices: int | None
    deep: bool
    reading: Reading
    workers: Workers
    progress: Progress
    resumes: Location | None = None
    """The run that each job is to go on from."""
    _job: Job | None = None
    _checked: dict[str, None] = field(default_factory=dict)
    _reader: StrategyReader = field(default_factory=StrategyReader)
    _indexer: WeightIndexer = field(default_factory=WeightIndexer)

    def validate(
        self,
        paths: Sequence[Location],
        select: Sequence[str],
        ignore: Sequence[str],
        *,
        strict: bool,
    ) -> Validation:
        if self.devices is not None and self.devices < 1:
            raise StratckptError(f"devices is {self.devices}; expected at least 1")
        wanted = chosen_codes(select, ignore)
        self._job = read_job(self.reading.config)
        subjects = discover(paths, self.reading)
        if self.resumes and not all(isinstance(subject, Yaml) for subject in subjects):
            raise StratckptError(
                "--resumes checks jobs against a run", hint="give only their YAMLs"
            )
        findings = {
            (finding.file, finding.item, finding.code, finding.message): finding
            for subject in subjects
            for finding in self._subject(subject)
            if finding.code in wanted
        }
        if not self._checked:
            raise StratckptError("no strategy, group or weight files here", where=paths[0])
        order = sorted(findings, key=lambda key: (*map(natural_order, key[:2]), key[2:]))
        return Validation(tuple(map(findings.__getitem__, order)), tuple(self._checked), strict)

    def _subject(self, subject: Found) -> Iterator[Finding]:
        if isinstance(subject, Files):
            return self._files(subject, against_job=True)
        self._checked[str(subject.path)] = None
        if isinstance(subject, Yaml):
            return self._yaml(subject.path)
        return self._run(subject.path)

    def _yaml(self, path: Location) -> Iterator[Finding]:
        findings = list(job_findings(path, self.devices))
        yield from findings
        if not self.resumes or any(finding.code in _UNREAD_JOB for finding in findings):
            return
        from stratckpt.validation.resuming import resume_findings  # It needs the derivation.

        self.resumes.status()  # A path that is missing is the caller's mistake, and not a finding.
        self._checked[str(self.resumes)] = None
        of_run = list(replace(self, devices=None)._run(self.resumes))
        yield from of_run
        if _is_sound(of_run):
            try:
                yield from resume_findings(Job.read(path), self.resumes, self.reading, self.devices)
            except ProblemError as error:
                if _is_sound(findings):  # Else the job's own fault is the cause.
                    yield finding_for(
                        replace(error.problem, fault=error.problem.fault or Fault.OTHER_LAYOUTS)
                    )

    def _files(self, subject: Files, *, against_job: bool = False) -> Iterator[Finding]:
        strategies: list[StrategyFile] = []
        all_read = True
        for path in subject.paths:
            try:
                if path.is_file() and kind_of_file(path).holds_weights:
                    yield from self._weight_file(path)
                elif isinstance(file := self._reader.read(path), StrategyFile):
                    strategies.append(file)
                else:
                    yield from GROUPS.findings(Groups(file, self.devices))
            except FormatError as error:
                if subject.folder and _is_bystander(path, error):
                    continue
                all_read = False
                yield from map(finding_for, error.problems)
            self._checked[str(path)] = None
        if strategies:
            first = strategies[0]
            # In a folder, numbered files are a job's ranks. Another may be one stage's by itself.
            is_whole = bool(subject.folder) and (len(strategies) > 1 or first.rank is not None)
            where = subject.folder if subject.folder and is_whole else first.path
            findings = list(
                strategy_findings(where, strategies, self.devices, is_whole=is_whole and all_read)
            )
            yield from findings
            if against_job and self._job and all_read and _is_sound(findings):
                yield from authorship_findings(Outline(Strategy.of(where, strategies)), self._job)

    def _weight_file(self, path: Location) -> Iterator[Finding]:
        checkpoint = Checkpoint.of_file(self._indexer(path))
        if not checkpoint.tensors and not self._is_in_a_run(path):
            yield finding_for(no_tensors(path))
        if path.name == _WHOLE_MODEL:
            yield from map(finding_for, _unlike_config(checkpoint))
        yield from self._contents(checkpoint)

    def _is_in_a_run(self, file: Location) -> bool:
        """Whether a file is in a run's folder, or in one of its rank folders."""
        own, *above = file.absolute().parents
        return is_run(own, self.reading) or any(saved_ranks(folder) for folder in above[:1])

    def _run(self, path: Location) -> Iterator[Finding]:
        if problem := unfinished_problem(path):
            yield finding_for(problem)
            return
        home, form = home_of_save(path, self.reading)
        strategy = form.strategy_path(home, self.reading) if form else None
        if form and strategy:
            findings = list(self._strategy(strategy))
            yield from findings
            # Against a strategy that makes no sense, every shard would be a finding.
            if not _is_sound(findings):
                yield from self._each_file(path)
                return
        try:
            checkpoint = inspect_run(path, self.reading, sample=True)
        except ProblemError as error:
            yield from map(finding_for, error.problems)
            yield from self._each_file(path) if form else ()
            return
        if checkpoint.strategy and not strategy:  # It has no strategy files to check.
            yield from STAGES.findings(Stages(checkpoint.strategy, True, self.devices))
        yield from map(finding_for, form.resume_problems(home, checkpoint) if form else ())
        yield from map(finding_for, partial_optimizer_state(checkpoint))
        yield from authorship_findings(Outline.of(checkpoint), self._job) if self._job else ()
        yield from map(finding_for, _unlike_config(checkpoint))
        yield from self._contents(checkpoint)

    def _strategy(self, path: Location) -> Iterator[Finding]:
        is_folder = path.is_dir()
        return self._files(
            Files(tuple(strategy_paths(path)), path) if is_folder else Files((path,))
        )

    def _each_file(self, run: Location) -> Iterator[Finding]:
        try:
            paths = weight_paths(run, self.reading)
        except ProblemError as error:
            return map(finding_for, error.problems)
        return self._files(Files(tuple(paths)))

    def _contents(self, checkpoint: Checkpoint) -> Iterator[Finding]:
        problems: Iterable[Problem] = ()
        if self.deep:
            from stratckpt.validation.data import deep_problems  # It needs numpy.

            problems = deep_problems(checkpoint, self.workers, self.progress)
        elif checkpoint.devices > 1:
            # Headers cannot show a slice that has no layout, or counters of different steps.
            unlisted = (tensor for tensor in checkpoint.tensors.values() if not tensor.has_layout)
            problems = CopyCheck(checkpoint, self.workers).problems(unlisted, self.progress)
        for problem in (*checkpoint.problems, *problems):
            is_allowed = problem.fault in ALLOWED_TO_BE_MISSING and self.reading.allow_missing
            if problem.fault is not Fault.PER_RANK_STATE and not is_allowed:
                yield finding_for(problem)


def _unlike_config(checkpoint: Checkpoint) -> Iterator[Problem]:
    """How a Hugging Face model's tensors differ from those that its config.json calls for."""
    if has_huggingface_names(checkpoint.names) and (path := config_path(checkpoint.path)).is_file():
        from stratckpt.views.huggingface.checking import config_problems  # Few runs need it.

        try:
            problems = list(config_problems(checkpoint, read_config(path)))
        except ProblemError as error:
            yield from error.problems
        else:
            yield from (replace(problem, fault=Fault.UNLIKE_CONFIG) for problem in problems)


def _is_sound(findings: Iterable[Finding]) -> bool:
    """Whether a strategy's layouts can be relied on. Its operators do not matter for that."""
    return not any(f.severity is Severity.ERROR and f.code[:3] != "OPS" for f in findings)


def _is_bystander(path: Location, error: FormatError) -> bool:
    """A folder's configuration, or another program's protobuf."""
    is_suggestive = "strategy" in path.name or "group" in path.name
    is_unclaimed = path.suffix in (".json", ".pb") and not is_suggestive
    return is_unclaimed and (isinstance(error, WrongKindError) or path.suffix == ".pb")
