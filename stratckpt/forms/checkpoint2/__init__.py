"""MindFormers' Checkpoint 2.0: model and optimizer files per rank, described by metadata.json."""

from pathlib import PurePosixPath

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.forms.checkpoint2.planning import plan_checkpoint2
from stratckpt.forms.checkpoint2.reading import FILE_NAME, is_checkpoint2, open_checkpoint2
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
        return is_checkpoint2(path)

    def open(self, path: Location, reading: Reading) -> Checkpoint:
        return open_checkpoint2(path, reading.step)

    def plan(self, request: Request) -> Plan:
        deduplicate = request.remove_redundancy
        return plan_checkpoint2(request.source, request.assignment, deduplicate=deduplicate)

    def load_path(self, root: Location) -> Location:
        return root / WEIGHTS_FOLDER

    def occupants(self, root: Location, request: Request, plan: Plan) -> Occupants:
        """Other iterations stand by themselves, so they may stay."""
        folder = PurePosixPath(plan.weight_names[0]).parent
        named = filter(None, (FILE_NAME.fullmatch(path.name) for path in (root / folder).files()))
        prefixes = {str(folder / found[0]): found[1] or "checkpoint" for found in named}
        same = [name for name, prefix in prefixes.items() if prefix == request.source.prefix]
        return Occupants(same, prefixes.keys() - same)
