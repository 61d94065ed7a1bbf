"""Checking the strategy files of one job, each by itself and all together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from stratckpt.findings import Finding
from stratckpt.storage.location import Location
from stratckpt.strategy.files import StrategyFile
from stratckpt.strategy.model import Strategy, distinct_files
from stratckpt.strategy.spec import LayoutSpec
from stratckpt.validation.registry import finding_for
from stratckpt.validation.rules.files import FILE
from stratckpt.validation.rules.layouts import LAYOUT
from stratckpt.validation.rules.stages import STAGES, Stages


def strategy_findings(
    path: Location, files: Sequence[StrategyFile], devices: int | None, *, is_whole: bool
) -> Iterator[Finding]:
    for file in distinct_files(files):
        yield from FILE.findings(file)
        for name, spec in file.parameters:
            for finding in _layout_findings(spec):
                yield replace(finding, file=str(file.path), item=name)
    strategy = Strategy.of(path, files)
    is_whole = is_whole or any(file.is_merged for file in files)
    yield from map(finding_for, strategy.conflicts)
    if is_whole:
        yield from map(finding_for, strategy.missing_stages())
    yield from STAGES.findings(Stages(strategy, is_whole, devices))


@lru_cache(maxsize=1024)
def _layout_findings(spec: LayoutSpec) -> tuple[Finding, ...]:
    return tuple(LAYOUT.findings(spec))
