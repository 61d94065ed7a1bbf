"""Unified safetensors: whole tensors in parts of similar size, with an index."""

import heapq
import re
from collections.abc import Sequence
from dataclasses import replace

import orjson

from stratckpt.checkpoint.counters import BATCH_SIZE
from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.forms.form import Form, Request
from stratckpt.forms.parts import (
    HYPER_PARAMETERS,
    NAME_MAP,
    UNIFIED_TITLE,
    as_unsharded,
    open_parts,
)
from stratckpt.forms.resuming import require_counters, side_documents
from stratckpt.jobs.loading import UNIFIED
from stratckpt.options import Reading
from stratckpt.planning.plan import Entry, OutputFile, Plan, Task, contents_for
from stratckpt.record.occupants import Occupants
from stratckpt.storage.location import Location

PART_BYTES = 3 << 30
_OWN_FILE = re.compile(rf"(part[0-9]+|{HYPER_PARAMETERS})\.safetensors|{NAME_MAP}")


class Unified(Form):
    names = ("unified",)
    title = UNIFIED_TITLE
    trainers = ("graph",)
    loading = UNIFIED
    needed_counters = ("epoch_num", "step_num", "loss_scale", BATCH_SIZE)

    def recognises(self, path: Location) -> bool:
        return (path / NAME_MAP).is_file()

    def open(self, path: Location, reading: Reading) -> Checkpoint:
        return as_unsharded(open_parts(path), reading)

    def plan(self, request: Request) -> Plan:
        source, entries = request.source, request.assignment.entries[0]
        is_counted = any(name in source.tensors for name in self.needed_counters)
        require_counters(request, self, self.needed_counters if is_counted else ())
        plan = _plan(source, entries, request.part_bytes or PART_BYTES)
        return replace(plan, opening={**side_documents(request), **plan.opening})

    def occupants(self, root: Location, request: Request, plan: Plan) -> Occupants:
        """The folder's one save, whose index the output would replace or be hidden by."""
        found = [path.name for path in root.files() if _OWN_FILE.fullmatch(path.name)]
        if not self.recognises(root):
            return Occupants()
        return Occupants(same_save=found) if request.form in self.names else Occupants(others=found)


def is_hyper_parameter(tensor: Tensor, source: Checkpoint) -> bool:
    """Whether a tensor goes to hyper_param. From the parts, only a strategy's own are loaded."""
    if source.strategy and source.strategy.parameters:
        return not any(stored.has_layout for stored in tensor.stored)
    files = (file for one in tensor.stored for p in one.placements for file in p.files if file)
    return tensor.is_scalar or any(file.path.stem == HYPER_PARAMETERS for file in files)


def _plan(source: Checkpoint, entries: Sequence[Entry], part_bytes: int) -> Plan:
    unlisted = [entry for entry in entries if is_hyper_parameter(entry.tensor, source)]
    weights = [entry for entry in entries if not is_hyper_parameter(entry.tensor, source)]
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
    """Deal tensors into parts of similar size: the largest left goes to the smallest part."""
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
