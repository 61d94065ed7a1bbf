"""A PEFT folder: one adapter's tensors in adapter_model.safetensors, and adapter_config.json."""

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.forms import parts
from stratckpt.forms.form import Form, Request
from stratckpt.options import Reading
from stratckpt.planning.plan import Contents, OutputFile, Plan, Task, file_order
from stratckpt.record.occupants import Occupants
from stratckpt.storage.location import Location

WEIGHTS = "adapter_model.safetensors"


class Peft(Form):
    names = ("peft",)
    title = "PEFT adapter"
    is_adapter = True

    @property
    def has_parts(self) -> bool:
        return False

    def recognises(self, path: Location) -> bool:
        # transformers' Trainer leaves other files beside it, so only a whole model comes first.
        return (path / WEIGHTS).is_file() and not (path / "model.safetensors").is_file()

    def open(self, path: Location, reading: Reading) -> Checkpoint:
        return parts.as_unsharded(parts.open_unindexed(path, [path / WEIGHTS]), reading)

    def plan(self, request: Request) -> Plan:
        entries = sorted(request.assignment.entries[0], key=file_order)
        contents = Contents("safetensors", entries, metadata={"format": "pt"})
        return Plan([Task(0, (OutputFile(WEIGHTS, contents),))])

    def occupants(self, root: Location, request: Request, plan: Plan) -> Occupants:
        # transformers puts an adapter that it finds in a model's folder on top of the model.
        found = [WEIGHTS] if (root / WEIGHTS).is_file() else []
        if request.form not in self.names:
            return Occupants(others=found)
        return Occupants(found, ["model.safetensors"] * (root / "model.safetensors").is_file())
