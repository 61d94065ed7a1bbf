"""A Hugging Face model folder."""

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.forms import parts
from stratckpt.forms.form import Form, Request
from stratckpt.options import Reading
from stratckpt.planning.plan import Plan
from stratckpt.storage.location import Location


class HuggingFace(Form):
    def recognises(self, path: Location) -> bool:
        return parts.part_index(path) is not None

    def open(self, path: Location, reading: Reading) -> Checkpoint:
        return parts.as_unsharded(parts.open_parts(path), reading)

    def plan(self, request: Request) -> Plan:
        raise StratckptError("Hugging Face folders are read, but not written")
