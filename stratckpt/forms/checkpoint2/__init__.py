"""MindFormers' Checkpoint 2.0: model and optimizer files per rank, described by metadata.json."""

from pathlib import PurePosixPath

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.forms.checkpoint2 import files
from stratckpt.forms.checkpoint2.reading import choose_iteration, open_iteration
from stratckpt.forms.form import Form, Request
from stratckpt.forms.saves import WEIGHTS_FOLDER
from stratckpt.options import Reading
from stratckpt.planning.plan import Plan
from stratckpt.storage.location import Location
from stratckpt.writing.occupancy import Occupants


class Checkpoint2(Form):
    names = ("checkpoint2",)
    is_sharded = True

    def recognises(self, path: Location) -> bool:
        return files.is_iteration(path) or bool(files.iterations_in(path))

    def open(self, path: Location, reading: Reading) -> Checkpoint:
        return open_iteration(choose_iteration(path, reading.step))

    def plan(self, request: Request) -> Plan:
        from stratckpt.forms.checkpoint2.planning import Planner  # It needs msgspec.

        return Planner(request).plan()

    def load_path(self, root: Location) -> Location:
        return root / WEIGHTS_FOLDER

    def occupants(self, root: Location, request: Request, plan: Plan) -> Occupants:
        """Other iterations stand by themselves, so they may stay."""
        folder = PurePosixPath(plan.weight_names[0]).parent
        present = (path.name for path in (root / folder).files())
        named = filter(None, map(files.WEIGHT_FILE.fullmatch, present))
        prefixes = {str(folder / found[0]): found[1] or "checkpoint" for found in named}
        same = [name for name, prefix in prefixes.items() if prefix == request.source.prefix]
        return Occupants(same, prefixes.keys() - same)
