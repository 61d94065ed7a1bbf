"""MindFormers' Checkpoint 2.0: model and optimizer files per rank, described by metadata.json."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from stratckpt.checkpoint.counters import SAMPLES
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core.limits import MAX_METADATA_BYTES
from stratckpt.errors import StratckptError
from stratckpt.forms.checkpoint2 import files
from stratckpt.forms.checkpoint2.iterations import series_in
from stratckpt.forms.checkpoint2.reading import KIND
from stratckpt.forms.form import Form, Request
from stratckpt.forms.resuming import STEP_COUNTERS, require_counters
from stratckpt.forms.saves import WEIGHTS_FOLDER
from stratckpt.forms.stored import Series
from stratckpt.jobs.loading import CHECKPOINT2
from stratckpt.options import Reading
from stratckpt.planning.plan import Plan
from stratckpt.record.occupants import Occupants
from stratckpt.storage.documents import as_utf8, read_document
from stratckpt.storage.location import Location

_STORED_NAME = re.compile(rb'("file_name"\s*:\s*"[^"]*)\.(?:safetensors|ckpt)"')


class Checkpoint2(Form):
    names = ("checkpoint2",)
    title = KIND
    trainers = ("graph", "pynative")
    loading = CHECKPOINT2
    is_sharded = True
    can_drop_redundancy = True
    holds_extras = True
    is_recent = True
    needed_counters = (*STEP_COUNTERS, "loss_scale")

    def recognises(self, path: Location) -> bool:
        return files.is_iteration(path) or bool(files.iterations_in(path))

    def series(self, path: Location, reading: Reading) -> Sequence[Series]:
        return [series_in(path)]

    def is_index(self, file: Location) -> bool:
        is_named_so = file.name in (files.METADATA, files.COMMON, files.LATEST)
        return is_named_so and self.recognises(file.parent)

    def why_not_loaded(
        self, load_path: Location, checkpoint: Checkpoint, file_name: str | None = None
    ) -> str | None:
        own = checkpoint.path.resolve()
        if load_path.resolve() != own.parent:
            return super().why_not_loaded(load_path, checkpoint)
        number = files.tracked_number(tracker := load_path / files.LATEST)
        if number is None:
            return f"{tracker} is missing, or names no iteration"
        is_own = number == files.iteration_number(own)
        return None if is_own else f"{tracker} names iteration {number}, not {own.name}"

    def plan(self, request: Request) -> Plan:
        from stratckpt.forms.checkpoint2.planning import Planner  # It needs msgspec.

        # Only the graph trainer scales the loss.
        is_pynative = request.assignment.strategy.names_axes or SAMPLES in request.source.extras
        require_counters(request, self, STEP_COUNTERS if is_pynative else self.needed_counters)
        return Planner(request).plan()

    def load_path(self, root: Location) -> Location:
        return root / WEIGHTS_FOLDER

    def occupants(self, root: Location, request: Request, plan: Plan) -> Occupants:
        """The output's own iteration, and later ones, which training would overwrite.

        Earlier iterations stand by themselves, so they may stay.
        """
        folder = PurePosixPath(plan.weight_names[0]).parent
        own = files.iteration_number(root / folder) or 0
        iterations = (path for n, path in files.iterations_in(root).items() if n > own)
        later = [file.relative_to(root) for path in iterations for file in path.files()]
        present = (path.name for path in (root / folder).files())
        named = filter(None, map(files.WEIGHT_FILE.fullmatch, present))
        prefixes = {str(folder / found[0]): found[1] or "checkpoint" for found in named}
        same = [name for name, prefix in prefixes.items() if prefix == request.source.prefix]
        return Occupants(same, {*prefixes, *later} - {*same})

    def with_suffix(self, file: Location, suffix: str) -> bytes | None:
        if file.name != files.METADATA or not files.is_iteration(file.parent):
            return None
        if suffix != ".safetensors":
            raise StratckptError(
                "MindFormers loads Checkpoint 2.0 only as safetensors",
                where=file.parent,
                hint="for rank folders of .ckpt files, `stratckpt reshard RUN --as ckpt -o DIR`",
            )
        text = as_utf8(read_document(file, MAX_METADATA_BYTES), file)
        return _STORED_NAME.sub(rb"\1" + suffix.encode() + b'"', text)
