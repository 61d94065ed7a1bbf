"""Unified safetensors: whole tensors in parts of similar size, with an index."""

import heapq
import re
from collections.abc import Sequence

import orjson

from stratckpt.checkpoint.counters import BATCH_SIZE
from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.errors import warn
from stratckpt.forms.form import Form, Request, note_only_tensors
from stratckpt.forms.parts import (
    HYPER_PARAMETERS,
    NAME_MAP,
    UNIFIED_TITLE,
    as_unsharded,
    open_parts,
)
from stratckpt.jobs.loading import UNIFIED
from stratckpt.options import Reading
from stratckpt.planning.plan import Entry, OutputFile, Plan, Task, contents_for
from stratckpt.record.occupants import Occupants
from stratckpt.storage.location import Location

PART_BYTES = 3 << 30
_OWN_FILE = re.compile(rf"(part[0-9]+|{HYPER_PARAMETERS})\.safetensors|{NAME_MAP}")
_NEEDED_TO_RESUME = ("epoch_num", "step_num", "loss_scale", BATCH_SIZE)


class Unified(Form):
    names = ("unified",)
    title = UNIFIED_TITLE
    trainers = ("graph",)
    loading = UNIFIED
    needed_counters = _NEEDED_TO_RESUME

    def recognises(self, path: Location) -> bool:
        return (path / NAME_MAP).is_file()

    def open(self, path: Location, reading: Reading) -> Checkpoint:
        return as_unsharded(open_parts(path), reading)

    def plan(self, request: Request) -> Plan:
        note_only_tensors(request.source)
        entries = request.assignment.entries[0]
        return _plan(request.source, entries, request.part_bytes or PART_BYTES)

    def occupants(self, root: Location, request: Request, plan: Plan) -> Occupants:
        """The folder holds one save, whose index the output would replace or be hidden by."""
        found = [path.name for path in root.files() if _OWN_FILE.fullmatch(path.name)]
        if not self.recognises(root):
            return Occupants()
        return Occupants(same_save=found) if request.form in self.names else Occupants(others=found)


def is_hyper_parameter(tensor: Tensor, source: Checkpoint) -> bool:
    """MindSpore loads all of hyper_param, but from the parts only what a strategy lists."""
    if source.strategy and source.strategy.parameters:
        return not any(stored.has_layout for stored in tensor.stored)
    files = (file for one in tensor.stored for p in one.placements for file in p.files if file)
    return tensor.is_scalar or any(file.path.stem == HYPER_PARAMETERS for file in files)


def _plan(source: Checkpoint, entries: Sequence[Entry], part_bytes: int) -> Plan:
    unlisted = [entry for entry in entries if is_hyper_parameter(entry.tensor, source)]
    weights = [entry for entry in entries if not is_hyper_parameter(entry.tensor, source)]
    absent = [name for name in _NEEDED_TO_RESUME if name not in source.tensors]
    if 0 < len(absent) < len(_NEEDED_TO_RESUME):
        warn(
            f"to resume training from this folder MindFormers needs {', '.join(absent)}, which the "
            "source lacks; --global-batch-size and --counter NAME=VALUE add them"
        )
    hyper = OutputFile(
        f"{HYPER_PARAMETERS}.safetensors", contents_for(source, "safetensors", unlisted)
    )
    tasks = []
    weight_map: dict[str, str] = {}
    for number, part in enumerate(_balanced(weights, part_bytes)):
        contents = contents_for(source, "safetensors", part, with_strings=False)
        file = OutputFile(f"part{number}.safetensors", contents)
        weight_map |= {entry.tensor.name: file.name for entry in part}
        # A stage of its own, since parts have no reads to share.
        tasks.append(Task(number, (file,) if number else (file, hyper), stage=number))
    total = sum(entry.tensor.nbytes for entry in weights)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    return Plan(
        tasks, {NAME_MAP: orjson.dumps(index, option=orjson.OPT_SORT_KEYS | orjson.OPT_INDENT_2)}
    )


def _balanced(entries: Sequence[Entry], part_bytes: int) -> list[list[Entry]]:
    """The largest tensor left goes to the smallest part."""
    total = sum(entry.tensor.nbytes for entry in entries)
    parts: list[list[Entry]] = [
        [] for _ in range(max(1, min(len(entries), -(-total // part_bytes))))
    ]
    sizes = [(0, number) for number in range(len(parts))]
    for entry in sorted(entries, key=lambda entry: (-entry.tensor.nbytes, entry.tensor.name)):
        size, number = sizes[0]
        parts[number].append(entry)
        heapq.heapreplace(sizes, (size + entry.tensor.nbytes, number))
    return parts
