"""`validate --pre-commit`: the files of a commit, each with the rest of its job.

Strategy files cannot show that their last stage is missing. Git's HEAD can, so each job is also
compared with what it was there.
"""

import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from stratckpt.findings import Fault, Finding, FormatError, Problem, WrongKindError
from stratckpt.results.validation import Validation
from stratckpt.storage.listing import files_in
from stratckpt.storage.location import Location, locate
from stratckpt.strategy.files import StrategyFile
from stratckpt.strategy.loading import STRATEGY_FOLDER, StrategyReader
from stratckpt.strategy.model import Strategy
from stratckpt.text import some
from stratckpt.validation.catalogue import chosen_codes
from stratckpt.validation.discovery import by_job
from stratckpt.validation.registry import finding_for
from stratckpt.validation.strategies import strategy_findings

_SUFFIXES = (".ckpt", ".json", ".pb")


def validate_commit(
    names: Sequence[str],
    validate: Callable[[list[str]], Validation],
    *,
    devices: int | None,
    select: Sequence[str],
    ignore: Sequence[str],
) -> Validation:
    """`validate` checks named files, with the user's options. This adds what needs a whole job."""
    commit = _Commit()
    changed = [path for path in map(locate, names) if not commit.is_bystander(path)]
    jobs = list(commit.jobs_touching(changed))
    paths = dict.fromkeys([*changed, *(path for job in jobs for path in commit.remaining(job))])
    result = validate(list(map(str, paths))) if paths else Validation((), ())
    codes = chosen_codes(select, ignore)
    known = {(one.code, one.item, one.message) for one in result.findings}
    more = [
        one
        for job in jobs
        for one in commit.whole_job_findings(job, devices)
        if one.code in codes and (one.code, one.item, one.message) not in known
    ]
    return replace(result, findings=(*result.findings, *more))


class _Commit:
    """The working tree, which pre-commit has reset to what is staged, and HEAD."""

    def __init__(self) -> None:
        self._reader = StrategyReader()
        # Before the first commit there is no HEAD, and so nothing is deleted.
        listed = _git(
            "diff", "--name-only", "--diff-filter=D", "--no-renames", "--relative", "-z", "HEAD"
        )
        paths = (locate(os.fsdecode(name)) for name in listed.split(b"\0"))
        self._deleted = {path for path in paths if path.suffix in _SUFFIXES}

    def is_bystander(self, path: Location) -> bool:
        """Whether this is JSON of some other kind, which only matched the hook's pattern."""
        if path.suffix == ".json" and "strategy" not in path.name:
            try:
                self._reader.read(path)
            except FormatError as error:
                return isinstance(error, WrongKindError)
        return False

    def jobs_touching(self, changed: Sequence[Location]) -> Iterator[Sequence[Location]]:
        """The files, deleted ones too, of each job that changes and still has a strategy."""
        touched = {*changed, *self._deleted}
        for folder in sorted({path.parent for path in touched}):
            deleted = (path for path in self._deleted if path.parent == folder)
            files = sorted({*files_in(folder, _SUFFIXES), *deleted})
            for job in [tuple(files)] if folder.name == STRATEGY_FOLDER else by_job(files):
                if not touched.isdisjoint(job) and self._strategies(job):
                    yield job

    def remaining(self, job: Sequence[Location]) -> list[Location]:
        return [path for path in job if path not in self._deleted and not self.is_bystander(path)]

    def whole_job_findings(self, job: Sequence[Location], devices: int | None) -> Iterator[Finding]:
        folder, files = job[0].parent, self._strategies(job)
        if len(job) > 1 or files[0].rank is not None:
            yield from strategy_findings(folder, files, devices, is_whole=True)
        if len(files) == len(self.remaining(job)):  # Else an unreadable file is the finding.
            before = Strategy.of(folder, self._at_head(job))
            yield from map(finding_for, _lost_last_stages(before, Strategy.of(folder, files)))

    def _strategies(self, job: Sequence[Location]) -> list[StrategyFile]:
        files = []
        for path in job:
            if path not in self._deleted:
                with suppress(FormatError):
                    files.append(self._reader.read_strategy(path))
        return files

    def _at_head(self, job: Sequence[Location]) -> Iterator[StrategyFile]:
        """A job's strategy files in HEAD. A stage's ranks have equal files, which are read once."""
        names = {path.name: path for path in job}
        folder = str(job[0].parent)
        blobs: dict[bytes, Location] = {}
        for entry in filter(None, _git("-C", folder, "ls-tree", "-z", "HEAD").split(b"\0")):
            description, _, name = entry.partition(b"\t")
            if path := names.get(os.fsdecode(name)):
                blobs.setdefault(description, path)
        for path in blobs.values():
            # The filters turn a Git LFS pointer into its file.
            data = _git("-C", folder, "cat-file", "--filters", f"HEAD:./{path.name}")
            with suppress(FormatError):
                if isinstance(file := self._reader.decode(data, path), StrategyFile):
                    yield file


def _lost_last_stages(before: Strategy, after: Strategy) -> Iterator[Problem]:
    """The last stages that HEAD has and the commit lacks.

    A stage is not lost if its parameters have moved, as they do when pp is lowered.
    """
    for number, stage in before.stages.items():
        own = [name for name in stage.parameters if len(before.parameters[name]) == 1]
        if number >= after.stage_count and own and after.parameters.keys().isdisjoint(own):
            yield Problem(
                f"stage {number} is in git's HEAD, but no file describes it now, or has its "
                f"parameters: {some(own)}",
                after.path,
                actual=after.stage_count,
                expected=before.stage_count,
                hint=f"restore {stage.path}, or delete the other stages' files too",
                fault=Fault.MISSING_STAGE,
            )


def _git(*arguments: str) -> bytes:
    """What git prints, which is nothing where there is no repository or no HEAD."""
    return subprocess.run(["git", *arguments], capture_output=True, check=False).stdout
