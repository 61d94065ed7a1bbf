"""`convert`: the same content in another encoding."""

import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from stratckpt.errors import StratckptError
from stratckpt.launching.sources import read_outline
from stratckpt.options import Reading
from stratckpt.record.unfinished import unfinished_problem
from stratckpt.results.written import Written
from stratckpt.storage.location import STANDARD_STREAM, Location, locate
from stratckpt.strategy.encoding import Encoding
from stratckpt.weights.files import weight_format_for
from stratckpt.weights.index import WeightFormat
from stratckpt.weights.kinds import FileKind, kind_of_file
from stratckpt.workflows.convert import strategies, weights
from stratckpt.writing.safety import require_disjoint
from stratckpt.writing.sequence import Execution


@dataclass(frozen=True)
class Converter:
    asked: str | None
    """The encoding, where the output's suffix does not say."""
    shapes_from: Location | None
    pretty: bool
    reading: Reading
    force: bool
    execution: Execution

    def convert(self, source: Location, output: Location) -> Written:
        if source == STANDARD_STREAM:
            return self._convert_stream(output)
        if source.is_dir():
            return self._convert_folder(source, output)
        kind = kind_of_file(source) if source.is_file() else None
        if not (kind and kind.holds_weights):
            return self._encoder().convert_file(source, output, self.asked)
        other: WeightFormat = "ckpt" if kind is FileKind.SAFETENSORS else "safetensors"
        return self._rewriter(weight_format_for(output, self.asked, other)).file(source, output)

    def _convert_stream(self, output: Location) -> Written:
        """Convert standard input. Weights are read by offset, so a pipe goes through a file."""
        with tempfile.TemporaryDirectory() as folder:
            spooled = Path(folder) / "standard input"
            with spooled.open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
            try:
                return self.convert(locate(spooled), output)
            except StratckptError as error:
                error.where = error.where.replace(str(spooled), spooled.name)
                raise

    def _convert_folder(self, source: Location, output: Location) -> Written:
        if self.asked is None or output == STANDARD_STREAM:
            raise StratckptError(
                "a folder converts to a folder, in the encoding that --as names",
                where=source,
                hint="--as safetensors or ckpt converts weights; json or protobuf, strategies",
            )
        require_disjoint([source], [output], output)
        if self.asked in ("json", "protobuf"):
            encoding: Encoding = "json" if self.asked == "json" else "protobuf"
            return self._encoder().convert_folder(source, output, encoding)
        if problem := unfinished_problem(source):
            raise problem.error()
        file_format = weight_format_for(Location(), self.asked, "ckpt")
        return self._rewriter(file_format).folder(source, output)

    def _encoder(self) -> strategies.Encoder:
        shapes = read_outline(self.shapes_from) if self.shapes_from else None
        return strategies.Encoder(shapes, self.pretty, self.force, self.reading.accepted)

    def _rewriter(self, file_format: WeightFormat) -> weights.Rewriter:
        return weights.Rewriter(file_format, self.reading, self.force, self.execution)
