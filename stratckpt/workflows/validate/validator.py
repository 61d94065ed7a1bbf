"""Applying the rules to all that some paths hold. A bad file does not stop the rest."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from stratckpt.checkpoint.checks.copies import CopyCheck
from stratckpt.checkpoint.model import Checkpoint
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
from stratckpt.forms.opening import inspect_run
from stratckpt.forms.parts import open_file
from stratckpt.forms.ranks import strategy_folder_for
from stratckpt.forms.saves import saves_in, weights_folder
from stratckpt.options import Reading
from stratckpt.progress import Progress
from stratckpt.results import Validation
from stratckpt.storage.location import Location, locate
from stratckpt.strategy.files import StrategyFile
from stratckpt.strategy.loading import StrategyReader, strategy_paths
from stratckpt.text import numbered
from stratckpt.weights.files import WeightIndexer
from stratckpt.weights.kinds import kind_of_file
from stratckpt.workflows.validate.catalogue import rules_matching
from stratckpt.workflows.validate.descriptions import check_job
from stratckpt.workflows.validate.discovery import Files, Run, discover
from stratckpt.workflows.validate.registry import finding_for
from stratckpt.workflows.validate.rules.groups import GROUPS, Groups
from stratckpt.workflows.validate.rules.stages import JOB, Job
from stratckpt.writing.provenance import unfinished_problem


@dataclass
class Validator:
    devices: int | None
    deep: bool
    reading: Reading
    workers: Workers
    progress: Progress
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
        wanted = {rule.code for rule in rules_matching(select)}
        wanted -= {rule.code for rule in rules_matching(ignore)} if ignore else set()
        findings = {
            (finding.file, finding.item, finding.code, finding.message): finding
            for subject in discover(paths)
            for finding in (
                self._run(subject) if isinstance(subject, Run) else self._files(subject)
            )
            if finding.code in wanted
        }
        if not self._checked:
            raise StratckptError("no strategy, group or weight files here", where=paths[0])
        order = sorted(findings, key=lambda key: (*map(natural_order, key[:2]), key[2:]))
        return Validation(tuple(map(findings.__getitem__, order)), tuple(self._checked), strict)

    def _files(self, subject: Files) -> Iterator[Finding]:
        strategies: list[StrategyFile] = []
        all_read = True
        for path in subject.paths:
            try:
                if path.is_file() and kind_of_file(path).holds_weights:
                    yield from self._contents(open_file(self._indexer(path)))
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
            yield from check_job(where, strategies, self.devices, is_whole=is_whole and all_read)

    def _run(self, run: Run) -> Iterator[Finding]:
        self._checked[str(run.path)] = None
        if problem := unfinished_problem(run.path):
            yield finding_for(problem)
            return
        weights = weights_folder(run.path)
        if weights and (given := self.reading.strategy or strategy_folder_for(weights)):
            findings = list(self._strategy(locate(given)))
            yield from findings
            # Against a strategy that makes no sense, every shard would be a finding.
            if any(f.severity is Severity.ERROR and f.code[:3] != "OPS" for f in findings):
                yield from self._each_file(weights)
                return
        try:
            checkpoint = inspect_run(run.path, self.reading)
        except ProblemError as error:
            yield from map(finding_for, error.problems)
            yield from self._each_file(weights) if weights else ()
            return
        if weights:
            yield from map(finding_for, self._without_a_common_step(weights))
        elif checkpoint.strategy:
            yield from JOB.findings(Job(checkpoint.strategy, True, self.devices))
        yield from self._contents(checkpoint)

    def _strategy(self, path: Location) -> Iterator[Finding]:
        is_folder = path.is_dir()
        return self._files(
            Files(tuple(strategy_paths(path)), path) if is_folder else Files((path,))
        )

    def _each_file(self, weights: Location) -> Iterator[Finding]:
        """The latest save's files, one by one."""
        try:
            latest = saves_in(weights, self.reading.step)[0]
        except ProblemError as error:
            return map(finding_for, error.problems)
        paths = (path for found in latest.candidates.values() for path, _ in found)
        return self._files(Files(tuple(paths)))

    def _contents(self, checkpoint: Checkpoint) -> Iterator[Finding]:
        problems: Iterable[Problem] = ()
        if self.deep:
            from stratckpt.workflows.validate.data import deep_problems  # It needs numpy.

            problems = deep_problems(checkpoint, self.workers, self.progress)
        elif checkpoint.devices > 1:
            # Headers cannot show a slice that has no layout, or counters of different steps.
            unlisted = (tensor for tensor in checkpoint.tensors.values() if not tensor.has_layout)
            problems = CopyCheck(checkpoint, self.workers).problems(unlisted, self.progress)
        for problem in (*checkpoint.problems, *problems):
            is_allowed = problem.fault is Fault.MISSING_PARAMETER and self.reading.allow_missing
            if problem.fault is not Fault.PER_RANK_STATE and not is_allowed:
                yield finding_for(problem)

    def _without_a_common_step(self, weights: Location) -> Iterator[Problem]:
        saves = saves_in(weights)
        ranks = {rank for save in saves for rank in save.candidates}
        if not any(ranks <= save.candidates.keys() for save in saves):
            usual = max(saves, key=lambda save: len(save.candidates))
            odd = ranks - usual.candidates.keys()
            yield Problem(
                f"no step is on every rank: {usual} is not on {numbered('rank', odd)}",
                weights,
                actual=len(usual.candidates),
                expected=len(ranks),
                hint="gather the files of one save",
                fault=Fault.MIXED_STEPS,
            )


def _is_bystander(path: Location, error: FormatError) -> bool:
    """A folder's configuration, or another program's protobuf."""
    is_suggestive = "strategy" in path.name or "group" in path.name
    is_unclaimed = path.suffix in (".json", ".pb") and not is_suggestive
    return is_unclaimed and (isinstance(error, WrongKindError) or path.suffix == ".pb")
