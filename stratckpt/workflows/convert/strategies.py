"""Strategy and group files, between JSON and protobuf."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.checkpoint.shapes import with_shapes
from stratckpt.core.names import natural_order
from stratckpt.errors import StratckptError, warn
from stratckpt.findings import Severity
from stratckpt.options import Reading
from stratckpt.planning.plan import Plan
from stratckpt.results.written import Written
from stratckpt.risks import Risk
from stratckpt.storage.documents import read_document
from stratckpt.storage.location import Location
from stratckpt.strategy.encoding import Encoding, encode, encoding_for
from stratckpt.strategy.files import GroupFile, StrategyFile
from stratckpt.strategy.loading import StrategyReader, strategy_paths
from stratckpt.text import counted
from stratckpt.validation.discovery import by_job
from stratckpt.validation.rules.groups import GROUPS, Groups
from stratckpt.validation.strategies import strategy_findings
from stratckpt.weights.kinds import HEAD_BYTES, FileKind, kind_of
from stratckpt.workflows.convert.naming import renamed
from stratckpt.writing.folder import OutputFolder
from stratckpt.writing.safety import save_document
from stratckpt.writing.sequence import Execution, write


@dataclass(frozen=True)
class Encoder:
    shapes: Outline | None
    pretty: bool
    force: bool
    accepted: Collection[Risk]

    def convert_file(self, source: Location, output: Location, asked: str | None) -> Written:
        data = read_document(source)
        other: Encoding = (
            "protobuf" if kind_of(data[:HEAD_BYTES], source) is FileKind.JSON else "json"
        )
        encoding = encoding_for(output, asked, other)
        file = StrategyReader().decode(data, source)
        encoded = self._encode(file, encoding)
        _note_errors(source, [file])
        save_document(output, encoded, force=self.force)
        summary = (
            counted(len(file.groups), "group") if isinstance(file, GroupFile) else file.summary
        )
        return Written((output.public,), len(encoded), summary)

    def convert_folder(self, source: Location, output: Location, encoding: Encoding) -> Written:
        names = renamed(strategy_paths(source), ".json" if encoding == "json" else ".ckpt", None)
        if not names:
            raise StratckptError("no strategy files in this folder", where=source)
        reader = StrategyReader()
        reader.fetch(list(names))
        with warnings.catch_warnings(record=True) as caught:  # Ranks repeat each other's losses.
            warnings.simplefilter("always")
            encoded = {name: self._encode(reader.read(at), encoding) for at, name in names.items()}
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            warn(message)
        _note_errors(source, list(map(reader.read, names)))
        nothing = Checkpoint(source, "strategies", {}, {})
        # The last stage is written first, since a folder that lacks only that one looks whole.
        last_first = sorted(encoded, key=natural_order, reverse=True)
        plan, reading = Plan((), {name: encoded[name] for name in last_first}), Reading()
        folder = OutputFolder(
            output, nothing, plan, (), about={}, reading=reading, force=self.force
        )
        write(nothing, plan, (), folder, reading, Execution())
        paths = tuple((output / name).public for name in encoded)
        return Written(paths, sum(map(len, encoded.values())), counted(len(paths), "strategy file"))

    def _encode(self, file: StrategyFile | GroupFile, encoding: Encoding) -> bytes:
        if self.shapes and isinstance(file, StrategyFile):
            file = with_shapes(file, self.shapes)
        are_fitted = self.shapes is not None
        return encode(file, encoding, self.accepted, pretty=self.pretty, are_maps_fitted=are_fitted)


def _note_errors(source: Location, files: Sequence[StrategyFile | GroupFile]) -> None:
    """Warn of invalid files. They still convert, since that is how people read and mend one."""
    strategies = {file.path: file for file in files if isinstance(file, StrategyFile)}
    findings = [
        finding
        for job in by_job(strategies)
        for finding in strategy_findings(job[0], [strategies[p] for p in job], None, is_whole=False)
    ]
    for file in files:
        findings += GROUPS.findings(Groups(file, None)) if isinstance(file, GroupFile) else ()
    if errors := [finding for finding in findings if finding.severity is Severity.ERROR]:
        first = ": ".join(filter(None, (errors[0].item, errors[0].message)))
        warn(
            f"{source} is not valid, and is converted as it is: {first} ({errors[0].code}). "
            "`stratckpt validate` lists every fault"
        )
