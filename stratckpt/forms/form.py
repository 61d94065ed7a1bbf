"""What stratckpt must know of one kind of folder, to read it and to write it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.options import Reading
from stratckpt.planning.plan import Plan
from stratckpt.planning.targeting import Assignment
from stratckpt.results import FormName
from stratckpt.storage.location import Location
from stratckpt.writing.occupancy import Occupants


@dataclass(frozen=True)
class Request:
    """What an output is to hold."""

    source: Checkpoint
    """After any views."""
    assignment: Assignment
    form: FormName
    remove_redundancy: bool = False
    part_bytes: int | None = None


class Form(ABC):
    names: tuple[FormName, ...] = ()
    """What `--as` calls it."""
    is_sharded = False
    """Whether it holds ranks' shards, as opposed to whole tensors."""

    @abstractmethod
    def recognises(self, path: Location) -> bool:
        """Asked in the order of `opening.FORMS`, so it need not rule out the forms before it."""

    @abstractmethod
    def open(self, path: Location, reading: Reading) -> Checkpoint:
        """Read the headers. Raise only if there is nothing to look at; else list `problems`."""

    @abstractmethod
    def plan(self, request: Request) -> Plan: ...

    def load_path(self, root: Location) -> Location:
        """The part of an output that a loader is given."""
        return root

    def occupants(self, root: Location, request: Request, plan: Plan) -> Occupants:
        """Its files in `root` that the planned output would break, or be hidden by."""
        return Occupants()
